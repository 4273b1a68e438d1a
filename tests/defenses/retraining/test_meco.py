import math

import onnx
import pytest
import torch
import torch.nn.functional as F
from photos import colour_data, colour_model
from torch import nn
from toy import toy_images

import cloneward
from cloneward.cli.hardening import hardening_summary
from cloneward.data.images import Images
from cloneward.defenses import DEFENSES, Owner
from cloneward.defenses.hardened import Hardened
from cloneward.defenses.meco import Meco, PerturbationNetwork, flow, velocity
from cloneward.errors import IncompleteError, InputError
from cloneward.evaluation.scores import EvalSet, evaluation_images, measure_target
from cloneward.hardening.cost import CostMeter
from cloneward.randomness import generator
from cloneward.targets.local import WrappedTarget
from cloneward.targets.torch import ModuleBackend
from cloneward_runtime.shape import ImageShape

pytestmark = pytest.mark.slow


def fit(target, train, settings):
    return Hardened.fit(target, DEFENSES.create(f"meco:{settings}"), Owner(train, generator(0), b"key"))


def accuracy(model, images):
    return (model(images.floats(), generator(1)).argmax(1) == images.labels).float().mean()


def test_velocity_is_equation_27_by_autograd():
    points, gradients = torch.randn(2, 6, 5, generator=generator(0)).double()
    bandwidth = torch.pdist(points).square().median() / math.log(7)
    expected = torch.zeros_like(points)
    for i in range(6):
        for j in range(6):
            other = points[j].clone().requires_grad_()
            kernel = torch.exp(-(points[i] - other).square().sum() / bandwidth)
            expected[i] += (kernel.detach() * gradients[j] + torch.autograd.grad(kernel, other)[0]) / 6
    torch.testing.assert_close(velocity(points, gradients), expected)


def test_with_no_gradient_points_repel_and_keep_their_mean():
    points = torch.randn(16, 50, generator=generator(0))
    move = velocity(points, torch.zeros_like(points))
    assert (torch.pdist(points + move) > torch.pdist(points)).all()
    torch.testing.assert_close(move.sum(0), torch.zeros(50))


def test_the_kernel_shares_gradients_between_images(dataset):
    points = dataset.train.floats(slice(64)).flatten(1)
    gradients = torch.zeros_like(points)
    gradients[0] = 1
    shared = (velocity(points, gradients) - velocity(points, 0 * gradients))[:, 0]
    assert shared[1:].sum() > 0.5 * shared[0]


@pytest.mark.parametrize("count", [1, 5])
def test_identical_points_have_a_finite_velocity(count):
    torch.testing.assert_close(velocity(torch.ones(count, 3), torch.ones(count, 3)), torch.ones(count, 3))


def test_the_flow_moves_by_its_step_and_raises_the_loss(target, dataset):
    network, labels = target.network(), dataset.train.labels[:32]
    images = 0.45 + 0.1 * dataset.train.floats(slice(32))
    moved = [flow(network, images, labels, steps, 0.01) for steps in range(3)]
    losses = [F.cross_entropy(network(batch), labels) for batch in moved]
    assert torch.equal(moved[0], images)
    assert (moved[1] - images).square().mean().sqrt() == pytest.approx(0.01, rel=1e-3)
    assert losses[0] < losses[1] < losses[2]


def test_the_flow_leaves_the_network_as_it_was():
    network = nn.Sequential(nn.BatchNorm2d(1), nn.Flatten(), nn.Linear(4, 2)).train()
    flow(network, torch.rand(3, 1, 2, 2, generator=generator(0)), torch.tensor([0, 1, 0]), 2, 0.1)
    assert network.training and network[0].num_batches_tracked == 0
    assert all(weights.grad is None for weights in network.parameters())


@pytest.mark.parametrize("shape", [ImageShape(1, 28, 28), ImageShape(3, 9, 14)])
@pytest.mark.parametrize("learned", [0, 100])
def test_the_perturbation_keeps_its_size_and_randomness_whatever_is_learned(shape, learned):
    rng, perturber = generator(0), PerturbationNetwork(shape).requires_grad_(False)
    perturber.centre.copy_(learned * torch.randn(perturber.noise_size, generator=rng))
    images = torch.cat([torch.rand(30, *shape, generator=rng), torch.zeros(1, *shape), torch.ones(1, *shape)])
    first, second = (perturber(images, torch.rand(32, perturber.noise_size, generator=rng)) for _ in range(2))
    assert first.std((2, 3), correction=0).sub(1).abs().max() < 0.05
    assert (first - second).std() > 0.5


