"""`harden` keeps each promise on awkward models, mends what it can, and otherwise writes nothing."""

import copy
from typing import ClassVar

import fashion
import pytest
import torch
from torch import nn

import cloneward
from cloneward.cli.hardening import hardening_summary
from cloneward.data.images import Dataset, Images
from cloneward.defenses import Guard, watermark
from cloneward.defenses.base import TunableDefense
from cloneward.defenses.decoy.responses import telltale
from cloneward.randomness import generator, seeded
from cloneward.synthetic.styles import draw

pytestmark = pytest.mark.slow

DECOY = "decoy:gate=features,steps=50"
STATED = {"input_shape": fashion.SHAPE, "pixel_range": (0, 1)}
TRAIN, TEST, NEW = fashion.sample().train[:600], fashion.sample().test[:300], fashion.sample().test[300:]
DATA = Dataset("fashion", TRAIN, TEST)
FOREIGN = draw(300, fashion.SHAPE, generator(9))


class Ending(nn.Module):
    """The usual model with another last step."""

    def __init__(self, last_step):
        super().__init__()
        self.network, self.last_step = copy.deepcopy(fashion.model().network()).eval(), last_step

    def forward(self, images):
        return self.last_step(self.network(images))


def very_sure(logits):
    return 300 * logits


def rescaled(logits):
    rows = logits.softmax(1).mul(20).round()
    return rows / rows.sum(1, keepdim=True)


ENDINGS = {
    "very sure": very_sure,
    "very sure probabilities": lambda logits: very_sure(logits).softmax(1),
    "relu": lambda logits: logits.relu(),
    "rounded and rescaled": rescaled,
}


def said(hardened):
    return " ".join(hardening_summary(hardened))


def decoys_and_truths(hardened):
    opened = copy.deepcopy(hardened)
    opened.guard.gate.thresholds.fill_(-1e9)
    rejected = FOREIGN[hardened.answer(FOREIGN).flagged]
    return hardened(rejected), opened(rejected)


@pytest.mark.parametrize("ending", ENDINGS)
def test_no_rule_on_the_scores_picks_out_the_decoys(ending):
    hardened = cloneward.harden(Ending(ENDINGS[ending]), DATA, defense=DECOY, **STATED)
    decoys, truths = decoys_and_truths(hardened)
    assert len(decoys) > 100 and telltale(decoys, truths)[0] < 0.35
    zeros = [fashion.share(rows.topk(2).values[:, 1] == 0) for rows in (decoys, truths)]
    assert zeros[0] == pytest.approx(zeros[1], abs=0.2)
    assert fashion.share(decoys.argmax(1) == truths.argmax(1)) < 0.6
    assert hardened.guard.is_coarse == ("spreads the rest evenly" in said(hardened))
    assert not (hardened.guard.is_coarse and "sure" in ending)


def test_mended_decoys_survive_their_file_and_their_export(tmp_path):
    file, graph = tmp_path / "model.safetensors", tmp_path / "model.onnx"
    hardened = cloneward.harden(Ending(ENDINGS["relu"]), DATA, file, defense=DECOY, **STATED)
    cloneward.export(file, graph)
    assert hardened.guard.confidence is not None
    for stored in (file, graph):
        assert (cloneward.load(stored)(FOREIGN) - hardened(FOREIGN)).abs().sum(1).quantile(0.95) < 0.03


def test_decoys_that_give_themselves_away_are_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr("cloneward.defenses.decoy.defense._ALIKE", 2)
    with pytest.raises(cloneward.LimitError, match="could tell this model's decoys"):
        cloneward.harden(Ending(ENDINGS["relu"]), DATA, tmp_path / "out.safetensors", defense=DECOY, **STATED)
    assert not list(tmp_path.iterdir())


def trained_on(answers, images):
    with seeded(generator(0)):
        clone = nn.Sequential(nn.Flatten(), nn.Linear(196, 128), nn.ReLU(), nn.Linear(128, 10))
    optimiser, logs = torch.optim.Adam(clone.parameters(), 1e-2), answers.clamp_min(1e-30).log()
    for _ in range(300):
        optimiser.zero_grad()
        (clone(images) - (logs - logs.mean(1, keepdim=True))).square().mean().backward()
        optimiser.step()
    return clone.eval()


