"""A model on this machine as a Target, and ways to ask it sooner: from a cache, or on several threads."""

import copy
import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, cached_property, partial
from threading import get_ident
from typing import Any, Self, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cloneward.data.cache import RowCache, image_digests, padded
from cloneward.data.images import batch_size_for
from cloneward.devices import CPU, in_parallel, inference_batch
from cloneward.errors import InputError
from cloneward.models.features import FEATURES, FeatureLayer, choose_taps
from cloneward.models.libraries.metadata import ModelMetadata
from cloneward.models.zoo import Adapted
from cloneward.options.model import ModelOptions
from cloneward.randomness import generator
from cloneward.targets.backend import Backend
from cloneward.targets.base import Answers, Target
from cloneward.targets.outputs import SLACK, OutputSpec, TopKOutput
from cloneward.targets.preprocessing import Preprocessing
from cloneward.targets.torch import ModuleBackend, weights_digest
from cloneward_runtime.shape import ImageShape

_LARGE = 2**17

T = TypeVar("T")
R = TypeVar("R")


class WrappedTarget(Target):
    """A local model answers in three steps: the preprocessing, the backend, and reading its output."""

    unchecked: ModelOptions | None = None
    """The options it was opened with, if no data was at hand to check what they left unsaid."""

    def __init__(
        self,
        backend: Backend,
        preprocessing: Preprocessing,
        output_spec: OutputSpec,
        shape: ImageShape | None = None,
        remark: str = "",
        assumed: bool = False,
    ) -> None:
        """`shape` may be smaller than the model's input. `remark` says how the preprocessing was chosen."""
        stated, said = backend.stated, backend.stated.options
        same = (said.mean or (0,), said.std or (1,)) == (preprocessing.mean, preprocessing.std)
        if said.states_scale and same and said.pixel_range in (None, preprocessing.pixel_range):
            remark = remark or f"as {stated.source} says"
        self.backend, self.preprocessing, self.output_spec = backend, preprocessing, output_spec
        self.remark, self.assumed = remark, assumed
        self.name, self.shareable = backend.name, backend.shareable
        self.shape, self.classes = shape or preprocessing.shape, output_spec.classes
        names = stated.class_names or ()
        if output_spec.single and len(names) == 1:  # that of class 1
            names = f"not {names[0]}", names[0]
        self.class_names = names if len(names) == self.classes else None
        self.base, self.taps = stated.base, backend.taps
        self.gives_probabilities = output_spec.kind != "labels"
        self.threshold = stated.threshold if self.classes == 2 and self.gives_probabilities else None
        self.gives_top_only = isinstance(output_spec, TopKOutput)

    @classmethod
    def of_network(cls, network: nn.Module, architecture: str, shape: ImageShape, classes: int) -> Self:
        """Wrap a network that cloneward built, which takes pixels in 0..1 and gives logits."""
        backend = ModuleBackend.from_zoo(network, architecture, architecture, shape)
        backend.stated = ModelMetadata(base=network.base if isinstance(network, Adapted) else None)
        steps, reading = Preprocessing(shape=shape), OutputSpec(output="0", kind="logits", classes=classes)
        digest = weights_digest(f"{architecture} {shape}", network)
        return cls(backend, steps, reading).changed(architecture=architecture, _digest=digest)

    @property
    def description(self) -> str:  # type: ignore[override]
        scaled = f", scaled up from {self.shape}" if self.shape != self.input_shape else ""
        takes = self.preprocessing.describe() + scaled + (f" ({self.remark})" if self.remark else "")
        return f"takes {takes} and gives {self.output_spec.describe()}"

    @property
    def input_shape(self) -> ImageShape:
        return self.preprocessing.shape

    @torch.no_grad()
    def answer(self, images: Tensor, rng: torch.Generator | None = None) -> Answers:
        if not len(images):
            none = images.new_zeros(0, sum(tap.width for tap in self.taps)) if self.taps else None
            return Answers(images.new_zeros(0, self.classes), features=none)
        rows, features = [], []
        shape, device = self.input_shape, images.device
        size = inference_batch(device) if shape.size > _LARGE else batch_size_for(shape, device)
        for batch in images.detach().split(size):
            outputs = self.backend.run(self.preprocessing(batch))
            rows.append(self.output_spec.read(outputs, len(batch), self.name))
            features += [outputs[FEATURES].to(device)] if self.taps else []
        return Answers(torch.cat(rows).to(device), features=torch.cat(features) if features else None)

    def with_taps(self, taps: tuple[FeatureLayer, ...]) -> Self:
        return self.changed(taps=taps, backend=self.backend.with_taps(taps))

    def taking(self, preprocessing: Preprocessing) -> "WrappedTarget":
        """The same model, fed in another way."""
        return WrappedTarget(self.backend, preprocessing, self.output_spec, self.shape)

    def digest(self) -> str:
        return self._digest

    @cached_property
    def _digest(self) -> str:
        unused = {name for name in ("quantisation", "cut") if not getattr(self.output_spec, name)}
        reading = self.output_spec.model_dump_json(exclude=unused)
        steps = f"{self.shape} {self.preprocessing.model_dump_json()} {reading}"
        digest = hashlib.sha256(f"{self.backend.digest()} {steps}".encode())
        if not self.shareable:
            # A function's weights are out of sight, so its answers stand in for them.
            digest.update(self(probe_images(self.shape)).round(decimals=3).numpy().tobytes())
        return digest.hexdigest()

    def network(self) -> nn.Module | None:
        # Half precision loses an optimiser's small steps, and a guard's own layers are float32.
        target = self.widened()
        if not isinstance(target.backend, ModuleBackend) or not self.gives_probabilities:
            return None
        if self.architecture:
            return target.backend.user_module()
        if target.preprocessing.dtype not in ("float32", "float64") or self.gives_top_only:
            return None
        module = target.backend.module()
        weights = [weight.requires_grad_() for weight in module.parameters() if weight.is_floating_point()]
        return _Pipeline(target.preprocessing, module, self.output_spec).eval() if weights else None

    def widened(self) -> "WrappedTarget":
        """A torch module in half precision as one in float32, unless its code names the precision."""
        is_half = self.preprocessing.dtype in ("float16", "bfloat16")
        if not (is_half and isinstance(self.backend, ModuleBackend)):
            return self
        steps = self.preprocessing.changed(dtype="float32")
        wide = WrappedTarget(self.backend.in_float32(), steps, self.output_spec, self.shape, self.remark)
        return wide.described_as(self).changed(device=self.device) if wide._runs() else self

    def described_as(self, model: Target) -> Self:
        """This form of `model`, with what is known of that."""
        known = ("resizing", "class_names", "base", "threshold", "assumed")
        return self.changed(**{name: getattr(model, name) for name in known})

    def on(self, device: torch.device) -> Self:
        if (backend := self.backend.on(device)) is self.backend:  # it is there, or runs only on the CPU
            return self.changed()
        moved = self.changed(backend=backend, device=device)
        return moved if device == CPU or moved._runs() else self  # it may keep constants on the CPU

    def _runs(self) -> bool:
        with suppress(InputError):
            self.answer(probe_images(self.shape, 2))
            return True
        return False