def test_the_perturber_is_a_convolutional_network_for_each_image():
    rng, perturber = generator(0), PerturbationNetwork(ImageShape(3, 9, 14))
    images, noise = torch.rand(2, 3, 9, 14, generator=rng), torch.rand(2, 96, generator=rng)
    for maps, weights, fast in zip(
        images + perturber.texture, 2 * noise - 1, perturber(images, noise), strict=True
    ):
        for block in weights.view(2, 48):
            narrow, spread, widen = block.split([6, 36, 6])
            maps = F.instance_norm(F.conv2d(maps.view(1, 3, 9, 14), narrow.view(2, 3, 1, 1))).relu()
            kernel = spread.view(2, 3, 3, 2).permute(0, 3, 1, 2)
            maps = F.instance_norm(F.conv2d(maps, kernel, padding=2, dilation=2)).relu()
            maps = F.instance_norm(F.conv2d(maps, widen.view(3, 2, 1, 1)))
        torch.testing.assert_close(fast, maps[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "settings", ["flow_steps=2", "generator=random", "start=scratch,learning_rate=0.01,augment=shift"]
)
def test_training_wins_back_the_accuracy_that_the_perturbation_costs(target, dataset, settings):
    untrained = fit(target, dataset.train, "strength=0.6,epochs=0")
    trained = fit(target, dataset.train, f"strength=0.6,epochs=4,batch_size=32,{settings}")
    assert accuracy(trained, dataset.test) > accuracy(untrained, dataset.test) + 0.05
    assert trained.guard.strength == 0.6
    assert trained.guard.generator.centre.any() == ("random" not in settings)


def test_with_no_epochs_the_original_answers(target, dataset):
    images = dataset.test.floats()
    assert torch.equal(fit(target, dataset.train, "epochs=0,strength=0")(images), target(images))


def test_gamma_weighs_the_distance_between_clean_and_perturbed_answers(target, dataset):
    images, labels = dataset.test.floats(), F.one_hot(dataset.test.labels).float()
    free, weighed = (DEFENSES.create(f"meco:strength=0.5,flow_steps=0,gamma={gamma}") for gamma in (0, 2))
    guard = free.build(target)
    losses = [defense.objective(guard, images, labels, generator(1))[0].item() for defense in (free, weighed)]
    distance = (Hardened(target, free, guard)(images, generator(1)) - target(images)).abs().sum(1).mean()
    assert losses[1] - losses[0] == pytest.approx(2 * distance.item(), rel=1e-3)


def test_the_clean_loss_is_on_the_unmoved_batch(target, dataset):
    images, labels = dataset.test.floats(), F.one_hot(dataset.test.labels).float()
    defense = DEFENSES.create("meco:strength=0,flow_steps=2,flow_step_size=0.1")
    guard = defense.build(target)
    moved = flow(guard.network, images, labels, 2, 0.1)
    expected = sum(F.cross_entropy(guard.network(batch), labels) for batch in (images, moved))
    torch.testing.assert_close(defense.objective(guard, images, labels, generator(1))[0], expected)


def test_gamma_shrinks_a_learned_size_and_with_it_equation_20s_l1(target, dataset):
    def size_and_l1(gamma):
        meco = fit(target, dataset.train, f"strength=1,size_reward=1,epochs=6,batch_size=16,gamma={gamma}")
        eval_set = EvalSet(dataset.test, dataset.test.labels)
        result = measure_target("meco", meco, eval_set, target(dataset.test.floats()), False, "cpu")
        return result.strength, result.perturbation_l1

    (free_size, free_l1), (size, l1) = size_and_l1(0), size_and_l1(20)
    assert 0.05 < size < 0.9 * free_size < 0.9
    assert 0 < l1 < 0.7 * free_l1


def test_equation_20s_l1_leaves_out_what_retraining_changed(target, dataset):
    meco = fit(target, dataset.train, "strength=0,epochs=1,start=scratch")
    eval_set = EvalSet(dataset.test, dataset.test.labels)
    result = measure_target("meco", meco, eval_set, target(dataset.test.floats()), False, "cpu")
    assert result.perturbation_l1 == 0 and result.l1 > 0.01


def test_training_steers_an_unset_strength_by_its_cost(target, dataset):
    cheap, dear = (fit(target, dataset.train, f"epochs=2,training_drop={drop}") for drop in (0.01, 20))
    assert dear.guard.strength > 2 * cheap.guard.strength


def test_impossible_training_is_explained(target, dataset):
    with pytest.raises(InputError, match="needs epochs above 0"):
        DEFENSES.create("meco:start=scratch,epochs=0")
    with pytest.raises(InputError, match="size_reward needs a strength"):
        DEFENSES.create("meco:size_reward=0.1")
    with pytest.raises(InputError, match="Give training data"):
        fit(target, dataset.train[:0], "epochs=1")
    with pytest.raises(IncompleteError, match="diverged"):
        fit(target, dataset.train, "epochs=2,recipe=meco-cifar,learning_rate=1000,gamma=1e30")


def test_photos_are_trained_on_in_small_batches(monkeypatch):
    sizes, objective = [], Meco.objective
    monkeypatch.setattr(Meco, "objective", lambda *given: sizes.append(len(given[2])) or objective(*given))
    Hardened.fit(colour_model(), Meco(epochs=0.01), Owner(colour_data().train, generator(0), b"key"))
    assert sizes == [16]


def test_fine_tuning_on_photos_keeps_the_batch_statistics():
    network = nn.Sequential(nn.BatchNorm2d(3), *colour_model().network())
    model = WrappedTarget.of_network(network, "normalised", colour_model().shape, 3)
    tuned = fit(model, colour_data().train, "epochs=1").guard.network[0]
    assert tuned.bias.any() and not tuned.running_mean.any()


@pytest.mark.parametrize("settings", ["strength=0.6,epochs=4", "strength=0.6,retrain=head"])
def test_a_stated_bound_is_kept_and_gamma_is_solved_for_it(target, dataset, settings):
    loose, tight = (
        cloneward.harden(target, dataset, defense=f"meco:{settings},tau={tau}", max_accuracy_drop=50)
        for tau in (2, 0.02)
    )
    assert 0.005 < tight.after.perturbation_l1 <= 0.02 < loose.after.perturbation_l1
    assert loose.guard.gamma == 0 < tight.guard.gamma
    said = f"{tight.after.perturbation_l1:.3f} in l1, within tau=0.02, for which training ended at gamma="
    assert f"{said}{tight.guard.gamma:.3g}." in hardening_summary(tight)[1]


def test_calibration_does_not_rise_above_a_stated_bound(target, dataset):
    hardened = cloneward.harden(target, dataset, defense="meco:epochs=1,tau=0.1", max_accuracy_drop=50)
    assert 0.02 < hardened.after.perturbation_l1 <= 0.1


@pytest.fixture(scope="module")
def graph(target, tmp_path_factory):
    cloneward.export(target, path := tmp_path_factory.mktemp("meco") / "model.onnx")
    return path


def test_a_head_is_chosen_for_photos_and_graphs_unless_a_setting_trains_the_network(target, graph):
    def choices(model):
        return [each.suited_to(model).retrain for each in (Meco(), Meco(epochs=1), Meco(flow_steps=2))]

    assert choices(colour_model()) == choices(cloneward.load(graph)) == ["head", None, None]
    assert choices(target) == [None] * 3
    with pytest.raises(InputError, match="flow_steps needs retrain=all"):
        DEFENSES.create("meco:retrain=head,flow_steps=2")


def test_a_head_wins_back_accuracy_and_changes_nothing_at_strength_zero(graph, dataset):
    model, images = cloneward.load(graph), toy_images(1000, seed=7)
    bare, trained = (
        fit(model, dataset.train, f"retrain=head,strength=0.6{end}") for end in (",epochs=0", "")
    )
    assert accuracy(trained, images) > accuracy(bare, images) + 0.02
    trained.guard.strength.zero_()
    torch.testing.assert_close(trained(images.floats()), model(images.floats()))


def convolutions(path):
    return sum(node.op_type == "Conv" for node in onnx.load(path).graph.node)


@pytest.mark.parametrize(
    ("defense", "watermark"), [("meco", False), ("meco", True), ("meco:epochs=0", False)]
)
def test_a_graph_is_hardened_stored_and_exported(graph, dataset, tmp_path, defense, watermark):
    file, images = tmp_path / "hardened.safetensors", dataset.test.floats()
    made = cloneward.harden(graph, dataset, file, defense=defense, watermark=watermark, max_accuracy_drop=5)
    assert ("a head on its features" in hardening_summary(made)[2]) == (defense == "meco")
    assert torch.equal(cloneward.load(file)(images, generator(0)), made(images, generator(0)))
    path = tmp_path / "hardened.onnx"
    assert cloneward.export(file, path, runtime=defense != "meco").difference < 1e-3
    exported = cloneward.load(path)
    assert not torch.equal(exported(images), exported(images))
    assert convolutions(path) == (1 + watermark) * convolutions(graph)


def test_the_limit_holds_in_fresh_draws_on_images_that_are_harder_than_the_training_ones(graph, dataset):
    model, new = cloneward.load(graph), toy_images(1500, seed=7)
    data = dataset.with_splits({"test": Images(0.25 + 0.5 * new.floats(), new.labels)})
    hardened = cloneward.harden(model, data, defense="meco", max_accuracy_drop=3)
    assert any("The strength was lowered" in note for note in hardened.notes) and hardened.cost.points == 3
    assert 0.003 < accuracy(model, data.test) - accuracy(hardened, data.test) <= 0.03
    options = {
        "attack": "noise:effort=0.1",
        "budget": 20,
        "answers": "label",
        "treatment": "none",
        "workers": 1,
    }
    compared = cloneward.compare(model, data, defense="meco", max_accuracy_drop=3, **options)
    assert compared.targets[1].strength == pytest.approx(hardened.calibration.strength)


def test_on_photos_few_strengths_are_tried(monkeypatch):
    tried, measure = set(), CostMeter.__call__
    monkeypatch.setattr(
        CostMeter,
        "__call__",
        lambda meter, at, *rest, **named: tried.add(round(at, 5)) or measure(meter, at, *rest, **named),
    )
    hardened = cloneward.harden(colour_model(), colour_data(), defense="meco", max_accuracy_drop=5)
    assert hardened.calibration.strength > 0 and len(tried) < 5
    assert any("Prefer --defense decoy" in line for line in hardening_summary(hardened))


def test_a_lower_strength_is_estimated_from_the_images_that_changed(graph, monkeypatch):
    images = toy_images(600, seed=7)
    meter = CostMeter(hardened := fit(cloneward.load(graph), images, "retrain=head,epochs=0"), images)
    assert not meter.estimate(0.6, "clean").lost.any()
    whole, strong = meter(0.45, draw="clean"), meter(0.6, draw="clean")
    assert meter.estimate(0.6, "clean").lost.equal(strong.lost) and strong.drop > whole.drop > 0

    asked, answer = [], hardened.original.answer
    monkeypatch.setattr(hardened.original, "answer", lambda batch: asked.append(len(batch)) or answer(batch))
    assert meter.estimate(0.45, "clean").drop == pytest.approx(whole.drop, abs=0.5)
    assert sum(asked) < len(images) / 2


def test_a_torch_photo_model_is_asked_as_a_graph_and_stays_what_it_was(monkeypatch):
    asked, run = [], ModuleBackend._run
    monkeypatch.setattr(ModuleBackend, "_run", lambda own, batch: asked.append(len(batch)) or run(own, batch))
    widen, head = nn.Conv2d(3, 120, 1, bias=False), nn.Linear(120, 3, bias=False)
    widen.weight.data = torch.eye(3).repeat(40, 1)[..., None, None]
    head.weight.data = 0.5 * torch.eye(3).repeat(1, 40)
    network, data = nn.Sequential(widen, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head), colour_data()
    model = WrappedTarget.of_network(network, "colours", data.test.shape, 3)
    hardened = cloneward.harden(model, data, defense="meco", max_accuracy_drop=5)
    assert hardened.guard.network and sum(asked) < 100 and hardened.original.digest() == model.digest()
    served = hardened.answer_all(evaluation_images(data.test), generator("clean")).probabilities
    assert hardened.after.confidence == pytest.approx(float(served.amax(1).mean()), abs=1e-4)


def test_on_photos_compare_tries_it_only_when_asked():
    plain, asked = (
        cloneward.compare(colour_model(), colour_data(), backbone="none", dry_run=True, **given).settings[
            "defense"
        ]
        for given in ({}, {"defense": "meco"})
    )
    assert "decoy" in plain and "meco" not in " ".join(plain) and asked == ["meco:retrain=head"]
