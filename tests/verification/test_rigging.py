"""An owner who wants to accuse an innocent model gets no finding from any change after the draw."""

import copy
import json
from functools import cache
from pathlib import Path

import fashion
import onnx
import pytest
import torch
from scipy import stats
from torch import nn

import cloneward
from cloneward.data.images import Images
from cloneward.errors import InputError
from cloneward.randomness import generator, seeded
from cloneward.reporting.verification import verification_summary
from cloneward.storage.model_file import save_model
from cloneward.storage.weights import read_safetensors, write_weights
from cloneward.verification import commitment
from cloneward.verification.commitment import Commitment, draw_mark
from cloneward.verification.probes import Keyed, ProbeSources, choose_probes
from cloneward.verification.record import STRONG
from cloneward.verification.statistics import Replies, key_scores, key_tests, mark_direction, normal_tail

pytestmark = pytest.mark.slow

DATA = fashion.sample().with_splits(
    {"train": fashion.sample().train[:800], "test": fashion.sample().test[:300]}
)
SOURCES, BUDGET = ProbeSources.gather(DATA, None), 400


@cache
def independent(seed):
    """Random features with a head that learnt true labels. It knows nothing of the owner's model."""
    train = fashion.sample().train.sample(1500, generator(seed))
    weights = torch.randn(fashion.SHAPE.size, 400, generator=generator(seed, "features")) / 7

    def features(images):
        return ((images.flatten(1) - 0.3) @ weights).relu()

    learnt = features(train.floats())
    head = torch.linalg.solve(learnt.T @ learnt + torch.eye(400), learnt.T @ torch.eye(10)[train.labels])
    return lambda images: 9 * features(images) @ head


def direction_of(model, probes):
    return mark_direction(probes, Replies.of(probes, model(probes.images.floats()).softmax(1)))


def drawn(defense, path, beacon=""):
    hardened = copy.deepcopy(fashion.hardened(defense))
    save_model(hardened, path, test=draw_mark(hardened, SOURCES, beacon))
    return hardened


def bend_axes(hardened):
    """Turn the code so that the owner's own reference model points along W."""
    mark = hardened.guard
    reference = direction_of(independent(0), choose_probes(Keyed.of(hardened), SOURCES, BUDGET, False))
    left, _, right = torch.linalg.svd(reference @ mark.weights_of(None).T)
    mark.axes.copy_(mark.axes * mark.gains @ (left @ right).float())
    mark.gains.fill_(1)


def unguarded_p_value(hardened, suspect, sources=SOURCES):
    probes = choose_probes(Keyed.of(hardened), sources, BUDGET, False)
    replies = Replies.of(probes, suspect(probes.images.floats()).softmax(1))
    return key_tests(Keyed.of(hardened), probes, replies)[0].p_value


def verify(hardened, data=DATA, **options):
    return cloneward.verify(hardened, independent(1), data, budget=BUDGET, pixel_range=(0, 1), **options)


def test_axes_that_were_bent_towards_the_mark_give_no_finding_in_any_dress(tmp_path):
    file = tmp_path / "marked.safetensors"
    hardened = drawn("watermark", file)
    test, hardened.commitment = read_safetensors(file)[0]["test"], Commitment.of(file)
    bend_axes(hardened)
    assert unguarded_p_value(hardened, independent(1)) < 1e-12

    save_model(hardened, file, test=test)
    for given in (file, hardened):
        with pytest.raises(InputError, match="was not drawn from what it holds"):
            verify(given)
    for old in ({"version": 1, "data": test["data"], "pool": None}, None):
        save_model(hardened, file, test=old)
        found = verify(file)
        assert found.p_value == 1 and found.tests[0].is_void
        assert "so does a control model" in " ".join(verification_summary(found))
    save_model(hardened, file, test=draw_mark(hardened, SOURCES))
    assert verify(file).p_value > 1e-3


