"""The thief on a real public backbone, against a model that was made from the same one."""

import pytest
import torch
from photos import save_backbone
from torch import nn

from cloneward.attacks import ATTACKS, Attacker
from cloneward.attacks.base import restore, snapshot
from cloneward.attacks.head import HeadTrainer, field_targets, regression_targets
from cloneward.data.cache import RowCache
from cloneward.data.images import Images
from cloneward.data.load import open_data
from cloneward.devices import CPU
from cloneward.models.backbones import BackboneSpec, Embedder
from cloneward.randomness import generator
from cloneward.synthetic.scenes import draw_scenes
from cloneward.targets.local import WrappedTarget
from cloneward.targets.oracle import MeteredOracle
from cloneward_runtime.shape import ImageShape

pytestmark = pytest.mark.slow

SHAPE = ImageShape(1, 28, 28)


class Sharpened(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, images):
        return 3 * self.network(images)


def test_each_thief_beats_its_ablation(tmp_path):
    data = open_data("demo")
    backbone = BackboneSpec.choose("timm:resnet18", SHAPE, largest=64)
    embedder = Embedder((backbone,), RowCache.open(tmp_path / "features"))
    owner = HeadTrainer(embedder, 10, CPU, data.train.sample(400, generator(0)))
    owner.train()
    target, test = (
        WrappedTarget.of_network(Sharpened(owner.clone), "head", SHAPE, 10),
        data.test.sample(200, generator(0)),
    )

    def accuracy(network):
        return float((network(test.floats()).argmax(1) == test.labels).float().mean())

    def steal(attack, images=None):
        attack, attacker = ATTACKS.create(attack), Attacker(generator(0), images=images, embedder=embedder)
        oracle = MeteredOracle(target, 300, "probabilities", generator(0))
        *_, last = attack.run(attack.start(oracle, attacker), oracle, attacker)
        return accuracy(last.clone)

    few = data.train.sample(10, generator(1))
    alone = HeadTrainer(embedder, 10, CPU, few)
    alone.train()
    scores = {"noise": steal("noise"), "scenes": steal("scenes"), "remix": steal("remix", few)}
    assert scores["scenes"] > scores["noise"] + 0.1, scores
    assert scores["remix"] > max(accuracy(alone.clone) + 0.1, 0.8 * accuracy(target)), scores


@pytest.mark.parametrize(("name", "whole"), [("collage", 10), ("remix", 20)])
def test_photos_go_once_as_they_are_and_then_edited(name, whole, target):
    photos = Images((255 * draw_scenes(20, target.shape, generator(0))).byte())
    attack, attacker = ATTACKS.create(name), Attacker(generator(0), images=photos)
    oracle = MeteredOracle(target, 100, "label", generator(0))
    state = attack.start(oracle, attacker)
    sent = torch.cat([attack.ask(state, 20, oracle, attacker)[0] for _ in range(5)])
    same = (sent[:, None] - photos.floats()).abs().flatten(2).amax(2) < 1e-6
    assert same.sum(0).tolist() == [1] * 20
    assert same[:20].sum() == whole
    assert len(sent.unique(dim=0)) == 100


def test_targets_are_the_logits_or_else_stay_finite():
    logits = torch.tensor([[3.0, -1, -2], [0, 5, -5]])
    torch.testing.assert_close(regression_targets(logits.softmax(1)), logits)
    cut = regression_targets(torch.tensor([[0.9, 0.1, 0], [1, 0, 0]]))
    assert cut.abs().max() < 10 and cut[0].argsort().tolist() == [2, 1, 0]
    common, _, rare = regression_targets(torch.eye(2)[[0, 0, 1]]).amax(1)
    assert rare > common


def test_the_field_thief_learns_mostly_from_the_likely_classes_once_it_has_many_answers():
    answers = torch.tensor([[0.0, -8, -16]]).softmax(1)
    (few, *_), (many, *_) = field_targets(answers), field_targets(answers.repeat(99, 1))
    assert few.diff()[1] / few.diff()[0] > 0.8 > 0.3 > many.diff()[1] / many.diff()[0] > 0


class Pixels:
    widths = (20,)

    def __call__(self, images, device):
        return images.half()


@pytest.mark.parametrize(("noise", "ratio"), [(0.01, 3), (2, 1)])
def test_a_head_that_fits_loosely_brings_its_classes_to_one_scale(noise, ratio):
    rng = generator(0)
    images, scales = torch.randn(600, 20, generator=rng), torch.tensor([3.0, 3, 1, 1])
    signal = images[:, [0, 0, 1, 1]] + noise * torch.randn(600, 2, generator=rng)[:, [0, 0, 1, 1]]
    head = HeadTrainer(Pixels(), 4, CPU, None)
    head.add(images, (signal * scales * torch.tensor([1, -1, 1, -1])).softmax(1))
    head.train()
    lengths = head.clone.head.weight.norm(dim=1)
    assert lengths[0] / lengths[2] == pytest.approx(ratio, rel=0.15)


def test_a_restored_head_goes_on_from_the_answers_that_it_had(tmp_path, target, dataset):
    embedder = Embedder((BackboneSpec.choose(save_backbone(tmp_path), target.shape),))
    whole, resumed = (HeadTrainer(embedder, target.classes, CPU, None) for _ in range(2))
    *earlier, last = dataset.train[:30].floats().split(10)
    for images in earlier:
        whole.add(images, target(images))
    restore(resumed, snapshot(whole))
    for head in (whole, resumed):
        head.add(last, target(last))
        head.train()
    assert len(resumed) == 30 and resumed.clone.head.weight.equal(whole.clone.head.weight)
