"""What a user can say about a model or an endpoint. What is left unsaid is read from it or detected."""

import csv
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from cloneward.settings import Count, Settings, requiring
from cloneward_runtime.shape import CropOffset as CropOffset
from cloneward_runtime.shape import Interpolation as Interpolation
from cloneward_runtime.shape import ResizeSteps as ResizeSteps

Layout = Literal["nchw", "nhwc"]
OutputKind = Literal["logits", "probabilities", "log-probabilities", "labels"]
InputType = Literal["float32", "float64", "float16", "uint8", "int32", "int64", "png", "png-base64"]


def _as_list(value: object) -> object:
    """Read `0.485,0.456,0.406`, `3x32x32`, one number or an array as a list."""
    if isinstance(value, str):
        return [part for part in re.split(r"[,x\s]+|\.\.", value.strip("()[] ").lower()) if part]
    if hasattr(value, "reshape"):
        return value.reshape(-1).tolist()
    return [value] if isinstance(value, int | float) else value


def _as_names(value: object) -> object:
    """Read `dog,"cat, black",bird`, or `background,0..999`."""
    if isinstance(value, str):
        value = next(csv.reader([" ".join(value.splitlines())], skipinitialspace=True), [])
    if not isinstance(value, Iterable):
        return value
    names: list[str] = []
    for name in (str(entry).strip() for entry in value):
        span = re.fullmatch(r"(\d{1,5})\.\.(\d{1,5})", name)
        names += map(str, range(int(span[1]), int(span[2]) + 1)) if span else [name]
    if twice := [name for name, count in Counter(names).items() if count > 1 and name != "?"]:
        raise ValueError(f"it lists {twice[0]!r} twice")
    return names


def _as_assignments(value: object) -> object:
    """Read `keep_prob=1,training=false`, or a mapping."""
    if isinstance(value, Mapping):
        value = [f"{name}={number}" for name, number in value.items()]
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def _assignment(text: str) -> tuple[str, float] | None:
    name, _, word = (part.strip() for part in text.rpartition("="))
    with suppress(ValueError):
        if name and math.isfinite(number := float({"true": 1, "false": 0}.get(word.lower(), word))):
            return name, number
    return None


def _as_fraction(value: object) -> object:
    if isinstance(value, str) and value.strip().endswith("%"):
        return float(value.strip()[:-1]) / 100
    return float(value) / 100 if isinstance(value, str | int | float) and float(value) > 1 else value


def _check_shape(value: tuple[int, ...]) -> tuple[int, ...]:
    shape = (1, *value) if len(value) == 2 else value
    if len(shape) != 3 or shape[0] not in (1, 3):
        raise ValueError("write 1 or 3 channels, height and width, as in 3x32x32, whatever the layout")
    return shape


_Listed = BeforeValidator(_as_list)
_Distinct = requiring(lambda ends: ends[0] != ends[1], "black and white must differ, as in 0 255")
_ByChannel = requiring(lambda values: len(values) in (1, 3), "give one value, or three for colour channels")
_Named = requiring(_assignment, "write each input's name and a number, as in keep_prob=1,training=false")
_Assignments = Annotated[tuple[Annotated[str, _Named], ...] | None, BeforeValidator(_as_assignments)]
_Steps = Annotated[str, AfterValidator(lambda text: text and str(ResizeSteps.parse(text)))]


