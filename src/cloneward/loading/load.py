"""Telling what kind of model a user has named, and opening it."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from cloneward.data.images import Dataset
from cloneward.data.resize import ResizeSpec, common_shape
from cloneward.errors import InputError
from cloneward.loading.detect.probing import adapt, expected_shape, quirks, stated_shape, with_stated_scale
from cloneward.loading.formats.library_models import open_module, open_repository
from cloneward.loading.formats.torch_files import call_factory, names_code, open_checkpoint, open_torch_file
from cloneward.loading.remembered import Settled, recall
from cloneward.models.libraries.metadata import CONFIG, REPOSITORY, SCALE, ModelMetadata, names_beside
from cloneward.models.zoo import ARCHITECTURES
from cloneward.options.model import EndpointOptions, ModelOptions, is_url
from cloneward.storage.model_file import restore_model
from cloneward.storage.weights import read_safetensors
from cloneward.targets.backend import Backend
from cloneward.targets.base import Target
from cloneward.targets.local import WrappedTarget
from cloneward.targets.onnx import OnnxBackend
from cloneward.targets.preprocessing import Preprocessing
from cloneward.targets.torch import FunctionBackend, ModuleBackend
from cloneward_runtime.shape import ImageShape

ModelSource = str | os.PathLike[str] | Target | nn.Module | Mapping[str, Any] | Callable[..., Any]

_FORMS = (
    "Give an .onnx file, a .safetensors file, a torch file, a folder from save_pretrained, hf:ORG/NAME, "
    "package.module:factory, or a URL; from Python, also a torch module or a function."
)
_SERVE = "Give the model that it was built from as ONNX, or serve it and give its URL."
_TF = "Convert it with `python -m tf2onnx.convert {} --output model.onnx`.".format
_KERAS = 'Load it in Keras, and convert it with `model.export("model.onnx", format="onnx")`.'
_JOIN = "Join it with `python -m torch.distributed.checkpoint.format_utils dcp_to_torch FOLDER model.pt`."
_OTHER_FORMATS = {
    "a TensorFlow Lite (LiteRT) model": (b".{4}TFL3", r".*\.tflite", _TF("--tflite FILE")),
    "a Keras model in HDF5": (rb"\x89HDF", r".*\.(h5|hdf5)", _KERAS),
    "a Keras model": (b"", r".*\.keras", _KERAS),
    "a TensorFlow SavedModel": (b"", r"saved_model\.pb(txt)?", _TF("--saved-model FOLDER")),
    "a TensorFlow graph": (b"", r".*\.pb", _TF("--graphdef FILE --inputs IN:0 --outputs OUT:0")),
    "a TensorFlow checkpoint": (b"", r".*\.(index|data-\d+-of-\d+)", _KERAS),
    "a Core ML model": (b"", r".*\.(mlmodel|mlpackage|mlmodelc)", _SERVE),
    "a TensorRT engine": (b"ftrt|ptrt", r".*\.(engine|plan|trt)", _SERVE),
    "an OpenVINO model": (rb"(<\?xml[^>]*>)?\s*<net ", "", _SERVE),
    "a model in onnxruntime's ORT format": (b".{4}ORTM", "", _SERVE),
    "an ExecuTorch program": (rb".{4}ET\d\d", "", _SERVE),
    "a GGUF model": (b"GGUF", "", _SERVE),
    "an ncnn model": (b"7767517", "", _SERVE),
    "a Caffe model": (b"", r".*\.(caffemodel|prototxt)", _SERVE),
    "a PaddlePaddle model": (b"", r".*\.pd(model|i?params)", "Convert it with paddle2onnx."),
    "a pickled scikit-learn model": (rb"\x80.*sklearn\.", r".*\.(joblib|skops)", "Convert it with skl2onnx."),
    "a Flax checkpoint": (b"", r".*\.msgpack|_checkpoint_metadata", "Convert the model with jax2onnx."),
    "a TorchServe archive": (b"", r".*\.mar", "Unzip it, and give the model's own file."),
    "an MLflow model": (b"", "mlmodel", "Give the model's own file from inside it, or serve it."),
    "a sharded torch checkpoint": (b"", r".*\.distcp", _JOIN),
    "a DeepSpeed checkpoint": (b"", r"zero_to_fp32\.py", "Join it with the zero_to_fp32.py inside it."),
}
"""For each: any pattern for the start of a file, any for its name or one in its folder, and the cure."""
_LOOKALIKES = r".*\.(keras|mar|skops|joblib|mlmodel|pdi?params|pdmodel|distcp)|saved_model\.pb"
"""These start as a torch file or an ONNX model does. No other name counts against such a start."""


class OpenedModel(NamedTuple):
    """A model is opened as far as it can be before its data is seen."""

    build: Callable[[Dataset | None], Target | Backend]
    """An endpoint and bare weights need the data's shape. A Backend's preprocessing is still to be found."""
    options: ModelOptions
    """The flags, with what the model says where they are silent."""
    flags: ModelOptions
    taken: ImageShape | None
    """The model's input, if that is beyond doubt."""
    expected: ImageShape | None
    """The shape that images will get whatever their own, which helps to read arrays."""


