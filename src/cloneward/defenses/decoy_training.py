"""Teach the gate the owner's images against outliers, the hardest of which are mined as it learns."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cloneward.data.images import Images
from cloneward.defenses.base import Owner
from cloneward.defenses.decoy_gate import Gate
from cloneward.defenses.decoy_outliers import cut_up, draw_outliers, jostle, mutate, take_tones
from cloneward.synthetic.families import Family

_ROUND = 20
"""Steps between two searches for hard outliers."""
_HONEST, _FRESH, _CUT_UP, _HARD = 56, 16, 20, 36
"""What one step's batch is made of."""
_SEARCHED = 1536
_KEPT = 2048
_TONED = 256
_BRED = 256
_LR = 4e-3


def train_gate(gate: Gate, honest: Images, families: list[Family], steps: int, owner: Owner) -> Tensor:
    """`honest` holds reduced images under the model's own labels. Gives the hardest outliers found."""
    rng = owner.rng
    rounds = -(-steps // _ROUND)
    gate.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimiser = torch.optim.AdamW(gate.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, _LR, total_steps=rounds * _ROUND, pct_start=0.15
    )
    hard = torch.empty(0, *honest.shape)

    def pick(images: Tensor, count: int) -> Tensor:
        return images[torch.randint(len(images), (count,), generator=rng)]

    def real(count: int) -> Images:
        return honest[torch.randint(len(honest), (count,), generator=rng)]

    for done in range(rounds):
        fresh = draw_outliers(families, _SEARCHED, honest.shape, rng)
        if _TONED:
            fresh[:_TONED] = take_tones(fresh[:_TONED], real(_TONED).floats())
        bred = mutate(pick(hard, _BRED), rng) if len(hard) and _BRED else hard[:0]
        found = _hardest(gate, torch.cat([fresh, bred]), _KEPT // 8, owner)
        hard = torch.cat([found, hard])[:_KEPT]

        inliers = real(_ROUND * _HONEST)
        parts = [
            inliers.floats(),
            pick(fresh, _ROUND * _FRESH),
            cut_up(real(_ROUND * _CUT_UP).floats(), rng),
            pick(hard, _ROUND * _HARD),
        ]
        batches = torch.cat([part.unflatten(0, (_ROUND, -1)) for part in parts], 1)
        batches = jostle(batches.flatten(0, 1), rng).view_as(batches).to(owner.device)
        assert inliers.labels is not None
        gate.train()
        for batch, labels in zip(batches, inliers.labels.view(_ROUND, -1).to(owner.device), strict=True):
            logits = gate(batch)
            targets = F.pad(labels, (0, len(batch) - _HONEST), value=logits.shape[1] - 1)
            optimiser.zero_grad()
            F.cross_entropy(logits, targets).backward()
            optimiser.step()
            schedule.step()
        owner.progress("Training the gate", (done + 1) / rounds)

    gate.eval().to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    return hard


@torch.no_grad()
def _hardest(gate: Gate, outliers: Tensor, count: int, owner: Owner) -> Tensor:
    gate.eval()
    scores = torch.cat([gate.score(batch.to(owner.device)) for batch in outliers.split(256)])
    return outliers[scores.cpu().topk(count).indices]