class _Pipeline(nn.Module):
    def __init__(self, preprocessing: Preprocessing, model: nn.Module, output_spec: OutputSpec) -> None:
        super().__init__()
        self.preprocessing, self.model, self.output_spec = preprocessing, model, output_spec

    def forward(self, images: Tensor) -> Tensor:
        return self.output_spec.logits(self.model(self.preprocessing(images))[self.output_spec.output])


def with_features(target: Target) -> Target:
    """Return the target with taps, if it has layers in sight and still answers as before, or as it is."""
    if target.taps or not isinstance(target, WrappedTarget):
        return target
    images, backend = probe_images(target.shape, 3), target.backend
    batch = target.preprocessing(images)
    with suppress(InputError):  # onnxruntime refuses the longer graph in the oldest operator sets
        if taps := choose_taps(backend.layer_inputs(batch), backend.layer_inputs(batch.flip(0))):
            tapped = target.with_taps(taps)
            # In a quantised graph, one more output can change which operators are fused.
            return tapped if tapped(images).allclose(target(images), atol=SLACK) else target
    return target


def side_by_side(target: Target, work: Callable[[Target, T], R], items: Iterable[T]) -> Iterator[R]:
    """Map over batches of photos with a copy of the target for each core, while the next ones are made."""
    is_local = target.shareable and not target.remote and target.device == CPU
    if not (is_local and target.shape.is_photo and torch.get_num_threads() > 1):
        return (work(target, item) for item in items)
    own_target = cache(lambda thread: target.for_thread())
    return in_parallel(lambda item: work(own_target(get_ident()), item), items)


