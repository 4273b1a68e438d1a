"""A run, which is one attack on one target with one seed, and the images and backbones that it is given."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cloneward.attacks import Attack
from cloneward.data.images import Dataset, Images
from cloneward.defenses import Defense
from cloneward.errors import InputError
from cloneward.evaluation.result import RunResult
from cloneward.models.backbones import BackboneSpec
from cloneward.models.zoo import ARCHITECTURES
from cloneward.options.commands import Treatment
from cloneward.randomness import generator
from cloneward.storage.output_folder import content_name
from cloneward.targets.oracle import AnswerMode

_DEFAULT_KNOWN_IMAGES = 100
_THUMBNAIL_SIDE, _COMPARED_AT_ONCE = 16, 256
_COPY_DISTANCE = 0.15
"""Of the usual distance from a test image to the nearest other. Saving or scaling moves an image less."""

Backbones = tuple[BackboneSpec, ...]


@dataclass(frozen=True)
class RunSpec:
    """A run's spec names all that its outcome depends on, so its id can name stored work."""

    attack: Attack
    defense: str
    answers: AnswerMode
    treatment: Treatment
    clone: str
    budget: int
    seed: int
    target_digest: str
    images_digest: str | None = None
    """Names the attacker's images, if the attack has any."""
    backbones: Backbones = ()
    code: tuple[str, ...] = ()
    """Digests of the source of the attack and of any defense, so that work is done again after an edit."""

    @cached_property
    def id(self) -> str:
        readable = f"{self.attack.name} {self.defense.partition(':')[0]} {self.answers} {self.seed}"
        return content_name(readable, {**vars(self), "attack": [self.attack.name, self.attack.model_dump()]})

    @property
    def title(self) -> str:
        against = "" if self.defense == "none" else f", against {self.defense}"
        treated = "" if self.treatment == "none" else f", {self.treatment}"
        return f"{self.attack.name}, {self.answers}{against}{treated}"

    def result(self, **outcome: Any) -> RunResult:
        alike = "id", "defense", "answers", "treatment", "clone", "budget", "seed"
        return RunResult(
            **{name: getattr(self, name) for name in alike},
            attack=self.attack.name,
            variant=self.attack.label,
            settings=self.attack.model_dump(mode="json"),
            knowledge=self.attack.knowledge,
            defense_aware=self.attack.aimed_at is not None,
            prior="scratch" if self.clone in ARCHITECTURES else "pretrained",
            backbones=[backbone.name for backbone in self.backbones],
            images_sha256=self.images_digest,
            **outcome,
        )


class AttackerData:
    """These are the images that thieves may be given. The test split is not among them."""

    def __init__(
        self, data: Dataset, known: int | None, pool: Images | None, field: Images | None, sample_size: int
    ) -> None:
        """A thief gets `sample_size` images of the `field`, or of the training split if any are `known`."""
        available = len(data.train or ())
        self.known = min(_DEFAULT_KNOWN_IMAGES, available) if known is None else known
        if self.known > available:
            cause = f"--known-images is {known:,}, and the data has {available:,} training images."
            raise InputError(f"{cause} Lower it, or give data with a larger training split.")
        self._train = data.train if self.known else None
        self._forbidden = data.test if field or data.overlap else None
        self._sample_size, self._samples = sample_size, dict[tuple[str, int], Images]()
        self.pool, self.pool_digest = pool, pool.fingerprint() if pool else None
        self.field = images.with_labels(None) if (images := field or self._train) else None

    def missing_for(self, attack: Attack) -> str | None:
        if attack.knowledge == "similar-data" and self.pool is None:
            return f"{attack.name} draws its queries from other images. Give them with --pool."
        if attack.knowledge == "few-images" and not self.known:
            return f"{attack.name} needs a few real images. Give a training split, and --known-images."
        if attack.knowledge == "field-images" and self.field is None:
            return f"{attack.name} needs unlabelled images of your field. Give them with --field."
        return None

    def images(self, attack: Attack, seed: int) -> Images | None:
        key = attack.knowledge, seed
        if attack.knowledge == "few-images" and self._train:
            if key not in self._samples:
                self._samples[key] = self._train.sample(self.known, generator(seed, "known images")).loaded()
            return attack.usable_images(self._samples[key])
        if attack.knowledge == "field-images" and self.field:
            if key not in self._samples:
                self._samples[key] = self._field_sample(self.field, seed)
            return self._samples[key]
        return self.pool if attack.knowledge == "similar-data" else None

    def _field_sample(self, images: Images, seed: int) -> Images:
        """Only as many are looked at as the thief can send, since a field's folder may be huge."""
        order = torch.randperm(len(images), generator=generator(seed, "field images"))
        if self._forbidden is None:
            return images[order[: self._sample_size]]
        test, kept = _thumbnails(self._forbidden), order[:0]
        # The nearest of all is the image itself.
        gaps = torch.cdist(test[:_COMPARED_AT_ONCE], test).sort().values[:, :2].amax(1)
        radius = 1e-4 + _COPY_DISTANCE * gaps.mean()
        for rows in order.split(_COMPARED_AT_ONCE):
            kept = torch.cat([kept, rows[torch.cdist(_thumbnails(images[rows]), test).amin(1) > radius]])
            if len(kept) >= self._sample_size:
                break
        if not len(kept):
            raise InputError(
                "Every image of the field is a copy of a test image, which no thief may have. "
                "Give others with --field, or do without by --known-images 0 and no --field."
            )
        return images[kept[: self._sample_size]]


def _thumbnails(images: Images) -> Tensor:
    small = [F.adaptive_avg_pool2d(batch, _THUMBNAIL_SIDE) for batch in images.batches()]
    return torch.cat(small).flatten(1).double()


def check_treatments(treatments: Collection[Treatment], defense: Defense | None) -> None:
    """Refuse a treatment that imitates a defense which a thief cannot run."""
    if defense is not None and not defense.imitable and {"bayes", "ddae"} & {*treatments}:
        cause = f"bayes and ddae run the defense on answers alone, and {defense.name} needs the images."
        raise InputError(f"{cause} Choose another --treatment, or another defense.")


def makes_sense(attack: Attack, mode: AnswerMode, treatment: Treatment) -> bool:
    """Tell whether an attack can use this answer mode with this treatment."""
    if attack.needs_probabilities and (mode == "label" or treatment == "top-label"):
        return False
    return mode == "probabilities" or treatment in ("none", "average", "robust", "told")