def open_model(source: Any, flags: ModelOptions, endpoint: EndpointOptions | None = None) -> OpenedModel:
    """Open a URL, a path, a name or a Python object, without running the model or sending it anything."""
    given = ImageShape(*flags.input_shape) if flags.input_shape else None
    if is_url(source):
        return OpenedModel(partial(_connect, source, flags, endpoint), flags, flags, given, given)
    path = os.path.expanduser(source) if isinstance(source, str | os.PathLike) else None  # noqa: PTH111
    name, model = getattr(source, "__name__", type(source).__name__), source
    if path is not None:
        name, model = _resolve(path, flags)
    if flags.input_values and (isinstance(model, ModuleBackend) or not isinstance(model, Backend)):
        raise InputError(f"--input-values is for an ONNX file, and {name} is not one. Leave it out.")
    if (flags.arch or flags.weights) and not isinstance(model, Mapping):
        flag = "--arch" if flags.arch else "--weights"
        raise InputError(f"{flag} is for a checkpoint, and {name} is a whole model. Leave it out.")
    if isinstance(model, WrappedTarget) and model.unchecked:
        earlier = model.unchecked.changed(threshold=model.threshold)
        model, flags = model.backend, earlier.changed(**flags.model_dump(exclude_defaults=True))
    if isinstance(model, Target):
        if not model.remote:
            _refuse_contradictions(model.undefended, flags)
        return OpenedModel(lambda data: model, flags, flags, model.shape, model.shape)

    def build(data: Dataset | None) -> Backend:
        backend = _backend(model, name, flags, _resized_shape(data, flags))
        if not backend.stated.class_names and path and os.path.exists(path):  # noqa: PTH110
            backend.stated = backend.stated.changed(class_names=names_beside(Path(path)))
        return backend

    if isinstance(model, Mapping) and flags.arch in ARCHITECTURES:
        return OpenedModel(build, flags, flags, given, expected_shape(given, flags))
    backend = build(None)
    options = backend.stated.overridden_by(flags)
    taken = stated_shape(backend, options)
    return OpenedModel(lambda data: backend, options, flags, taken, expected_shape(taken, options))


def load_model(
    source: ModelSource, options: ModelOptions | None = None, endpoint: EndpointOptions | None = None
) -> Target:
    """Open a model with no data at hand, with what the flags, the model or an earlier search say of it."""
    options = options or ModelOptions()
    if isinstance(source, Target) and options == ModelOptions():
        return source
    opened = open_model(source, options, endpoint)
    model = opened.build(None)
    target = model if isinstance(model, Target) else _without_data(model, opened.options, opened.flags)
    if target is not source:
        target.notes += tuple(message for _, message in quirks(target))
    if options.states_framing or options.interpolation:
        target = target.changed(resizing=resizing_with_flags(target, options))
    return with_threshold(target, opened.flags)


def _without_data(backend: Backend, stated: ModelOptions, flags: ModelOptions) -> WrappedTarget:
    if earlier := recall(backend, flags, Settled):
        stated = stated.changed(**flags.model_dump(include=set(SCALE)))  # the data outranks a config
        stated = ModelMetadata(options=earlier.options).overridden_by(stated)
        stated = stated.changed(layout=stated.layout or earlier.options.layout)
    options = backend.usual.overridden_by(stated)
    likeliest, *others = adapt(backend, options)
    assumed = bool(others) or ("float" in backend.spec.dtype and not stated.states_scale)
    remark = "assumed" if assumed else "as an earlier command found" if earlier else likeliest.remark
    target = likeliest.changed(remark=remark, assumed=assumed, unchecked=flags, notes=backend.notes)
    if options.states_framing or options.interpolation:
        target.resizing = ResizeSpec.of(options, target.shape)
    if earlier and target.resizing:
        target.resizing = replace(target.resizing, white=earlier.white, dim=earlier.dim)
        takes = f"{target.preprocessing.describe()}, from images {describe_resizing(target.resizing)}"
        found = f"An earlier command found on labelled images that the model takes {takes}"
        target.notes += (f"{found}. That is used here, and flags override it.",)
    return target


