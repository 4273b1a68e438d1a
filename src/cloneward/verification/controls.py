"""Control models, which never saw a served answer. If one of them matches the key, a match proves nothing.

Models that owe nothing to the key still depart from the owner's in like ways. So a file, probes or kept
images that were bent towards some innocent models accuse these too.
"""

from contextlib import suppress

import torch
import torch.nn.functional as F
from torch import Tensor

from cloneward.data.images import Images
from cloneward.errors import InputError
from cloneward.models.backbones import DEFAULT_BACKBONES, BackboneSpec, Embedder
from cloneward.models.ridge import solve_ridge
from cloneward.randomness import generator
from cloneward.targets.oracle import top_label
from cloneward.targets.scores import centred_logits
from cloneward.verification.probes import Keyed, Probes
from cloneward.verification.record import KeyTest
from cloneward.verification.statistics import Replies, key_scores, normal_tail

_MOST_LEARNT, _PENALTY, _SURENESS = 1000, 0.01, 10
_BACKBONE, _SIDE = "hf:facebook/dinov2-small", 32
_TEACHERS_NOISE, _LABELS_NOISE, _TOSSES = 3.0, 0.3, 1000
_SUSPICIOUS, _DAMNING = 3.3, 4.5
"""A control's scores that luck gives to one key in a thousand, and in a hundred thousand."""


@torch.no_grad()
def controlled(tests: list[KeyTest], keyed: Keyed, probes: Probes, labels_only: bool) -> list[KeyTest]:
    """Put two controls through the same tests, and void each test that one of them passes too.

    One is a student of the unmarked model. The other learns only the classes of the owner's own images.
    """
    features, truth = probes["scaled"], probes["truth"]
    own = probes.own_rows() if len(probes.own_rows()) else torch.arange(len(probes))
    student = _fitted(features, centred_logits(truth), torch.arange(len(probes)))
    from_labels = _fitted(features, _SURENESS * top_label(truth), own)
    clients = [test.client for test in tests if test.client is not None]
    scores = [
        key_scores(keyed, probes, Replies.of(probes, top_label(answers) if labels_only else answers), clients)
        for answers in (student, from_labels)
    ]

    def judged(test: KeyTest) -> KeyTest:
        best = max(each[test.of, test.client] for each in scores)
        is_void = best > min(max(test.z / 2, _SUSPICIOUS), _DAMNING)
        return test.beside_control(min(1, len(scores) * normal_tail(best)), is_void)

    return list(map(judged, tests))


def _fitted(features: Tensor, logits: Tensor, rows: Tensor) -> Tensor:
    """The answers of a linear head that learnt these rows, with a penalty too strong to memorise them."""
    rows = rows[:_MOST_LEARNT]
    features, mean = features - features[rows].mean(0), logits[rows].mean(0)
    penalty = _PENALTY * float(features[rows].square().sum()) + 1e-6
    return (features @ solve_ridge(features[rows], logits[rows] - mean, penalty) + mean).softmax(1)


@torch.no_grad()
def chances_of_sense(
    images: Images, pairs: Tensor, answers: Tensor, groups: list[Tensor], device: torch.device
) -> list[float]:
    """Return for each group of ties the chance that fair coins make as much sense as its served classes.

    The ties are the first images, each with its served class and its other one. The rest have the undefended
    model's answers. Classes make sense if a student of those expects them, and if like images get like ones.
    """
    count, features = len(pairs), _features(images, device).double()
    distances = torch.cdist(features, features).square()
    kernel, logits = (-distances / distances.mean().clamp_min(1e-12)).exp(), centred_logits(answers).double()
    noisy = kernel[count:, count:] + _TEACHERS_NOISE * torch.eye(len(answers))
    expected = kernel[:count, count:] @ torch.linalg.solve(noisy, logits - logits.mean(0))
    coins = torch.randint(2, (count, _TOSSES), generator=generator("control's coins"))
    coins[:, 0] = 0
    tossed = pairs.gather(1, coins)

    def chance(rows: Tensor) -> float:
        precision = (kernel[rows][:, rows] + _LABELS_NOISE * torch.eye(len(rows))).inverse()
        taught = expected[rows].gather(1, tossed[rows]).sum(0)
        alike = torch.stack([-precision[each[:, None] == each].sum() for each in tossed[rows].T])
        sense = taught / (taught.std() + 1e-9) + alike / (alike.std() + 1e-9)
        return float((sense >= sense[0]).double().mean())

    return list(map(chance, groups))


def _features(images: Images, device: torch.device) -> Tensor:
    """A public network's class token. Small images, or no network, leave the pixels."""
    if images.shape.is_photo:
        with suppress(InputError):
            backbone = BackboneSpec.choose(_BACKBONE, images.shape, DEFAULT_BACKBONES[_BACKBONE])
            return Embedder((backbone,)).all(images, device).split(list(backbone.widths), 1)[-2]
    size = min(_SIDE, images.shape.height), min(_SIDE, images.shape.width)
    return torch.cat([F.adaptive_avg_pool2d(batch, size).flatten(1) for batch in images.batches()])