def probe_images(shape: ImageShape, count: int = 11) -> Tensor:
    """Return fixed images, coarse to fine and dark to light, that draw varied answers from a model."""
    rng = generator("probe")
    images = []
    for index in range(count):
        side = 2 ** (1 + index % 5)
        field = torch.rand(1, shape.channels, side, side, generator=rng)
        images.append(F.interpolate(field, shape[1:], mode="bilinear") ** (0.3, 1, 4)[index % 3])
    return torch.cat(images)


class CachedTarget(Target):
    """A cache of answers stands behind the Oracle and any defense, so queries are counted and defended."""

    def __init__(self, target: Target, cache: RowCache | None = None) -> None:
        """With a `cache`, processes share the answer to each image. With none, this and its copies do."""
        self._target, self._cache = target, cache
        # A digest misses changes to a module's code, so no later audit is given these answers.
        self._key = f"{cache.opening} {target.digest()} {target.taps}" if cache else ""
        self._kept: dict[bytes, bytes] = {}
        vars(self).update({name: getattr(target, name) for name in Target.__annotations__})

    @property
    def undefended(self) -> Target:
        """The model itself, which remembers nothing."""
        return self._target

    def answer(self, images: Tensor, rng: torch.Generator | None = None) -> Answers:
        if self.device != CPU or not len(images):  # a GPU answers sooner than the CPU could look it up
            return self._target.answer(images, rng)
        names, compute, batch = image_digests(images), partial(self._rows, rng=rng), inference_batch(CPU)
        if self._cache:
            rows = self._cache.rows(
                self._key, names, lambda new: padded(compute, images[new], batch), torch.float32, 2 * batch
            )
        else:
            if new := [row for row, name in enumerate(names) if name not in self._kept]:
                computed = zip(new, compute(images[new]).cpu().numpy(), strict=True)
                self._kept.update({names[row]: values.tobytes() for row, values in computed})
            content = bytearray().join(self._kept[name] for name in names)
            rows = torch.frombuffer(content, dtype=torch.float32).view(len(names), -1)
        rows = rows.to(images.device)
        return Answers(rows[:, : self.classes], features=rows[:, self.classes :] if self.taps else None)

    def _rows(self, images: Tensor, rng: torch.Generator | None) -> Tensor:
        answers = self._target.answer(images, rng)
        return torch.cat([part for part in (answers.probabilities, answers.features) if part is not None], 1)

    def digest(self) -> str:
        return self._target.digest()

    def network(self) -> nn.Module | None:
        return self._target.network()

    def on(self, device: torch.device) -> "CachedTarget":
        moved = self._target.on(device)
        return self.changed(_target=moved, device=moved.device)

    def __deepcopy__(self, memo: dict[int, Any]) -> "CachedTarget":
        return self.changed(_target=copy.deepcopy(self._target, memo))


def remembering(target: Target, cache: RowCache | None = None) -> Target:
    """Return the target with a cache of the model's answers behind any defense, if one would be right."""
    model = target.undefended
    # Nothing is known of a function, which may count its callers.
    if model.remote or not model.shareable or answers_at_random(model):
        return target
    cached = CachedTarget(model, cache)
    return cached if model is target else target.changed(original=cached)


def answers_at_random(target: Target) -> bool:
    """Tell whether a local model, behind any defense, answers one image in two ways."""
    model, images = target.undefended, probe_images(target.shape, 2)
    with torch.random.fork_rng(devices=[]):
        return not target.remote and not model(images).equal(model(images))