def describe_resizing(resizing: ResizeSpec) -> str:
    """Return the words that follow "images are" in a note on this resizing."""
    assert resizing.shape
    if resizing.steps:
        return f"resized by the steps '{resizing.steps}', {resizing.interpolation}"
    size = f"{resizing.shape.height}x{resizing.shape.width}"
    steps = [f"scaled to a shorter side of {resizing.resize}"] if resizing.resize else []
    steps += [f"cropped to their central {resizing.crop}x{resizing.crop}"] if resizing.crop else []
    if (resizing.crop, resizing.crop) != resizing.shape[1:]:
        steps.append(f"scaled to {size}" if resizing.crop else f"scaled whole to {size}")
    return f"{' and '.join(steps)}, {resizing.interpolation}"


def resizing_with_flags(target: Target, options: ModelOptions) -> ResizeSpec:
    """Return the resizing that the flags ask for, or else the target's own."""
    own, resizing = target.resizing, ResizeSpec.of(options, target.shape)
    if not own:
        return resizing
    steps = resizing if options.states_framing else own.ending_in(target.shape)
    steps = replace(steps, interpolation=options.interpolation or own.interpolation)
    return replace(steps, crop_offset=options.crop_offset or steps.crop_offset, white=own.white, dim=own.dim)


def with_threshold(target: Target, options: ModelOptions) -> Target:
    """Return the target, or a copy of it if the flags state another decision threshold than it holds."""
    if options.threshold in (None, target.threshold):
        return target
    if target.classes != 2 or not target.gives_probabilities:
        raise InputError(f"--threshold is for scores of two classes, but {target.name} {target.description}.")
    if target.undefended is not target:
        cause = f"{target.name} was hardened for a threshold of {target.threshold or 0.5:g}"
        fix = "Harden the plain model with --threshold, and leave it out here."
        raise InputError(f"{cause}, and its cost holds only there. {fix}")
    return target.changed(threshold=options.threshold)


def assumption(target: Target) -> str | None:
    """Return a warning if the model's preprocessing was neither stated nor detected."""
    model = target.undefended
    if not (isinstance(model, WrappedTarget) and model.assumed):
        return None
    fix = "Give" if model is target else "Harden it again with"
    cause = f"The model is assumed to take {model.preprocessing.describe()}"
    return f"{cause}. If it does not, its answers are wrong. {fix} --pixel-range, --mean, --std or --layout."


def refuse_guess(target: Target) -> None:
    """Raise if an export would have an assumed scaling built in. One that scales nothing holds no guess."""
    model = target.undefended
    if not (isinstance(model, WrappedTarget) and model.assumed):
        return
    steps = model.preprocessing
    if model is not target:
        fix = "If not, harden it again with the right flags."
    elif model.backend.usual.options.states_scale and not steps.keeps_values:
        fix = "If you do not know, audit it with labelled images first, and the export uses what that finds."
    else:
        return
    cause = f"Nothing says how {target.name} takes its pixels, and an export would have a guess built in"
    raise InputError(f"{cause}. If it takes {steps.describe()}, give {steps.flags}. {fix}")


def _connect(url: str, flags: ModelOptions, endpoint: EndpointOptions | None, data: Dataset | None) -> Target:
    """The data may be all that tells the shape and the classes, and it costs no query."""
    from cloneward.loading.endpoint import connect

    names = (data and (flags.class_order or data.class_names)) or ()
    classes = (data and (len(flags.class_order or ()) or data.classes)) or None
    return connect(url, flags, endpoint or EndpointOptions(), _resized_shape(data, flags), classes, names)


def _resized_shape(data: Dataset | None, flags: ModelOptions) -> ImageShape | None:
    resizing = ResizeSpec.of(flags, ImageShape(*flags.input_shape) if flags.input_shape else None)
    return common_shape([resizing.result(shape) for shape in data.image_shapes], []) if data else None