@pytest.mark.parametrize("ending", ["very sure", "very sure probabilities"])
def test_the_mark_reaches_a_clone_of_a_very_sure_model(ending, tmp_path):
    file, model, stolen = tmp_path / "marked.safetensors", Ending(ENDINGS[ending]), NEW.floats()
    marked = cloneward.harden(model, DATA, file, defense="watermark", **STATED)
    assert marked.mark_p_value < 1e-6 and 0.07 < marked.after.l1 < 0.16 and marked.after.fidelity == 1
    assert "It changes no decision." in said(marked)
    options = {"budget": 400, **STATED}
    assert cloneward.verify(file, trained_on(marked(stolen), stolen), DATA, **options).p_value < 1e-6
    innocent = trained_on(fashion.model()(stolen), stolen)
    assert cloneward.verify(file, innocent, DATA, **options).p_value > 1e-3


def test_a_mark_that_cannot_be_found_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(watermark, "_solve_floor", lambda guard, rng: None)
    model = Ending(lambda logits: 1e6 * logits)
    with pytest.raises(cloneward.LimitError, match="would not find the watermark"):
        cloneward.harden(model, DATA, tmp_path / "out.safetensors", defense="watermark", **STATED)
    assert not list(tmp_path.iterdir())


def test_every_clients_mark_keeps_within_the_stated_distance(tmp_path):
    file, images = tmp_path / "marked.safetensors", NEW[:500].floats()
    cloneward.harden(fashion.model(), DATA, file, defense="watermark", validation=NEW[:500])
    marked, truths = cloneward.load(file), fashion.model()(images)
    distances = [
        (marked.answer_clients(images, [f"client {n}"] * 500).probabilities - truths).abs().sum(1).mean()
        for n in range(12)
    ]
    assert min(distances) > 0.12 and max(distances) <= 0.15


def shirts(images, every=1):
    """Shirts against the rest. With `every`, they are rare."""
    is_shirt = images.labels == 6
    return Images(images.pixels, is_shirt.long())[~is_shirt | (is_shirt.cumsum(0) % every == 0)]


def shirt_score(logits):
    return logits.softmax(1)[:, 6:7].clamp(1e-6, 1 - 1e-6)


SHIRTS = Dataset("shirts", shirts(fashion.sample().train[:1500], 2), shirts(TEST))


@pytest.mark.parametrize("defense", ["watermark", "label-only"])
def test_decisions_at_a_stated_threshold_are_kept(defense, tmp_path):
    file, model, images = tmp_path / "model.safetensors", Ending(shirt_score), NEW.floats()
    hardened = cloneward.harden(model, SHIRTS, file, defense=defense, threshold=0.17, **STATED)
    served, truth = cloneward.load(file)(images)[:, 1], model(images)[:, 0]
    assert (served > 0.17).equal(truth > 0.17) and not (served > 0.5).equal(truth > 0.5)
    assert "at a threshold of 0.17" in said(hardened) and cloneward.load(file).threshold == 0.17


def test_with_no_threshold_stated_the_mark_keeps_the_decisions_at_any_usual_one():
    model, images = Ending(shirt_score), NEW.floats()
    marked = cloneward.harden(model, SHIRTS, defense="watermark", **STATED)
    served, truth = marked(images)[:, 1], model(images)[:, 0]
    assert all((served > cut).equal(truth > cut) for cut in (0.051, 0.1, 0.41, 0.5, 0.9, 0.949))
    assert marked.mark_p_value < 1e-6 and "--threshold" in said(marked)


def test_the_cost_is_counted_at_the_threshold_and_stated_for_the_rare_class():
    def hardened(**options):
        return cloneward.harden(Ending(shirt_score), SHIRTS, defense="round", **options, **STATED)

    assert "The rare class 1 has only" in said(hardened(threshold=0.25))
    assert hardened().cost.points == 0
    with pytest.raises(cloneward.LimitError, match="cannot act within"):
        hardened(threshold=0.099)  # scores from 0.05 are rounded to above it


@pytest.mark.parametrize("count", [20, 100])
def test_an_owner_with_few_images_gets_a_file_and_a_true_statement(count, tmp_path):
    few, file = Dataset("few", TRAIN[:count], TEST[:count]), tmp_path / "model.safetensors"
    hardened = cloneward.harden(fashion.model(), few, file, defense=DECOY, watermark=True)
    lost = fashion.accuracy(fashion.model()) - fashion.accuracy(cloneward.load(file))
    assert hardened.cost.points >= max(100 * lost, 100 * (1 - 0.1 ** (1 / count)) - 1e-3)
    assert f"with 90% confidence, going by {count} test images" in said(hardened)
    assert hardened.calibration.strength > 0.02


class Memoriser(Guard):
    """Right about the training images, and wrong about a share of all others that grows with its strength."""

    def forward(self, model, images, noise):
        is_known = torch.isin(images.sum((1, 2, 3)), TRAIN.floats().to(images.device).sum((1, 2, 3)))
        spoilt = ~is_known & (noise[:, 0] < self.strength)
        return torch.where(spoilt[:, None], model(images).roll(1, 1), model(images)), None