def test_images_that_were_picked_for_the_mark_give_no_finding(tmp_path):
    hardened, images = drawn("watermark", file := tmp_path / "marked.safetensors"), fashion.sample().train
    read = Keyed.of(hardened).probes(images, torch.zeros(len(images), dtype=torch.long))
    ((_, residuals),) = Replies.of(read, independent(0)(images.floats()).softmax(1)).residuals(
        read, [read["truth"]]
    )
    suits = (read["code"] @ hardened.guard.weights * residuals).sum(1)
    picked = DATA.with_splits({"train": None, "test": images[suits.topk(300).indices]})
    assert verify(file, picked).p_value > STRONG
    copied = cloneward.verify(file, file, picked, budget=100)
    assert copied.p_value < STRONG and not copied.tests[0].binds_owner
    assert "if the owner's records are honest" in verification_summary(copied)[0]


def test_a_client_whose_name_was_picked_to_fit_is_no_finding(tmp_path):
    hardened = drawn("watermark", file := tmp_path / "marked.safetensors")
    direction = direction_of(independent(1), choose_probes(Keyed.of(hardened), SOURCES, BUDGET, False))
    scores = {f"client{n}": (direction * hardened.guard.weights_of(f"client{n}")).sum() for n in range(3000)}
    name, clients = max(scores, key=scores.get), tmp_path / "clients.json"
    cloneward.token(name, clients)
    found = verify(file, out=tmp_path / "out", clients=clients)
    assert normal_tail(scores[name]) < 2e-3 and found.p_value > 0.01 and found.accounts == []
    assert name not in (tmp_path / "out/verification.json").read_text()


def test_nothing_that_the_test_reads_can_be_changed_after_the_draw(tmp_path, monkeypatch):
    def changed(file, change):
        header, tensors = read_safetensors(file)
        change(header, tensors)
        write_weights(other := tmp_path / "changed.safetensors", header, tensors)
        return Commitment.of(other)

    def refused(file, change):
        with pytest.raises(InputError, match="was not drawn"):
            changed(file, change)

    free = {"guard.strength", "guard.weights", "guard.scale", "guard.flip_scale"}
    for defense in (fashion.DECOY, "watermark"):
        drawn(defense, file := tmp_path / "hardened.safetensors", "round 7")
        for name in read_safetensors(file)[1].keys() - free:
            refused(
                file,
                lambda _, tensors, name=name: tensors[name].view(-1).view(torch.uint8)[0].bitwise_xor_(1),
            )
    for term, value in {"data": "", "pool": "", "strength": 1, "rounds": 1, "beacon": "round 8"}.items():
        refused(file, lambda header, _, term=term, value=value: header["test"].update({term: value}))
    refused(file, lambda header, _: header.update(class_names=list("abcdefghij")))
    refused(file, lambda _, tensors: tensors.pop("guard.seed"))
    assert (
        changed(file, lambda _, tensors: tensors["guard.scale"].mul_(2)).pledge == Commitment.of(file).pledge
    )
    monkeypatch.setattr(commitment, "ROUNDS", 1)
    refused(file, lambda header, tensors: None)  # it was drawn too quickly


def test_a_model_may_not_keep_weights_outside_its_file(tmp_path):
    with seeded(generator(0)):
        network = nn.Sequential(nn.Flatten(), nn.Linear(fashion.SHAPE.size, 10)).eval()
    model = cloneward.load(network, input_shape=fashion.SHAPE, pixel_range=(0, 1))
    owner = fashion.Owner(DATA.train[:300], generator(0), b"a test key")
    hardened = fashion.Hardened.fit(model, fashion.DEFENSES.create("watermark"), owner)
    save_model(hardened, file := tmp_path / "marked.safetensors", test=draw_mark(hardened, SOURCES))
    assert Commitment.of(file).pledge

    header, tensors = read_safetensors(file)
    graph = onnx.load_model_from_string(tensors["original.onnx"].numpy().tobytes())
    onnx.external_data_helper.set_external_data(graph.graph.initializer[0], "chosen-later.bin")
    tensors["original.onnx"] = torch.frombuffer(bytearray(graph.SerializeToString()), dtype=torch.uint8)
    write_weights(file, header, tensors)
    with pytest.raises(InputError, match="reads another file"):
        Commitment.of(file)