def _backend(model: Any, name: str, flags: ModelOptions, images: ImageShape | None) -> Backend:
    if isinstance(model, Mapping):
        return open_checkpoint(model, name, flags, images)
    if isinstance(model, nn.Module):
        return open_module(model, name)
    if callable(model) and not isinstance(model, type):
        return FunctionBackend(model, name)
    if not isinstance(model, Backend):
        raise InputError(f"{name} is not a model: its type is {type(model).__name__}. {_FORMS}")
    return model


def _resolve(text: str, options: ModelOptions) -> tuple[str, Any]:
    """The model's name, and the object behind a path or a factory."""
    exists = os.path.exists(text)  # noqa: PTH110 - Path.exists raises on a long name
    if os.path.isdir(text) or (not exists and re.match(r"hf:.*/|timm:(?!//)", text)):  # noqa: PTH112
        if exists and not os.path.exists(Path(text, CONFIG)):  # noqa: PTH110
            _refuse_other_format(Path(text))
        backend = open_repository(text)
        return backend.name, backend
    if not exists and names_code(text):
        return text, call_factory(text)
    if not exists and re.search(r"://|/v[12]/models/|/invocations\b", text):
        # Not quoted, as it may hold a password.
        raise InputError("The model is not a file. If it is a URL, start it with http:// or https://.")
    return Path(text).name, _open_file(Path(text), options)


def _open_file(path: Path, options: ModelOptions) -> Any:
    try:
        with path.open("rb") as stream:
            start = stream.read(128)
    except OSError as error:
        on_hub = re.fullmatch(REPOSITORY, str(path)) and not path.suffix and not path.parent.exists()
        fix = f"If it is on Hugging Face, write hf:{path}." if on_hub else _FORMS
        raise InputError(f"Cannot open the model {path}: {error.strerror}. {fix}") from error
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the model. Fetch it with `git lfs pull`.")
    suffix = path.suffix.lower()
    if not (is_safetensors := start[8:10] == b'{"'):
        _refuse_other_format(path, start)
    if is_safetensors or suffix == ".safetensors":
        header, tensors = read_safetensors(path)
        return tensors if header is None else restore_model(header, tensors, path)
    if start.startswith(b"\x08") or suffix == ".onnx":
        return OnnxBackend.open(path, options.fixed_inputs)
    if start.startswith((b"PK", b"\x80")) and suffix != ".npz":
        return open_torch_file(path, options.trust)
    what = "not a kind of model that cloneward reads" if start else "empty"
    raise InputError(f"{path} is {what}. {_FORMS}")


def _refuse_other_format(path: Path, start: bytes = b"") -> None:
    """Raise if a folder, or a file with this start, is a model of another format."""
    names = [file.name.lower() for file in (path, *path.glob("*")) if file.name]
    if start.startswith((b"\x08", b"PK", b"\x80")) and not re.fullmatch(_LOOKALIKES, names[0]):
        names = []
    formats = _OTHER_FORMATS.items()
    found = [(kind, fix) for kind, (first, _, fix) in formats if first and re.match(first, start, re.DOTALL)]
    found += [(kind, fix) for kind, (_, named, fix) in formats if any(re.fullmatch(named, n) for n in names)]
    if found:
        verb, (kind, fix) = "holds" if path.is_dir() else "is", found[0]
        raise InputError(f"{path} {verb} {kind}, not a kind of model that cloneward reads. {fix}")


def _refuse_contradictions(target: Target, options: ModelOptions) -> None:
    """A flag that cannot act must not pass in silence."""
    held = target.preprocessing if isinstance(target, WrappedTarget) else Preprocessing(shape=target.shape)
    stated = with_stated_scale(held, options)
    contradicted = {
        "--pixel-range, --mean and --std": options.states_scale and stated.affine() != held.affine(),
        "--bgr": options.bgr is not None and stated.bgr != held.bgr,
        "--layout": options.layout not in (None, held.layout) and held.shape.channels > 1,
        "--input-shape": options.input_shape and ImageShape(*options.input_shape) != held.shape,
        "--classes": options.classes not in (None, target.classes),
    }
    if flags := [flag for flag, differs in contradicted.items() if differs]:
        fix = f"Leave out {flags[0]}."
        raise InputError(f"{target.name} carries its own preprocessing: it {target.description}. {fix}")
