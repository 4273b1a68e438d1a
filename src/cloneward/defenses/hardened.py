"""A model with a guard in front of it, which is a Target like any other."""

import copy
import hashlib
import secrets
from functools import partial

import torch
from torch import Tensor

from cloneward.defenses.base import Defense, Guard, Owner
from cloneward.errors import InputError
from cloneward.randomness import seeded
from cloneward.targets.base import Answers, Target


class Hardened(Target):
    def __init__(self, original: Target, defense: Defense, guard: Guard) -> None:
        self.original, self.defense, self.guard = original, defense, guard.eval()
        self.name, self.description = original.name, original.description
        self.shape, self.classes = original.shape, original.classes
        self.gives_probabilities = original.gives_probabilities
        self.shareable, self.remote = original.shareable, original.remote
        self.class_names, self.base = original.class_names, original.base
        self.resizing = original.resizing

    @classmethod
    def fit(cls, original: Target, defense: Defense, owner: Owner) -> "Hardened":
        model = original.on(owner.device)
        if defense.needs_weights:
            network = defense.trainable_copy(model)  # refuses a model that has no weights
            if next(network.parameters()).device.type != owner.device.type:
                raise InputError(
                    f"{defense.name} retrains {model.name}, which does not run on {owner.device}. "
                    "Give --device cpu."
                )
        with seeded(owner.rng):
            guard = defense.build(original).to(owner.device)
            defense.fit(guard, model, owner)
        return cls(original, defense, guard.cpu())

    @torch.no_grad()
    def answer(self, images: Tensor, rng: torch.Generator | None = None) -> Answers:
        if rng is None:
            rng = torch.Generator().manual_seed(secrets.randbits(63))
        device = self.guard.strength.device
        noise = torch.rand(len(images), self.guard.noise_size, generator=rng).to(device)
        probabilities, flagged = self.guard(partial(self.original, rng=rng), images.to(device), noise)
        return Answers(
            probabilities.to(images.device), None if flagged is None else flagged.to(images.device)
        )

    def digest(self) -> str:
        digest = hashlib.sha256(f"{self.original.digest()} {self.defense.label}".encode())
        for tensor in self.guard.state_dict().values():
            digest.update(tensor.cpu().contiguous().numpy().tobytes())
        return digest.hexdigest()

    def on(self, device: torch.device) -> "Hardened":
        return self._with(self.original.on(device), copy.deepcopy(self.guard).to(device))

    def for_run(self, run: str, position: int = 0) -> "Hardened":
        return self._with(self.original.for_run(run, position), self.guard)

    def _with(self, original: Target, guard: Guard) -> "Hardened":
        other = Hardened(original, self.defense, guard)
        vars(other).update({name: getattr(self, name) for name in ("resizing", "class_names", "base")})
        return other
