import fashion
import pytest
import torch
from toy import toy_images

import cloneward
from cloneward.cli.hardening import hardening_summary
from cloneward.defenses.watermark import Watermark
from cloneward.errors import InputError
from cloneward.targets.oracle import top_label

pytestmark = pytest.mark.slow

UNSEEN, TEST = fashion.sample().test[:500], fashion.sample().test[500:]


def hardened(**options):
    data = fashion.sample().with_splits({"train": fashion.sample().train[:600], "test": TEST[:40]})
    return cloneward.harden(fashion.model(), data, validation=UNSEEN, **options)


def answers(target):
    return target(TEST.floats())


@pytest.mark.parametrize("l1", [0.05, 0.2])
def test_the_strength_is_solved_for_the_stated_distance_and_no_label_changes(l1):
    served, truth = answers(hardened(defense=f"watermark:l1={l1}")), answers(fashion.model())
    assert (served - truth).abs().sum(1).mean() == pytest.approx(l1, rel=0.2)
    assert served.argmax(1).equal(truth.argmax(1))


def test_flips_change_about_the_stated_share_of_labels_even_behind_label_only():
    served = answers(hardened(defense="label-only", watermark_flips=0.1, max_accuracy_drop=10))
    assert served.equal(top_label(served))
    assert 0.05 < fashion.share(served.argmax(1) != answers(fashion.model()).argmax(1)) < 0.15


def test_the_mark_goes_under_a_defense_that_truncates():
    marked, plain = (answers(hardened(defense="top-k:k=2", watermark=mark)) for mark in (True, False))
    assert ((marked > 0).sum(1) <= 2).all() and (marked - plain).abs().max() > 0.05


def test_an_abstention_and_a_zero_stay_as_they_are():
    mark = Watermark().build(fashion.model())
    rows = torch.stack([torch.full((10,), 0.1), torch.tensor([0.6, 0.4, *[0] * 8])])
    served = mark.marked(rows, torch.linspace(-1, 1, 10).expand(2, -1), 1, 0)
    assert served[0].equal(rows[0]) and not served[1, 2:].any() and 0.5 < served[1, 0] < 0.6


def test_each_client_gets_a_mark_of_its_own_and_a_caller_with_no_name_the_shared_one():
    target, image = fashion.hardened("watermark"), TEST.floats(slice(1))
    ann, bob, again, nobody = target.answer_clients(
        image.repeat(4, 1, 1, 1), ["ann", "bob", "ann", ""]
    ).probabilities
    assert ann.allclose(again) and nobody.allclose(target(image)[0]) and not ann.allclose(bob, rtol=0.01)


def test_harden_says_what_the_mark_does_to_calibration():
    marked = hardened(defense="round", watermark=True)
    truth = fashion.model()(TEST[:40].floats())
    assert marked.before.confidence == pytest.approx(float(truth.amax(1).mean()))
    assert marked.before.log_loss == pytest.approx(float(-truth[range(40), TEST[:40].labels].log().mean()))
    text = "\n".join(hardening_summary(marked))
    assert "round + watermark" in text and f"{marked.after.calibration_error:.1%}" in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"defense": "label-only", "watermark": True}, "would not show"),
        ({"defense": "top-k:k=1", "watermark": True}, "would not show"),
        ({"defense": "watermark", "watermark_flips": 0.05}, "up to 5 points"),
    ],
)
def test_a_mark_that_cannot_work_as_asked_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        hardened(**options)


def test_a_mark_on_a_retrained_module_survives_its_file_and_its_export(target, dataset, tmp_path):
    file, graph, images = tmp_path / "marked.safetensors", tmp_path / "marked.onnx", toy_images(8, 5).floats()
    options = {"defense": "meco:epochs=1,strength=0", "watermark": True, "max_accuracy_drop": 100}
    marked = cloneward.harden(target.network(), dataset, file, input_shape="1x16x16", **options)
    assert cloneward.export(file, graph).holds_key
    # The toy model is so sure that only the logarithms show the mark.
    served = marked(images).clamp_min(1e-12).log()
    unmarked = marked.guard.inner(target, images, torch.rand(8, marked.guard.noise_size))[0]
    assert (served - unmarked.clamp_min(1e-12).log()).abs().max() > 0.5
    for stored in (file, graph):
        torch.testing.assert_close(
            cloneward.load(stored)(images).clamp_min(1e-12).log(), served, atol=0.05, rtol=0
        )
