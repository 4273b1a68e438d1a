"""A model with a guard in front of it, which is a Target like any other."""

import copy
import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Generator, Tensor

from cloneward.defenses.base import Defense, Guard, Owner, WholeModel
from cloneward.defenses.decoy.guard import DecoyGuard
from cloneward.defenses.watermark import Marked, Watermark, WatermarkGuard, without_mark
from cloneward.devices import full_precision
from cloneward.errors import InputError
from cloneward.randomness import seeded
from cloneward.targets.base import Answers, Target
from cloneward.targets.local import with_features
from cloneward_runtime.ties import TieBreaks


class Hardened(Target):
    """A hardened model answers through its guard, and is a Target like any other."""

    ties: TieBreaks | None = None
    """What `harden` solved for `--keep-evidence`. Only the engine breaks ties."""

    def __init__(self, original: Target, defense: Defense, guard: Guard) -> None:
        self.original, self.defense, self.guard = original, defense, guard.eval()
        self.name, self.description = original.name, original.description
        self.shape, self.classes = original.shape, original.classes
        self.gives_probabilities = original.gives_probabilities
        self.shareable, self.remote = original.shareable, original.remote
        self.class_names, self.base = original.class_names, original.base
        self.resizing, self.threshold = original.resizing, original.threshold
        self.device = original.device

    @classmethod
    def fit(cls, original: Target, defense: Defense, owner: Owner) -> "Hardened":
        original = with_features(original) if defense.reads_features else original
        model = original.on(owner.device)
        if defense.needs_weights:
            network = defense.trainable_copy(model)  # refuses a model that has no weights
            if next(network.parameters()).device.type != owner.device.type:
                cause = f"{defense.name} retrains {model.name}, which does not run on {owner.device}"
                raise InputError(f"{cause}. Give --device cpu.")
        with seeded(owner.rng):
            guard = defense.build(original).to(owner.device)
            defense.fit(guard, model, owner)
        return cls(original, defense, guard.cpu())

    @property
    def undefended(self) -> Target:
        return self.original

    @property
    def decoy(self) -> DecoyGuard | None:
        return next((part for part in self.guard.modules() if isinstance(part, DecoyGuard)), None)

    @property
    def mark(self) -> WatermarkGuard | None:
        return next((part for part in self.guard.modules() if isinstance(part, WatermarkGuard)), None)

    @property
    def watermark(self) -> Watermark | None:
        """The settings of its mark, whether that is the defense or was added to one."""
        if isinstance(self.guard, Marked):
            return self.guard.settings
        return self.defense if isinstance(self.defense, Watermark) else None

    @property
    def keyed(self) -> bool:
        return self.defense.keyed or self.watermark is not None

    def answer(self, images: Tensor, rng: Generator | None = None) -> Answers:
        return self.answer_clients(images, (), rng)

    @torch.no_grad()
    def answer_clients(self, images: Tensor, clients: Sequence[str], rng: Generator | None = None) -> Answers:
        device, size = self.guard.strength.device, (len(images), self.guard.noise_size)
        noise = _fresh_noise(*size) if rng is None else torch.rand(size, generator=rng)
        given, noise, undefended = images.to(device), noise.to(device, non_blocking=True), None

        def model(asked: Tensor) -> Answers:
            nonlocal undefended
            truth = self.original.answer(asked, rng)
            undefended = truth.probabilities if asked is given else undefended
            return truth

        with full_precision:
            answers = self.guard.respond(WholeModel(model), given, noise, clients)
        return replace(answers, undefended=undefended).to(images.device)

    def digest(self) -> str:
        digest = hashlib.sha256(f"{self.original.digest()} {self.defense.label}".encode())
        for tensor in self.guard.state_dict().values():
            digest.update(tensor.cpu().contiguous().numpy().tobytes())
        return digest.hexdigest()

    def on(self, device: torch.device) -> "Hardened":
        original, guard = self.original.on(device), copy.deepcopy(self.guard).to(device)
        return self.changed(original=original, guard=guard, device=original.device)

    def for_run(self, run: str, position: int = 0) -> "Hardened":
        return self.changed(original=self.original.for_run(run, position))


def imitation_of(target: Target) -> Callable[[Tensor, Generator], Tensor] | None:
    """Return the target's defense as a thief can run it on answers alone, if a thief can."""
    if not isinstance(target, Hardened) or not target.defense.imitable:
        return None
    return partial(target.defense.imitate, copy.deepcopy(without_mark(target.guard)).cpu())


def _fresh_noise(count: int, size: int) -> Tensor:
    """From the operating system. A torch generator keeps 32 bits of its seed, which can be guessed."""
    bits = np.frombuffer(os.urandom(4 * count * size), np.uint32) >> 8
    return torch.from_numpy(bits.astype(np.float32) / 2**24).view(count, size)