class ModelOptions(Settings):
    """These options say how a model is opened, fed and read."""

    pixel_range: Annotated[tuple[float, float], _Listed, _Distinct] | None = None
    """The values that the model takes for black and white, such as 0 255. Detected if not given."""
    mean: Annotated[tuple[float, ...], _Listed, _ByChannel] | None = None
    """Subtracted after the pixel range: one value, or one a channel such as 0.485,0.456,0.406."""
    std: Annotated[tuple[PositiveFloat, ...], _Listed, _ByChannel] | None = None
    """Divides after the mean: one value, or one a channel such as 0.229,0.224,0.225."""
    bgr: bool | None = None
    """Whether the model takes blue first. --mean and --std are then in that order too."""
    layout: Layout | None = None
    """Whether the model takes channels first (nchw) or last (nhwc). Read from its input if not given."""
    input_shape: Annotated[tuple[PositiveInt, ...], _Listed, AfterValidator(_check_shape)] | None = None
    """One image as channels x height x width, such as 3x32x32, where the model does not say."""
    resize: PositiveInt | None = None
    """Scale each image's shorter side to this many pixels first. Size and crop are detected if not given."""
    crop: PositiveInt | None = None
    """Then cut out a central square of this many pixels."""
    crop_offset: CropOffset | None = None
    """Where a crop starts between two pixels: round (torchvision, timm; default) or floor (transformers)."""
    squash: bool = False
    """Scale whole images to the model's size, whatever their aspect ratio, and try no crop."""
    resize_steps: _Steps | None = None
    """In place of --resize and --crop, any other framing, such as 'stretch 256x256, crop 224x224'."""
    interpolation: Interpolation | None = None
    """How images are scaled. Default: what the model says, or else bilinear."""
    input_values: _Assignments = None
    """What an ONNX model's inputs besides the images are given, such as keep_prob=1,training=false."""
    output: str | None = Field(None, coerce_numbers_to_str=True)
    """Which of several outputs holds the answer, by name or by position from 0."""
    output_kind: OutputKind | None = None
    """What that output holds. Told from its values if not given."""
    classes: int | None = Field(None, ge=2)
    """The number of classes, for a model that gives labels only."""
    class_order: Annotated[tuple[str, ...] | None, BeforeValidator(_as_names)] = None
    """The data's classes, by name or number, in the order of the model's outputs: dog,cat,bird."""
    threshold: float | None = Field(None, gt=0, lt=1)
    """For two classes: the score of the second above which your callers take it to be the answer."""
    arch: str | None = None
    """The network for bare weights: from `cloneward list`, timm:NAME, torchvision:NAME or module:factory."""
    weights: str | None = None
    """Which of a checkpoint's sets of weights to take, by its key. Default: an average, else the model's."""
    trust: bool = False
    """Open formats that can run code (.pt2, TorchScript, pickled modules). Only for files you trust."""
    expect_accuracy: Annotated[float, Field(gt=0, le=1), BeforeValidator(_as_fraction)] | None = None
    """The accuracy that you know the model has, such as 0.917 or 91.7, to catch wrong preprocessing."""

    @model_validator(mode="after")
    def _check_crop(self) -> Self:
        if self.resize and self.crop and self.crop > self.resize:
            raise ValueError(f"--crop {self.crop} is larger than --resize {self.resize}. Swap or change them")
        if self.resize_steps and (self.resize or self.crop or self.squash):
            raise ValueError("--resize-steps replaces --resize, --crop and --squash. Give one or the other")
        return self

    @property
    def states_framing(self) -> bool:
        """Whether it says how a photo is scaled and cropped, so that there is nothing to detect."""
        return bool(self.resize or self.crop or self.squash or self.resize_steps)

    @property
    def fixed_inputs(self) -> dict[str, float]:
        return dict(filter(None, map(_assignment, self.input_values or ())))

    @property
    def states_scale(self) -> bool:
        """Whether the user has said how pixels are scaled, so that there is nothing to detect."""
        return any(value is not None for value in (self.pixel_range, self.mean, self.std))


def is_url(source: object) -> bool:
    """Say whether a model is given as the URL of an endpoint."""
    return isinstance(source, str) and source.lower().startswith(("http://", "https://"))


class EndpointOptions(Settings):
    """These options say how to talk to a model that is given as a URL."""

    protocol: Literal["auto", "v2", "v1", "mlflow", "torchserve"] = "auto"
    """Open Inference (v2), TensorFlow Serving (v1), MLflow or TorchServe. The URL tells which."""
    input_name: str | None = None
    """The name of the endpoint's input, if its metadata does not give it."""
    input_type: InputType | None = None
    """What the endpoint takes: numbers of this type, or PNG files. Default: its metadata, else float32."""
    endpoint_labels: str | None = None
    """For an endpoint that answers with class names: all of them in the data's order, as in cat,dog."""
    request_batch: Count = 64
    """The most images in one request."""
    rate_limit: float | None = Field(None, gt=0)
    """The most requests a second, over all workers."""
    max_queries: Count | None = None
    """The most images to send in all, evaluation and earlier attempts at this audit included."""
    timeout: float = Field(30.0, gt=0, le=86_400)
    """Seconds to wait for the whole of one reply."""
    retries: int = Field(8, ge=0)
    """How often to repeat a request after a time-out, a lost connection, 429 or 5xx."""
    token_env: str = "CLONEWARD_ENDPOINT_TOKEN"
    """The name of the environment variable that holds the endpoint's token."""
    token_header: str = Field("Authorization", pattern=r"^[A-Za-z0-9_-]+$")
    """The header that carries the token. In Authorization, a bare token is sent as a bearer token."""

    @property
    def class_names(self) -> list[str]:
        return [name.strip() for name in self.endpoint_labels.split(",")] if self.endpoint_labels else []
