"""A suspect is either really tested, or verify says why not."""

import json
import subprocess
import sys
from contextlib import contextmanager

import fashion
import numpy as np
import pytest
import torch
from mock_endpoint import V2_PATH, images_in, mock_endpoint, v2_images, v2_pages, v2_tensor
from torch import nn

import cloneward
from cloneward.errors import IncompleteError, InputError
from cloneward.randomness import generator, seeded
from cloneward.verification.interview import likeness, stuck

pytestmark = pytest.mark.slow

DATA = fashion.sample().with_splits(
    {"train": fashion.sample().train[:800], "test": fashion.sample().test[:300]}
)
KEY = "a key for tests only"


def marked(model, data, folder, **options):
    (folder / "key").write_text(KEY)
    file = folder / "marked.safetensors"
    cloneward.harden(model, data, file, defense="watermark", key_file=folder / "key", **options)
    return file


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return marked(fashion.model(), DATA, tmp_path_factory.mktemp("owner"))


@contextmanager
def endpoint(answer):
    def predict(body):
        return {"outputs": [v2_tensor("y", "FP32", answer(v2_images(body).float()))]}

    with mock_endpoint(predict, v2_pages(("FP32", [-1, 1, 14, 14]), ("FP32", [-1, 10]))) as server:
        yield server.url + V2_PATH, server.posts


def taking(model, undo):
    return lambda pixels: model.answer(undo(pixels)).probabilities


def breaking_down(model, after, answer):
    sent = [0]

    def respond(images):
        sent[0] += len(images)
        return model(images) if sent[0] <= after else answer.expand(len(images), -1)

    return respond


@pytest.mark.parametrize(
    ("undo", "said"), [(lambda x: x / 255, "0..255"), (lambda x: (x + 1) / 2, "-1..1"), (lambda x: x, "0..1")]
)
def test_an_endpoints_scaling_is_found_within_the_budget_and_paid_once(file, tmp_path, undo, said):
    with endpoint(taking(cloneward.load(file), undo)) as (url, posts):
        found, again = (cloneward.verify(file, url, DATA, tmp_path, budget=500) for _ in range(2))
    assert found.p_value == again.p_value < 1e-6 and found.agreement > 0.9
    assert said in found.suspect_preprocessing and images_in(posts) == found.queries == 500


def test_an_innocent_endpoint_is_not_accused_by_the_choice_of_its_scaling(file):
    with endpoint(taking(fashion.model(), lambda x: x / 255)) as (url, _):
        found = cloneward.verify(file, url, DATA, budget=500)
    assert found.p_value > 1e-3 and found.agreement > 0.9


def test_an_endpoint_that_refuses_other_scalings_is_still_tested(file):
    weak = fashion.steal("augment", 200, images=20).clone.requires_grad_(False)

    def predict(body):
        if not 0 <= (images := v2_images(body)).min() <= images.max() <= 1:
            return 400, {}, {"error": "pixels must be in 0..1"}
        return {"outputs": [v2_tensor("y", "FP32", weak(images).softmax(1))]}

    with mock_endpoint(predict, v2_pages(("FP32", [-1, 1, 14, 14]), ("FP32", [-1, 10]))) as server:
        found = cloneward.verify(file, server.url + V2_PATH, DATA, budget=500)
    assert found.p_value > 1e-3 and 500 >= images_in(server.posts) > sum(found.probes.values()) + 11


def test_a_file_with_other_classes_and_another_scaling_is_found(file):
    model = cloneward.load(file)
    suspect = taking(model, lambda x: x / 255)
    found = cloneward.verify(file, lambda x: suspect(x)[:, 1:].flip(1).log(), DATA, budget=500)
    assert found.p_value < 1e-6 and "0..255" in found.suspect_preprocessing


def test_a_suspect_that_is_fed_wrongly_by_a_flag_is_not_reported_on(file, tmp_path):
    with endpoint(taking(fashion.model(), lambda x: x / 255)) as (url, _):
        with pytest.raises(InputError, match=r"could not be tested.*pixel_range"):
            cloneward.verify(file, url, DATA, tmp_path, budget=300, pixel_range=(0, 0.01))
        assert not (tmp_path / "verification.json").exists()
        assert cloneward.verify(file, url, DATA, tmp_path, budget=300, pixel_range=(0, 255)).agreement == 1


@pytest.mark.parametrize("answer", [torch.arange(10.0).softmax(0), torch.eye(10)[3]], ids=["scores", "label"])
def test_an_endpoint_that_answers_a_constant_never_gives_no_evidence(file, answer):
    for model, after, error in [(None, 0, InputError), (fashion.model(), 200, IncompleteError)]:
        with endpoint(breaking_down(model, after, answer)) as (url, _), pytest.raises(error, match="answer"):
            cloneward.verify(file, url, DATA, budget=500)
    with endpoint(breaking_down(cloneward.load(file), 200, answer)) as (url, _):
        found = cloneward.verify(file, url, DATA, budget=500)
    assert found.p_value < 1e-6 and found.agreement > 0.9 and "repeated one answer" in " ".join(found.notes)


