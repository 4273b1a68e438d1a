"""Telling a reseller, who passes each request on, from a model that was trained on the answers.

Both carry the key. But on new images that the owner's model finds hard, only a reseller sides with it
every time, or gives its very scores.
"""

import torch
from torch import Tensor

from cloneward.data.images import Images
from cloneward.data.resize import ResizeSpec
from cloneward.decisions import balanced_accuracy, decide
from cloneward.defenses.hardened import Hardened
from cloneward.randomness import generator
from cloneward.verification.probes import Probes, gaps_of

CLOSE_CALLS = 20
_FEWEST, _MOST = 15, 100
_NOISE, _CLOSE = 0.2, 2.5
"""Gaps between two logits: one that saving an image anew can cross, and one that a clone often crosses."""
_SAME_CLASS, _SAME_GAP = 0.9, 0.05


def hardest(hardened: Hardened, truth: Tensor, rejected: Tensor | None) -> tuple[Tensor, int]:
    """Return the rows that no decoy or tie-break would change, hardest first, and how many are close."""
    gaps, least = gaps_of(truth, hardened.threshold), max(_NOISE, hardened.ties.width if hardened.ties else 0)
    rows = ((gaps > least) if rejected is None else (gaps > least) & ~rejected).nonzero()[:, 0]
    return rows[gaps[rows].argsort(stable=True)], int((gaps[rows] < least + _CLOSE).sum())


def forwards(hardened: Hardened, probes: Probes, answers: Tensor, client: str | None) -> bool | None:
    """Tell whether answers, in the model's order of classes, are the model's own. None if they cannot."""
    rows = hardest(hardened, probes["truth"], probes.readings.get("rejected"))[0][:_MOST]
    if len(rows) < _FEWEST:
        return None
    images, verdicts = probes.images[rows].resized(ResizeSpec(hardened.shape)), []
    # The owner's server crops an image file that is passed on to it.
    for seen in (images, images.resized(hardened.resizing or ResizeSpec(hardened.shape))):
        verdicts.append(_is_echo(hardened, seen, answers[rows], client))
    return any(verdicts) or verdicts[0]


def _is_echo(hardened: Hardened, images: Images, answers: Tensor, client: str | None) -> bool | None:
    rng, threshold = generator("forwarding"), hardened.threshold
    parts = [hardened.answer_clients(batch, [client or ""] * len(batch), rng) for batch in images.batches()]
    served = torch.cat([part.probabilities for part in parts])
    truth = torch.cat([part.probabilities if part.undefended is None else part.undefended for part in parts])
    ours, theirs = gaps_of(served, threshold), gaps_of(answers, threshold)
    if (served.amax(1) < 1).any() and ((ours - theirs).abs() / ours).nanmedian() < _SAME_GAP:
        return True
    rows, close = hardest(hardened, truth, None)
    rows = rows[: max(close, _FEWEST)]
    ours, theirs = decide(served[rows], threshold), decide(answers[rows], threshold)
    if len(rows) and balanced_accuracy(theirs, ours) < _SAME_CLASS:
        return False
    return True if close >= _FEWEST else None
