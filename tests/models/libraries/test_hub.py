import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from library_models import NAMES, save_folder, timm_model, vit

from cloneward.errors import InputError
from cloneward.loading.formats.library_models import open_repository
from cloneward.models.libraries.repository import Repository, full_name, locate, weight_files

COMMIT = "a" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A repository a/b, an empty cache, and a list of the requests."""
    remote, cache, asked = save_folder(vit(), tmp_path / "remote"), tmp_path / "cache", []
    for extra in ("pytorch_model.bin", "modeling.py", "README.md"):
        (remote / extra).write_text("")

    def listing(name, revision, timeout):
        asked.append("listing")
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=file.name) for file in remote.iterdir()])

    def download(name, revision, allow_patterns):
        root = cache / "models--a--b"
        for part in (folder := root / "snapshots" / hub.commit, root / "refs"):
            part.mkdir(parents=True, exist_ok=True)
        if revision != hub.commit:
            (root / "refs" / (revision or "main")).write_text(hub.commit)
        for file in (file for pattern in allow_patterns for file in remote.glob(pattern)):
            asked.append(file.name)
            shutil.copy(file, folder)
        return folder

    hub = SimpleNamespace(remote=remote, asked=asked, commit=COMMIT)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(huggingface_hub, "model_info", listing)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return hub


def test_only_configs_the_card_and_weights_are_fetched_and_only_once(hub):
    folder = locate("hf:a/b@v1")
    wanted = ["listing", "config.json", "preprocessor_config.json", "README.md", "model.safetensors"]
    assert hub.asked == wanted
    assert (locate(f"hf:a/b@{COMMIT}", newest=True), hub.asked) == (folder, wanted)


@pytest.mark.parametrize("name", ["hf:a/b", "hf:a/b@main"])
def test_a_push_is_seen_and_the_cache_serves_offline_with_a_note(name, hub, monkeypatch):
    assert open_repository(name).stated.class_names == NAMES
    save_folder(vit(id2label={0: "old", 1: "new"}), hub.remote)
    hub.commit = "b" * 40
    assert open_repository(name).stated.class_names == ("old", "new")
    monkeypatch.setattr(huggingface_hub, "model_info", offline)
    assert "in the cache, bbbbbbb" in open_repository(name).notes[0]


def test_an_adapter_is_fetched_with_its_base_and_refused_without(hub):
    (hub.remote / "adapter_config.json").write_text("{}")
    assert (locate("hf:a/b") / "adapter_config.json").exists()
    for weights in ("model.safetensors", "pytorch_model.bin"):
        (hub.remote / weights).unlink()
    with pytest.raises(InputError, match="holds an adapter"):
        locate("hf:a/b@main")


def test_a_repository_without_a_processor_is_not_asked_again(hub):
    (hub.remote / "preprocessor_config.json").unlink()
    assert locate("hf:a/b") == locate("hf:a/b")
    assert hub.asked.count("listing") == 1


def test_weights_that_a_library_fetched_alone_gain_their_processor(hub):
    folder = locate("hf:a/b")
    for name in ("preprocessor_config.json", "README.md"):
        (folder / name).unlink()
    assert (locate("hf:a/b") / "preprocessor_config.json").exists()


def test_remote_code_is_refused_before_the_weights_are_fetched(hub):
    config = {"model_type": "theirs", "auto_map": {"AutoModel": "modeling.Theirs"}}
    (hub.remote / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="needs code from its repository"):
        locate("hf:a/b")
    assert hub.asked == ["listing", "config.json", "preprocessor_config.json", "README.md"]


def offline(*_, **__):
    raise OSError("No route to host")


def test_offline(hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "model_info", offline)
    with pytest.raises(InputError, match="Cannot download a/b from Hugging Face: No route"):
        locate("hf:a/b")


@pytest.mark.parametrize("name", ["hf:../x", "hf:a/b/c", "hf:a/b@../..", "no-such-folder", "timm:resnet19"])
def test_bad_names_cost_no_request(name, hub):
    with pytest.raises(InputError):
        locate(name)
    assert not hub.asked


def test_each_way_of_naming_a_repository():
    names = ("timm:resnet18", "timm/resnet18.a1_in1k", "hf:timm/resnet18.a1_in1k")
    assert set(map(full_name, names)) == {"hf:timm/resnet18.a1_in1k"}


@torch.no_grad()
def test_backbones_have_no_head_and_load_in_silence(tmp_path, capfd):
    images = torch.rand(2, 3, 16, 16)
    folders = save_folder(vit(), tmp_path / "vit"), save_folder(timm_model(), tmp_path / "timm")
    capfd.readouterr()
    repositories = [Repository.open(str(folder)) for folder in folders]
    (first, usual), (second, other) = ((found.backbone(), found.usual_input()) for found in repositories)
    assert capfd.readouterr() == ("", "")
    assert (usual.mean, usual.shape, usual.fixed_size, other.fixed_size) == (
        (0.4,) * 3,
        (3, 16, 16),
        True,
        False,
    )
    assert list(first(images)) == ["last_hidden_state"]
    torch.testing.assert_close(first(images)[0], vit().vit(images)[0])
    whole = timm_model()
    torch.testing.assert_close(whole.fc(second(images)), whole(images))


def test_shards_count_only_when_all_are_there(tmp_path):
    shards = [tmp_path / f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    for shard in shards:
        assert not weight_files(tmp_path)
        shard.touch()
    assert weight_files(tmp_path) == shards