def test_outages_are_told_from_the_long_runs_of_a_rare_class():
    rng = generator(0)
    decisions = (torch.rand(2000, generator=rng) < 0.05).long()
    labels = torch.eye(2)[decisions * (torch.rand(2000, generator=rng) < 0.6)]
    assert not stuck(decisions, labels).any()
    labels[1000:] = torch.eye(2)[0]
    assert stuck(decisions, labels)[1000:].all()

    scores = torch.randn(2000, 10, generator=rng).softmax(1)
    down = torch.arange(2000) // 100 % 2 == 1
    assert stuck(scores.argmax(1), torch.where(down[:, None], 0.1, scores)).equal(down)


def test_likeness_needs_no_order_of_classes():
    truth, other = (3 * torch.randn(2, 200, 10, generator=generator(0))).softmax(2)
    assert likeness(truth, truth.flip(1)) == pytest.approx(1) and abs(likeness(truth, other)) < 0.05
    assert likeness(truth, truth[:1].expand(200, -1)) < 0.05


def test_a_rare_class_is_judged_at_the_threshold(tmp_path):
    splits = {name: part.with_labels((part.labels == 8).long()) for name, part in DATA.splits.items()}
    data, network = DATA.with_splits(splits), fashion.model().network().requires_grad_(False)
    head = nn.Linear(10, 1).requires_grad_(False)
    head.weight.copy_((torch.eye(10)[8] - 0.1) / 4)
    head.bias.fill_(-5.5)
    detector = nn.Sequential(network, head).eval()
    scores = detector(data.test.floats()).sigmoid()
    threshold = round(float(scores.quantile(0.9)), 3)
    assert scores.max() < 0.5
    file = marked(detector, data, tmp_path, threshold=threshold, pixel_range=(0, 1))

    copy, innocent = (cloneward.verify(file, each, data, budget=400) for each in (file, detector))
    assert copy.p_value < 1e-6 and innocent.p_value > 1e-3 and min(copy.agreement, innocent.agreement) > 0.95
    timid = cloneward.verify(file, detector, data, budget=400, threshold=0.9, pixel_range=(0, 1))
    assert timid.agreement == 0.5
    with seeded(generator(0)), pytest.raises(InputError, match="could not be tested"):
        cloneward.verify(file, lambda x: torch.randn(len(x), 1) - 9, data, budget=400, pixel_range=(0, 1))


@pytest.mark.parametrize("bits", [10, 12, 16])
def test_16_bit_files_are_probed_at_the_depth_that_harden_read(tmp_path, bits):
    def deep(images):
        return images.pixels[:, 0].numpy().astype(np.uint16) << (bits - 8), images.labels.numpy()

    data = deep(DATA.train), deep(DATA.test)
    file = marked(fashion.model().network(), data, tmp_path, pixel_range=(0, 1))
    found = cloneward.verify(file, cloneward.load(file), data, budget=200)
    assert found.probes_committed and found.p_value < 1e-6


def test_the_commitment_names_the_probes_when_detection_has_spent_test_images(tmp_path):
    data = DATA.with_splits({"train": DATA.train.with_labels(None), "test": fashion.sample().test})
    file = marked(fashion.model().network(), data, tmp_path)
    assert cloneward.verify(file, file, data, budget=100).probes_committed


def test_another_finding_is_kept_unless_it_is_to_be_overwritten(file, tmp_path):
    clients, out, model = tmp_path / "clients.json", tmp_path / "out", cloneward.load(file)
    cloneward.token("bob", clients)

    def run(**options):
        def suspect(images):
            return model.answer_clients(images, ["bob"] * len(images)).probabilities

        found = cloneward.verify(file, suspect, DATA, out, budget=100, pixel_range=(0, 1), **options)
        return found, sorted(path.name for path in out.glob("*replaced*"))

    assert [run(clients=clients)[1] for _ in range(2)] == [[], []]
    unnamed, kept = run()
    assert unnamed.client is None and kept == ["report.replaced-1.html", "verification.replaced-1.json"]
    assert json.loads((out / kept[1]).read_text())["client"] == "bob" and kept[1] in unnamed.notes[-1]
    assert run(clients=clients, overwrite=True)[1] == kept


_CHOOSE_PHOTOS = """
import resource, torch
from cloneward.data.images import Images
from cloneward.targets.local import WrappedTarget
from cloneward.verification.probes import Keyed
from cloneward.verification.probes import ProbeSources, choose_probes

class Grey(ProbeSources):
    def draw(self, count):
        return (("own", self.own.pixels.clone()) for _ in range(count // len(self.own)))

sources = Grey(Images(torch.ones(8, 3, 224, 224, dtype=torch.uint8)), None)
network = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
keyed = Keyed(WrappedTarget.of_network(network, "mean", sources.own.shape, 3), None, None)
for count in (8, 1000):
    choose_probes(keyed, sources, count, False)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems count memory otherwise.")
def test_choosing_probes_takes_little_more_memory_than_the_chosen_bytes():
    printed = subprocess.run([sys.executable, "-c", _CHOOSE_PHOTOS], check=True, capture_output=True).stdout
    few, many = map(int, printed.split())
    assert many - few < 1.5 * 1000 * 3 * 224 * 224
