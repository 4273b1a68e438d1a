"""Fit a defense to a model and solve for its strength."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from cloneward.data.images import Dataset, Images
from cloneward.defenses import DEFENSES, Defense, Owner
from cloneward.defenses.hardened import Hardened
from cloneward.defenses.output.simple import Truncation
from cloneward.defenses.watermark import Marked, Watermark, WatermarkGuard
from cloneward.devices import choose_device
from cloneward.errors import InputError
from cloneward.execution.jobs import Job
from cloneward.hardening.calibration import Calibration, calibrate, weaken
from cloneward.loading.formats.onnx_snapshot import snapshot_model
from cloneward.options.commands import HardenOptions
from cloneward.randomness import generator, seeded
from cloneward.source_digest import source_digest
from cloneward.storage.output_folder import content_name
from cloneward.storage.weights import read_state, write_state
from cloneward.targets.base import Target
from cloneward.targets.local import WrappedTarget, remembering, with_features
from cloneward.targets.torch import ModuleBackend

_HELD_BACK = 5000
_FEWEST_TRAINING_IMAGES = _FEWEST_POOL_IMAGES = 20
_MOST_POOL_TESTED = 500


def with_feature_outputs(model: Target) -> Target:
    """Return a form of the model that gives its features too, if any form has its layers in sight.

    A torch module in half precision is widened, as its export will be: decoys copy the rounding of the
    true answers, which must therefore stay the same. TorchScript and exported programs take no hooks,
    so they become the ONNX graph that their hardened file would hold anyway.
    """
    backend = model.backend if isinstance(model, WrappedTarget) and not model.architecture else None
    if not isinstance(model, WrappedTarget) or not isinstance(backend, ModuleBackend):
        return with_features(model)
    tapped = with_features(wide := model.widened())
    if not tapped.taps:
        with suppress(InputError):
            tapped = with_features(snapshot_model(wide, backend))
    assert isinstance(tapped, WrappedTarget)
    return (tapped if tapped.taps else wide).described_as(model)


def quickest_form(model: Target) -> Target:
    """Return a photo model as a graph if it can be one, which a CPU runs up to twice as fast as torch."""
    if model.shape.is_photo and isinstance(model, WrappedTarget) and isinstance(model.backend, ModuleBackend):
        with suppress(InputError):
            return snapshot_model(model, model.backend).described_as(model)
    return model


def hold_back(train: Images) -> tuple[Images, Images]:
    """Split off validation images from the rest. `cloneward train` leaves out the same ones."""
    return train.split(min(_HELD_BACK, len(train) // 5), generator("validation"))


@dataclass(frozen=True, eq=False)
class DefenseData:
    """What a defense is fitted and calibrated on. The test split is not in it."""

    train: Images
    validation: Images
    notes: tuple[str, ...] = ()
    pool: Images | None = None
    """Unrelated images that the owner has."""
    held_back: bool = True
    """Whether the validation images came from the training split, so that the model may have seen them."""

    @classmethod
    def gather(cls, data: Dataset, validation: Images | None, pool: Images | None = None) -> "DefenseData":
        if data.train is None or len(data.train) < _FEWEST_TRAINING_IMAGES:
            raise InputError(
                f"A defense is fitted on training images, and {data.name} has too few. "
                f"Give data with a training split of {_FEWEST_TRAINING_IMAGES} images or more."
            )
        train, notes = data.train, []
        if validation is not None and any(
            len(own) == len(validation) and own.digest() == validation.digest() for own in (train, data.test)
        ):
            raise InputError(
                "--validation gives the data's own training or test images. Give others, or none."
            )
        validation = data.validation if validation is None else validation
        held_back = validation is None
        if validation is None:
            validation, train = hold_back(train)
            notes.append(
                f"Strength was solved on {len(validation):,} images held back from the training split. "
                "The model may have seen them, unless `cloneward train` made it; --validation takes others."
            )
        return cls(train, validation, tuple(notes), pool, held_back)


def split_pool(pool: Images) -> tuple[Images, Images]:
    """Split a pool into images to fit on and to test on, in order, so that a kind falls on one side."""
    if len(pool) < _FEWEST_POOL_IMAGES:
        raise InputError(
            f"--pool has {len(pool)} images, and a gate needs {_FEWEST_POOL_IMAGES} or more to learn from "
            "and be tested on. Give a thousand or so, of many kinds."
        )
    tested = min(len(pool) // 4, _MOST_POOL_TESTED)
    return pool[:-tested], pool[-tested:]


def trial_key(seed: int) -> bytes:
    """Derive a key from a seed, for a guard that is only measured and whose scores must repeat."""
    return hashlib.sha256(f"trial {seed}".encode()).digest()


def create_defense(choice: Any) -> Defense:
    """Return the defense that a name, a table of settings or an object stands for."""
    defense = DEFENSES.create(choice)
    if not isinstance(defense, Defense):
        raise InputError(f"{choice!r} is not a defense. Give a name from `cloneward list`, or a Defense.")
    return defense


def choose_watermark(defense: Defense, options: HardenOptions) -> tuple[Defense, Watermark | None]:
    """Return the defense and any mark on top of it. If the defense is the mark, the flags set that."""
    stated = {"l1": options.watermark_l1, "flips": options.watermark_flips}
    stated = {name: value for name, value in stated.items() if value is not None}
    if not (options.watermark or stated or isinstance(defense, Watermark)):
        return defense, None
    mark = (defense if isinstance(defense, Watermark) else Watermark()).changed(**stated)
    if isinstance(defense, Truncation) and defense.leaves_only_labels:
        mark.check_shows_in_labels(f"{defense.label} serves labels only")
    if 100 * mark.flips > options.max_accuracy_drop + 1e-9:
        raise InputError(
            f"Each label that the watermark flips may be lost, which is up to {100 * mark.flips:g} points. "
            f"Raise --max-accuracy-drop to that, and to more if another defense needs some."
        )
    return (mark, None) if isinstance(defense, Watermark) else (defense, mark)


def check_hardenable(model: Target) -> None:
    """Refuse a model that is hardened already, or that is an endpoint."""
    if isinstance(model, Hardened):
        raise InputError(
            f"{model.name} is hardened already, with {model.defense.name}. Give the plain model."
        )
    if model.remote:
        raise InputError(
            f"A defense goes inside the API, and {model.name} is an endpoint. Give the model's file."
        )


def check_fits(model: Target, defense: Defense) -> None:
    """Refuse a defense that cannot work on this model, before any fitting."""
    if defense.needs_weights:
        defense.trainable_copy(model)  # refuses a model that has no weights
    if isinstance(defense, Watermark):
        defense.build(model)  # refuses labels that it may not flip


def fit_defense(
    model: Target,
    defense: Defense,
    data: DefenseData,
    max_drop: float,
    key: bytes,
    seed: int,
    device: str,
    report: Callable[[float], None],
    watermark: Watermark | None = None,
    test: Images | None = None,
) -> tuple[Hardened, Calibration]:
    """Fit a defense, solve for its strength, and add any `watermark`. `test` may weaken a random guard."""
    place, share = choose_device(device), 0.8 if watermark else 1
    rng, validation = generator(seed, defense.name), data.validation.loaded()
    unseen, progress = not data.held_back, lambda _, done: report(done)
    owner = Owner(data.train, rng, key, place, progress, validation, data.pool, unseen, max_drop)
    model = with_feature_outputs(model) if defense.reads_features or watermark else model
    # The fit, the calibration and the mark read the same photos.
    asked = remembering(model) if defense.reads_features and model.shape.is_photo else model
    hardened = Hardened.fit(asked, defense, owner.during(0, 0.99 * share))
    # The strength must not depend on the mark's key, so its flips are set aside in full beforehand.
    left = max_drop - 100 * (watermark.flips if watermark else 0)
    calibration = calibrate(placed := hardened.on(place), validation, left, unseen)
    if test and hardened.guard.noise_size:
        calibration = replace(calibration, strength=weaken(placed, test, left, unseen))
    hardened.guard.strength.fill_(calibration.strength)
    if watermark:
        owner = replace(owner, rng=generator(seed, "watermark"))
        mark = Hardened.fit(asked, watermark, owner.during(share, 0.99))
        assert isinstance(mark.guard, WatermarkGuard)
        hardened = Hardened(mark.original, defense, Marked(defense, hardened.guard, watermark, mark.guard))
    return hardened.changed(original=hardened.original.undefended), calibration


@dataclass(eq=False)
class CachedDefenseFit:
    """A defense that is fitted once for a model, and kept in `folder` for whoever asks again."""

    model: Target
    defense: Defense
    data: DefenseData
    max_drop: float
    key: bytes = field(repr=False)
    seed: int
    folder: Path
    test: Images | None = None

    def __post_init__(self) -> None:
        model, data, defense = self.model, self.data, self.defense.suited_to(self.model)
        self.model, self.defense = with_feature_outputs(model) if defense.reads_features else model, defense
        images = [part.digest() for part in (data.train, data.validation, self.test) if part]
        pool = data.pool.fingerprint() if data.pool and defense.uses_pool else None
        settings = [defense.model_dump(), self.max_drop, hashlib.sha256(self.key).hexdigest(), self.seed]
        inputs = [model.digest(), model.threshold, self.model.taps, images, pool, settings]
        name = content_name(defense.name, [*inputs, source_digest(defense, fit_defense)])
        self.path = self.folder / f"{name}.guard"

    def jobs(self, device: str) -> list[Job]:
        """None if it has been fitted before."""
        if self._read() is not None:
            return []
        arguments = {name: value for name, value in vars(self).items() if name not in ("folder", "path")}
        task, cost = f"fitting {self.defense.label}", 60 if self.defense.needs_weights else 20
        return [Job(task, fit_defense, arguments | {"device": device}, self._write, cost=cost)]

    def fitted(self) -> tuple[Hardened, Calibration]:
        fitted = self._read()
        assert fitted is not None, "the jobs come first"
        return fitted

    def _read(self) -> tuple[Hardened, Calibration] | None:
        if (saved := read_state(self.path)) is None:
            return None
        with seeded(generator("unused")):
            guard = self.defense.restore(self.model, saved["guard"])
        return Hardened(self.model, self.defense, guard), Calibration(**saved["calibration"])

    def _write(self, fitted: tuple[Hardened, Calibration]) -> None:
        hardened, calibration = fitted
        write_state(self.path, {"guard": hardened.guard.state_dict(), "calibration": asdict(calibration)})
