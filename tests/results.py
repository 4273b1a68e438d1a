"""Results made up for testing whatever reads them. No figure here was measured."""

import base64
import io
import random
from itertools import product

from PIL import Image

from cloneward.evaluation.advice import Advisor
from cloneward.evaluation.findings import Reading
from cloneward.evaluation.result import (
    Check,
    DataInfo,
    Invocation,
    ModelInfo,
    Point,
    Rate,
    Result,
    RunResult,
    TargetResult,
    Transfer,
)
from cloneward.evaluation.verdict import Standing

KNOWLEDGE = {
    "augment": "few-images",
    "remix": "few-images",
    "field": "field-images",
    "knockoff": "similar-data",
    "collage": "similar-data",
}
IMAGES = {"few-images": 100, "similar-data": 5000, "field-images": 10_000}
BACKBONES = ["hf:facebook/dinov2-small", "timm:resnet18"]
CORRUPTIONS = ("blur", "noise", "jpeg", "dimming", "move", "rotation", "occlusion", "pixelation")


def made_up_run(attack="procedural", score=0.81, *, labelled=True, **changes):
    """A run whose curve rises to `score`. With None for that, it failed."""
    fields = {
        "attack": attack,
        "variant": attack,
        "knowledge": KNOWLEDGE.get(attack, "no-data"),
        "answers": "probabilities",
        "clone": "compact",
        "seed": 0,
        "budget": 10_000,
        "queries": 10_000,
        "seconds": 12.3,
        "attacker_images": IMAGES.get(KNOWLEDGE.get(attack), 0),
    }
    if score is None:
        fields |= {"status": "failed", "reason": "Out of memory.", "queries": 0}
    else:
        curve = [
            Point(queries=queries, accuracy=score * part if labelled else None, fidelity=score * part)
            for queries, part in ((500, 0.5), (1000, 0.75), (2500, 0.9), (5000, 0.97), (10_000, 1))
        ]
        fields |= {"status": "ok", "accuracy": curve[-1].accuracy, "fidelity": score, "curve": curve}
    return RunResult(id=f"{attack}-{changes.get('seed', 0)}", **fields | changes)


def made_up_result(runs, *defended, accuracy=0.9, class_names=("cat", "dog"), name="model.onnx", **changes):
    shape, classes = (1, 28, 28), len(class_names)
    fields = {
        "cloneward": "0.1.0",
        "created": "2026-01-02T03:04:05+00:00",
        "hardware": "2 cores",
        "model": ModelInfo(
            name=name, sha256="ab" * 32, shape=shape, classes=classes, preprocessing="takes pixels in 0..1"
        ),
        "data": DataInfo(
            name="pets",
            sha256="cd" * 32,
            class_names=list(class_names),
            evaluation_images=2000,
            training_images=6000,
            labelled=accuracy is not None,
        ),
        "settings": {"budget": 10_000, "max_accuracy_drop": 0.5},
        "targets": [TargetResult(accuracy=accuracy), *defended],
        "invocation": Invocation(model=name, data="pets", out="out"),
    }
    return Result(runs=runs, **fields | changes)


def head_run(attack="textures", score=0.81, **changes):
    """A run whose clone is a head on public backbones."""
    return made_up_run(
        attack, score, **{"clone": "head", "prior": "pretrained", "backbones": BACKBONES} | changes
    )


def photo_result(runs, *defended, guessing=0.2, test_images=2000, price=None, currency=None, **changes):
    result = made_up_result(runs, *defended, class_names=tuple("abcdef"), **changes)
    update = {
        "model": result.model.model_copy(update={"shape": (3, 224, 224)}),
        "data": result.data.model_copy(update={"guessing": guessing, "evaluation_images": test_images}),
        "settings": result.settings | {"price": price, "currency": currency},
    }
    return result.model_copy(update=update)


def next_steps(result):
    return Advisor(Reading(result)).steps


def obstacles(result):
    return Standing(Reading(result)).obstacles


def strip_png():
    stream = io.BytesIO()
    Image.frombytes("L", (12 * 8, 8), random.Random(0).randbytes(12 * 64)).save(stream, "png")
    return base64.b64encode(stream.getvalue()).decode()


def full_result(defenses=(), class_names=("cat", "dog", "fox"), seeds=2, attacks=None, **changes):
    """One with something for every section of the report. Later defenses are weaker."""
    rng = random.Random(0)

    def per_class(mean):
        return [min(1, max(0, rng.gauss(mean, 0.05))) for _ in class_names]

    def target(place, defense):
        accuracy, gated = 0.9 - 0.0011 * place, place == 1
        return TargetResult(
            defense=defense,
            strength=0.25 if place else None,
            accuracy=accuracy,
            l1=0.02 * place,
            class_accuracy=per_class(accuracy),
            shifted_accuracy={
                kind: accuracy - 0.01 * size * (1 + gated) for size, kind in enumerate(CORRUPTIONS)
            },
            unseen_shifts=list(CORRUPTIONS[-2:]),
            rejected=Rate(count=6, total=2000, low=0.0014, high=0.0065) if gated else None,
            class_rejected=[Rate(count=2, total=200, low=0.003, high=0.036)] * len(class_names) * gated,
            latency_ms=2 + 0.3 * place,
            latency_batch=128,
        )

    targets = [target(place, defense) for place, defense in enumerate(("none", *defenses))]
    attacks = attacks or {"procedural": 0.85, "mega": 0.6, "knockoff": 0.75, "augment": 0.87}
    runs = []
    for (place, defended), attack, answers, seed in product(
        enumerate(targets), attacks, ("probabilities", "label"), range(seeds)
    ):
        kept = 1 if not place or attack == "augment" else 1 - 0.7 / place**2
        score = attacks[attack] * kept * (0.92 if answers == "label" else 1) + rng.uniform(-0.01, 0.01)
        trace = [{"queries": 1000 * n, "noise_set_loss": 2 / n} for n in range(3, 11)]
        transfer = Transfer(
            method="pgd",
            targeted=False,
            epsilon=0.1,
            images=500,
            success=0.7 * score,
            noise_success=0.02,
            white_box_success=0.98,
        )
        details = {
            "class_accuracy": per_class(score),
            "class_fidelity": per_class(score),
            "settings": {"rounds": 7},
            "sent_png": None if attack == "augment" else strip_png(),
            "no_query_accuracy": 0.7 if attack == "augment" else None,
            "trace": trace if attack == "mega" else [],
            "transfer": [transfer],
        }
        runs.append(
            made_up_run(attack, score, defense=defended.defense, answers=answers, seed=seed, **details)
        )
    checks = [Check(id="curve-still-rising", message="mega was still improving. Raise --budget.")]
    fields = {"targets": targets, "checks": checks, "notes": ["The data was split 80 to 20."]}
    return made_up_result(runs, class_names=class_names, **fields | changes)