def test_a_beacon_changes_the_mark_and_leaves_the_pledge(tmp_path):
    files = [tmp_path / f"{beacon}.safetensors" for beacon in ("one", "two")]
    first, second = (drawn("watermark", file, file.stem) for file in files)
    assert Commitment.of(files[0]).pledge == Commitment.of(files[1]).pledge
    assert (
        abs(torch.cosine_similarity(first.guard.weights.flatten(), second.guard.weights.flatten(), 0)) < 0.2
    )
    found = cloneward.verify(files[0], files[0], DATA, tmp_path / "out", budget=100)
    assert found.releases[0].beacon == "one" and found.tests[0].binds_owner
    written = (tmp_path / "out/verification.json").read_text()
    assert (
        read_safetensors(files[0])[0]["test"]["seed"] not in written and json.loads(written)["accounts"] == []
    )


@pytest.mark.parametrize("is_grey", [True, False], ids=["gathered", "scattered"])
def test_decoys_that_were_made_to_fit_a_suspect_score_like_fair_coins_once_drawn(is_grey, monkeypatch):
    rigged = copy.deepcopy(fashion.hardened(fashion.DECOY))
    monkeypatch.setattr(type(fashion.SHAPE), "is_small_grayscale", is_grey)
    rigged.guard.gathers_classes, keyed, decoys = is_grey, Keyed.of(rigged), rigged.guard.decoys
    probes = choose_probes(keyed, SOURCES, BUDGET, False)
    replies = Replies.of(probes, independent(1)(probes.images.floats()).softmax(1))

    def score():
        return key_scores(keyed, probes, replies, ())["decoys", None]

    terms, signed_terms = [], decoys.signed_terms
    decoys.signed_terms = lambda *given: terms.append(signed_terms(*given)) or terms[-1]
    score()
    linear = decoys.stored[-decoys.code :].view(-1, 10)
    linear *= terms[0][: len(linear), None].sign()
    wrong = 2 * (terms[0][len(linear) :] < 0).nonzero()[:, 0]
    decoys.stored[wrong], decoys.stored[wrong + 1] = decoys.stored[wrong + 1], decoys.stored[wrong]
    assert score() > 6
    bent, scores = decoys.stored.clone(), []
    for beacon in range(40):
        decoys.stored.copy_(bent)
        draw_mark(rigged, SOURCES, str(beacon))
        scores.append(score())
    assert abs(torch.tensor(scores).mean()) < 0.5 and 0.7 < torch.tensor(scores).std() < 1.3


def test_over_many_draws_a_bent_file_gives_an_innocent_model_uniform_p_values():
    hardened = copy.deepcopy(fashion.hardened("watermark"))
    bend_axes(hardened)
    mark, p_values = hardened.guard, []
    direction = direction_of(independent(1), choose_probes(Keyed.of(hardened), SOURCES, BUDGET, False))
    mark.solve = lambda weights: (1.0, 0.0)  # no score reads the scales
    for key in range(200):
        mark.key[0] = key
        draw_mark(hardened, ProbeSources(Images(SOURCES.own.pixels[:2]), None))
        p_values.append(normal_tail(float((direction * mark.weights).sum())))
    assert stats.kstest(p_values, "uniform").pvalue > 1e-3


def test_a_stored_draw_is_repeated_in_full(monkeypatch):
    monkeypatch.setattr(commitment, "ROUNDS", 8)
    stored = Commitment.of(Path(__file__).parents[1] / "fixtures/drawn-2.safetensors")
    assert stored.pledge == "fc0a0b19f4b37271c3a5285dc67a91a8d5ab535aeaf0975c7ab91ceb5302d223"