class Memorising(TunableDefense):
    name, typical_strength = "memorising", 0.1
    strongest: ClassVar[float] = 0.5

    def build(self, model):
        guard = Memoriser(self.initial_strength)
        guard.noise_size = 1
        return guard


def test_a_cost_that_only_the_test_split_shows_is_mended_or_refused():
    mended = cloneward.harden(fashion.model(), DATA, defense=Memorising(), max_accuracy_drop=2)
    assert 0 < mended.guard.strength == pytest.approx(mended.calibration.strength)
    assert mended.calibration.strength < 0.06 and "The strength was lowered from 0.5" in said(mended)
    assert 100 * (fashion.accuracy(fashion.model()) - fashion.accuracy(mended)) < mended.cost.points < 5
    with pytest.raises(cloneward.LimitError, match="points on the test split"):
        cloneward.harden(fashion.model(), DATA, defense=Memorising(strength=0.3), max_accuracy_drop=2)


def test_a_model_that_is_read_wrongly_is_not_hardened(tmp_path):
    options = {"defense": "round", "input_shape": fashion.SHAPE, "pixel_range": (0, 1e-4)}
    with pytest.raises(cloneward.InputError, match=r"fed or read wrongly.*Nothing was written"):
        cloneward.harden(Ending(lambda logits: logits), DATA, tmp_path / "out.safetensors", **options)
    assert not list(tmp_path.iterdir())


def test_no_cost_is_claimed_under_a_shift_that_ruins_the_model():
    hardened = cloneward.harden(fashion.model(), DATA, defense="round")
    ruined = {"blur": 0.1}
    hardened.before = hardened.before.model_copy(
        update={
            name: getattr(hardened.before, name) | ruined
            for name in ("shifted_accuracy", "shifted_balanced_accuracy")
        }
    )
    assert said(hardened).count("blur") == 1 and "The cost is unknown under blur" in said(hardened)


def test_a_gate_that_only_counts_says_so():
    counting = cloneward.harden(fashion.model(), DATA, defense=f"{DECOY},mode=count")
    assert "defends nothing" in said(counting)


def test_a_hardened_file_takes_no_other_threshold(tmp_path):
    file = tmp_path / "marked.safetensors"
    cloneward.harden(Ending(shirt_score), SHIRTS, file, defense="round", threshold=0.25, **STATED)
    assert cloneward.load(file, threshold=0.25).threshold == 0.25
    with pytest.raises(cloneward.InputError, match=r"hardened for a threshold of 0\.25"):
        cloneward.load(file, threshold=0.6)


def test_a_score_that_equals_the_threshold_keeps_its_decision():
    model, images = Ending(lambda logits: shirt_score(logits).mul(10).round().clamp(1, 9) / 10), NEW.floats()
    marked = cloneward.harden(model, SHIRTS, defense="watermark", threshold=0.3, **STATED)
    assert (model(images) == 0.3).any() and (marked(images)[:, 1] > 0.3).equal(model(images)[:, 0] > 0.3)


def test_an_unsure_model_of_two_classes_carries_the_mark_outside_the_kept_scores():
    model = Ending(lambda logits: (shirt_score(logits).logit() / 2).sigmoid())
    assert cloneward.harden(model, SHIRTS, defense="watermark", **STATED).mark_p_value < 1e-6


def test_the_gates_strength_does_not_depend_on_the_marks_key(tmp_path):
    def strength(key):
        (tmp_path / "key").write_text(key * 20)
        options = {"watermark_flips": 0.01, "max_accuracy_drop": 6, "key_file": tmp_path / "key"}
        return cloneward.harden(fashion.model(), DATA, defense=f"{DECOY},max_strength=0.6", **options)

    assert strength("a").calibration.strength == strength("b").calibration.strength


def test_meco_that_loses_more_than_the_limit_on_the_test_split_is_not_written(tmp_path):
    # Trained on long enough, it knows the validation images by heart and little else.
    seen, file = Dataset("seen", TRAIN[:100], TEST), tmp_path / "out.safetensors"
    defense = "meco:start=scratch,epochs=30,strength=0.05"
    with pytest.raises(cloneward.LimitError, match="points on the test split"):
        cloneward.harden(
            fashion.model(), seen, file, defense=defense, validation=TRAIN[:99], max_accuracy_drop=2
        )
    assert not file.exists()


def test_a_guard_whose_dither_is_large_still_exports(tmp_path):
    hardened = cloneward.harden(Ending(lambda logits: logits), DATA, defense=DECOY, **STATED)
    hardened.guard.dither_size = torch.tensor(0.05)
    assert 2e-3 < cloneward.export(hardened, tmp_path / "model.onnx").difference < 0.02
