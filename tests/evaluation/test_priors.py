import onnx
import pytest
import timm
import torch
from loopback import serving
from onnxruntime.quantization import QuantType, quantize_dynamic
from photos import SHAPE, colour_data, save_backbone
from torch import nn

import cloneward
from cloneward.errors import InputError
from cloneward.evaluation import priors
from cloneward.models.libraries.repository import Repository
from cloneward.randomness import generator, seeded
from cloneward.targets.local import WrappedTarget
from cloneward.targets.onnx_graph import graph_weights

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]  # the exporter is talkative

RESNET = "hf:timm/resnet18.a1_in1k"


@pytest.fixture(autouse=True)
def one_download(monkeypatch):
    def only_one(name, usual=Repository.open):
        if name.startswith("hf:") and name != RESNET:
            raise InputError("It cannot be fetched.")
        return usual(name)

    monkeypatch.setattr(priors.Repository, "open", only_one)


def resnet(pretrained, **changes):
    """Its weights have moved far more than fine-tuning moves them."""
    with seeded(generator(0)):
        network = timm.create_model("resnet18.a1_in1k", pretrained=pretrained, num_classes=3, **changes)
        for weight in network.parameters():
            weight.data += 0.3 * weight.abs().mean() * torch.randn_like(weight)
    return network.eval()


def exported(network, path):
    torch.onnx.export(network, (torch.zeros(1, *SHAPE),), path, dynamo=False)
    return path


def test_the_thieves_get_the_base_of_a_bare_graph_with_folded_batch_norms(tmp_path, monkeypatch):
    monkeypatch.setattr(priors, "DEFAULT_BACKBONES", {})
    path = exported(resnet(True), tmp_path / "model.onnx")
    assert not any(node.op_type == "BatchNormalization" for node in onnx.load(path).graph.node)
    planned = cloneward.audit(path, colour_data(), dry_run=True, pixel_range=(0, 1), device="cpu")
    assert (planned.base.name, planned.base.source) == (RESNET, "weights")
    assert planned.settings["backbone"] == [RESNET]

    quantize_dynamic(path, tmp_path / "small.onnx", weight_type=QuantType.QUInt8)
    layers = [torch.from_numpy(layer) for layer in graph_weights(onnx.load(tmp_path / "small.onnx"))]
    assert priors.find_base(layers, None).name == RESNET


def test_other_channels_and_a_deeper_head_do_not_hide_the_base():
    network = nn.Sequential(resnet(True, in_chans=1), nn.Linear(3, 40), nn.Linear(40, 2))
    assert priors.find_base(priors.layer_weights(network.state_dict()), None).name == RESNET


def test_a_network_from_scratch_has_no_base_whatever_its_config_says():
    found = priors.find_base(priors.layer_weights(resnet(False).state_dict()), RESNET)
    assert (found.name, found.not_compared) == (None, ["hf:timm/resnet18.tv_in1k"])
    assert "unknown" in found.sentence


def test_a_transformer_has_the_same_layers_in_a_graph(tmp_path):
    with seeded(generator(0)):
        network = timm.create_model("vit_tiny_patch16_224", img_size=72, depth=2).eval()
    layers = graph_weights(onnx.load(exported(network, tmp_path / "model.onnx")))
    for ours, theirs in zip(layers, priors.layer_weights(network.state_dict()), strict=True):
        assert torch.equal(torch.from_numpy(ours), theirs)


@pytest.mark.parametrize("names", priors._WELL_KNOWN.values())
def test_each_outline_is_that_of_its_network(names):
    if "/" in (name := names.split()[0]):
        name = {"small": "vit_small_patch14_dinov2", "base": "vit_base_patch14_dinov2"}.get(
            name.rpartition("-")[2], "vit_base_patch16_224"
        )
    with torch.device("meta"):
        layers = priors.layer_weights(timm.create_model(name).state_dict())
    assert priors.same_architecture(layers)[0].endswith(names.split()[0])
    assert all("/" in each or timm.get_pretrained_cfg(each).hf_hub_id for each in names.split())


class Tuned(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.body = Repository.open(base).backbone()
        with seeded(generator(0)):
            self.head = nn.Linear(16, 3)

    def forward(self, images):
        features = self.body((images - 0.45) / 0.22).last_hidden_state.mean((2, 3))
        return 5 * self.head(nn.functional.normalize(features))


def test_the_answers_of_an_endpoint_rank_the_candidates(tmp_path, monkeypatch):
    default, other, base = (save_backbone(tmp_path / str(seed), seed=seed) for seed in range(3))
    monkeypatch.setattr(priors, "DEFAULT_BACKBONES", {default: None})
    monkeypatch.setattr(priors, "_LIKELIEST", (other, base, "hf:acme/missing"))
    options = {"attack": "scenes", "budget": 40, "answers": "probabilities", "device": "cpu", "workers": 1}
    with serving(WrappedTarget.of_network(Tuned(base), "tuned", SHAPE, 3)) as client:
        url = f"{client.base_url}/v2/models/model"
        planned = cloneward.audit(url, colour_data(), dry_run=True, **options).settings["planned_queries"]
        result = cloneward.audit(url, colour_data(), tmp_path / "out", max_queries=planned, **options)
    assert (result.base.name, result.base.source, list(result.base.ranking)) == (
        base,
        "answers",
        [base, other],
    )
    assert [run.backbones for run in result.runs] == [[base, default]]
