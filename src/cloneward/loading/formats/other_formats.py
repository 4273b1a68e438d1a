"""Model formats that cloneward does not read, and how to convert each."""

import re
from pathlib import Path

from cloneward.errors import InputError

_SERVE = "Give the model that it was built from as ONNX, or serve it and give its URL."
_TF = "Convert it with `python -m tf2onnx.convert {} --output model.onnx`.".format
_KERAS = 'Load it in Keras, and convert it with `model.export("model.onnx", format="onnx")`.'
_JOIN = "Join it with `python -m torch.distributed.checkpoint.format_utils dcp_to_torch FOLDER model.pt`."

_FORMATS = {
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


def refuse_other_format(path: Path, start: bytes = b"") -> None:
    """Raise if a folder, or a file with this start, is a model of another format."""
    names = [file.name.lower() for file in (path, *path.glob("*")) if file.name]
    if start.startswith((b"\x08", b"PK", b"\x80")) and not re.fullmatch(_LOOKALIKES, names[0]):
        names = []
    kinds = [kind for kind, (first, _, _) in _FORMATS.items() if first and re.match(first, start, re.DOTALL)]
    kinds += [kind for kind, (_, named, _) in _FORMATS.items() if any(re.fullmatch(named, n) for n in names)]
    if kinds:
        verb, fix = "holds" if path.is_dir() else "is", _FORMATS[kinds[0]][2]
        raise InputError(f"{path} {verb} {kinds[0]}, not a kind of model that cloneward reads. {fix}")
