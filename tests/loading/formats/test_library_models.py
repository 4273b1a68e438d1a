import json
import pickle
from pathlib import Path

import onnx
import pytest
import timm
import torch
import torchvision
import transformers
from library_models import NAMES, as_batch, photo, save_folder, timm_model, torchvision_model, vit
from torch import nn
from torch.testing import assert_close

from cloneward.data.resize import ResizeSpec
from cloneward.defenses import DEFENSES
from cloneward.defenses.hardened import Hardened
from cloneward.errors import InputError
from cloneward.exporting.export import export_model
from cloneward.loading.inputs import open_inputs
from cloneward.loading.load import assumption, open_model
from cloneward.models.libraries.metadata import SCALE, class_names
from cloneward.options.model import ModelOptions
from cloneward.randomness import generator, seeded
from cloneward.storage.model_file import save_model
from cloneward.storage.weights import read_safetensors, write_weights
from cloneward.targets.local import probe_images
from cloneward.targets.preprocessing import Preprocessing
from cloneward_runtime.shape import ImageShape

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.fixture
def folder(tmp_path):
    return save_folder(vit(), tmp_path / "vit")


def options_of(model, **flags):
    return open_model(model, ModelOptions.parse(flags)).options.model_dump(exclude_defaults=True)


def change_config(folder, **values):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | values))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {}),
        ("ConvNext", {"size": {"shortest_edge": 16}}),
        ("Bit", {"size": {"shortest_edge": 19}, "crop_size": 16}),
        ("MobileViT", {"size": {"shortest_edge": 19}, "crop_size": 16}),
        ("Levit", {"size": {"shortest_edge": 16}, "crop_size": 16}),
        ("PoolFormer", {"size": {"shortest_edge": 16}, "crop_size": 16}),
        ("DeiT", {"size": 19, "crop_size": 16}),
        ("Bit", {"size": {"shortest_edge": 19}, "crop_size": {"height": 12, "width": 16}}),
        ("Bit", {"size": {"shortest_edge": 13}, "crop_size": 16}),
        ("ViT", {"resample": 1, "do_normalize": False, "do_rescale": False}),
        ("PPLCNet", {"resize_short": 19, "crop_size": 16}),
        ("Perceiver", {"crop_size": 19}),
        ("EfficientNet", {"resample": 2, "rescale_offset": True, "rescale_factor": 1 / 127.5}),
    ],
)
def test_a_photo_reaches_the_model_as_its_processor_would_send_it(kind, settings, folder):
    processor = getattr(transformers, f"{kind}ImageProcessor")(**{"size": 16, **settings})
    processor.save_pretrained(folder)
    stated = open_model(folder, ModelOptions()).options
    shape = ImageShape(*stated.input_shape)
    steps = Preprocessing(shape=shape, **stated.model_dump(include={*SCALE, "bgr"}, exclude_none=True))
    for picture in (photo(), photo(47, 90), photo(61, 61)):
        wanted = processor(picture, return_tensors="pt").pixel_values.float()
        got = steps(ResizeSpec.of(stated, shape).apply(as_batch(picture)) / 255)
        assert (got - wanted).abs().max() < 0.01 * (wanted.max() - wanted.min())


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (
            {"image_processor_type": "DonutImageProcessor", "size": 16},
            "nearest, give --resize-steps 'contain",
        ),
        ({"image_processor_type": "TheirImageProcessor", "size": 16}, "transformers cannot run it"),
        ({"image_processor_type": "ViTImageProcessor", "size": 10**6}, "the limit is"),
    ],
)
def test_a_processor_that_cannot_be_copied_needs_a_flag(settings, cause, folder, load):
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    with pytest.raises(InputError, match=cause):
        load(folder)
    assert load(folder, squash=True, pixel_range="0 1").shape == (3, 16, 16)


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize(
    ("share", "size"), [(0.875, (32, 32)), (1.15, (32, 32)), (1, (32, 32)), (0.9, (24, 40))]
)
def test_a_photo_reaches_a_timm_model_as_timm_would_send_it(mode, share, size, load):
    module = timm_model()
    module.pretrained_cfg |= {"input_size": (3, *size), "crop_pct": share, "crop_mode": mode}
    target, prepare = load(module), timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    for picture in (photo(), photo(47, 90), photo(61, 61)):
        got = target.preprocessing(target.resizing.apply(as_batch(picture)) / 255)
        assert_close(got, prepare(picture)[None], atol=0.04, rtol=0)


def test_a_stated_framing_reaches_the_data_the_model_file_and_the_export(tmp_path, path, load):
    module = timm_model()
    module.pretrained_cfg |= {"input_size": (3, 32, 32), "crop_pct": 0.9, "crop_mode": "border"}
    for number in range(6):
        (folder := tmp_path / "data" / "test" / str(number % 3)).mkdir(parents=True, exist_ok=True)
        photo(150, 100).save(folder / f"{number}.png")
    inputs, resizing = open_inputs(module, tmp_path / "data", ModelOptions()), load(module).resizing
    assert torch.equal(inputs.data.test.pixels[:1], resizing.apply(as_batch(photo(150, 100))))
    save_model(inputs.target, saved := tmp_path / "model.safetensors")
    export_model(load(saved), path)
    assert load(saved).resizing == load(path).resizing == resizing


def test_an_old_processor_config_gets_the_defaults_of_its_class(folder):
    old = {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 14, "crop_pct": 0.875}
    (folder / "preprocessor_config.json").write_text(json.dumps(old))
    assert options_of(folder).items() >= {"resize": 16, "crop": 14, "interpolation": "bicubic"}.items()


@torch.no_grad()
def test_a_folder_and_the_object_from_it_answer_alike(folder, load):
    module = transformers.AutoModelForImageClassification.from_pretrained(folder)
    for source in (folder, module):
        target = load(source)
        images = probe_images(target.shape, 3)
        assert_close(target(images), module((images - 0.4) / 0.2).logits.softmax(1))
        assert (target.class_names, target.base, assumption(target)) == (NAMES, None, None)
        assert "as its preprocessor_config.json says" in target.description
        assert_close(pickle.loads(pickle.dumps(target))(images), target(images))


@torch.no_grad()
def test_a_real_timm_model_answers_as_timm_does(load):
    module = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    target, picture = load("hf:timm/resnet18.a1_in1k"), photo(330, 250)
    wanted = module(prepare(picture)[None]).softmax(1)
    assert_close(target(target.resizing.apply(as_batch(picture))), wanted, atol=2e-3, rtol=0)
    assert target.base is None  # it is not fine-tuned from itself


def test_timms_folder(tmp_path, load):
    target = load(save_folder(timm_model(in_chans=1), tmp_path))
    assert (target.shape.channels, target.class_names) == (1, NAMES)
    assert target.base.startswith("timm:test_resnet")


def test_flags_come_first():
    module = timm_model("resnet10t")
    module.pretrained_cfg |= {"input_size": (3, 224, 224), "crop_pct": 0.875, "interpolation": "bicubic"}
    assert options_of(module).items() >= {"resize": 256, "crop": 224, "interpolation": "bicubic"}.items()
    assert options_of(module, input_shape="3x112x112").items() >= {"resize": 128, "crop": 112}.items()
    assert not options_of(module, squash=True, pixel_range="0 1").keys() & {"resize", "crop", "mean", "std"}


def test_placeholders_are_no_names_and_duplicates_stay_apart():
    assert class_names({0: "LABEL_0", 1: "LABEL_1"}) is None
    assert class_names({"1": "crane", "0": "crane", "2": "jay"}) == ("crane", "crane (1)", "jay")


@pytest.mark.parametrize(
    ("card", "origin", "base"),
    [
        ("base_model: org/public", "me/earlier", "hf:org/public"),
        ("base_model: me/mine\nbase_model_relation: quantized", "", None),
        ("base_model: [", "org/public", "hf:org/public"),
        ("base_model: /some/folder", "out/checkpoint-500", None),
    ],
)
def test_the_base(card, origin, base, folder, load):
    (folder / "README.md").write_text(f"---\n{card}\n---\n")
    change_config(folder, _name_or_path=origin)
    assert load(folder).base == base


@pytest.mark.parametrize("arch", ["timm:test_resnet", "torchvision:squeezenet1_1"])
@torch.no_grad()
def test_bare_weights_give_their_classes_and_channels(arch, tmp_path, load):
    if arch.startswith("timm"):
        module = timm_model(in_chans=1)
    else:
        module = torchvision_model()
        module.features[0] = nn.Conv2d(1, 64, 3, 2)
    torch.save(
        {f"module.{key}": value for key, value in module.state_dict().items()}, path := tmp_path / "w.pth"
    )
    assert options_of(path, arch=arch) == {"arch": arch}  # all else is left to detection
    target, images = load(path, arch=arch, input_shape="1x32x32"), torch.rand(2, 1, 32, 32)
    assert_close(target(images), module(images).softmax(1))
    assert assumption(target)


def test_a_network_of_torchvision_names_its_counterpart_in_timm_as_its_base(tmp_path):
    with seeded(generator(0)):
        module = torchvision.models.mobilenet_v3_small(num_classes=3)
    torch.save(module.state_dict(), path := tmp_path / "w.pth")
    for source, flags in [(module, {}), (path, {"arch": "torchvision:mobilenet_v3_small"})]:
        backend = open_model(source, ModelOptions.parse(flags)).build(None)
        assert backend.stated.base == "timm:mobilenetv3_small_100"


def test_what_is_not_a_classifier_is_refused(folder, tmp_path, load):
    vit().vit.save_pretrained(tmp_path / "body")
    torch.save(timm_model().state_dict(), weights := tmp_path / "w.pth")
    (folder / "model.safetensors").unlink()
    for source, flags, message in [
        (tmp_path / "body", {}, "no head for image classification"),
        (vit().vit, {}, "no head"),
        (timm_model(num_classes=0), {}, "no head"),
        (tmp_path, {}, "no config.json"),
        (folder, {}, "lacks model.safetensors"),
        (weights, {"arch": "timm:resnet19"}, "Did you mean 'resnet1"),
        (weights, {"arch": "torchvision:resnet18"}, "does not fit --arch torchvision:resnet18"),
        ("some-org/some-model", {}, "write hf:some-org/some-model"),
    ]:
        with pytest.raises(InputError, match=message):
            load(source, **flags)


@pytest.mark.parametrize(
    ("make", "defense"), [(vit, "meco"), (timm_model, "edm:members=2"), (torchvision_model, "meco")]
)
def test_a_hardened_model_stays_a_torch_model(make, defense, tmp_path, load):
    bare = load(make(), input_shape=None if make is vit else "3x32x32")
    bare.resizing = ResizeSpec(bare.shape, 40, bare.shape.height, "bicubic", "floor")
    bare.base, bare.class_names, defense = "hf:org/public", NAMES, DEFENSES.create(defense)
    hardened = Hardened(bare, defense, defense.build(bare))
    save_model(hardened, path := tmp_path / "hardened.safetensors")
    header, restored, images = read_safetensors(path)[0], load(path), probe_images(bare.shape, 3)
    assert "frozen" not in header
    assert restored.original.network() is not None
    assert restored.digest() == hardened.digest()
    assert (restored.resizing, restored.base, restored.class_names) == (bare.resizing, bare.base, NAMES)
    assert_close(restored(images, generator(0)), hardened(images, generator(0)))


def test_a_transformer_exports_behind_meco(folder, path, load):
    bare, defense = load(folder), DEFENSES.create("meco")
    assert export_model(Hardened(bare, defense, defense.build(bare)), path).difference < 1e-3


def test_an_object_that_its_library_would_build_otherwise_is_stored_as_onnx(tmp_path, load):
    module = timm_model()
    module.act1 = nn.Tanh()
    target = load(module, input_shape="3x32x32")
    save_model(target, path := tmp_path / "model.safetensors")
    assert list(read_safetensors(path)[1]) == ["onnx"]
    assert (load(path).resizing, load(path).base) == (target.resizing, target.base)


def test_format_2_still_opens(load):
    target, expected = (
        load(FIXTURES / "model-2.safetensors"),
        json.loads((FIXTURES / "model-2.json").read_text()),
    )
    images = torch.linspace(0, 1, 1536).view(2, 3, 16, 16)
    assert_close(target(images), torch.tensor(expected), atol=1e-5, rtol=0)
    assert (target.class_names, target.base, target.resizing.crop) == (NAMES, "hf:org/public", 16)


def test_a_files_config_only_shapes_the_network(tmp_path, load):
    path, absent = tmp_path / "model.safetensors", "absent.pth"
    for module, extra in [
        (
            timm_model(),
            {"checkpoint_path": absent, "pretrained": True, "pretrained_cfg_overlay": {"file": absent}},
        ),
        (vit(), {"attn_implementation": "absent", "quantization_config": {}, "transformers_weights": absent}),
    ]:
        save_model(target := load(module, input_shape="3x16x16"), path)
        header, tensors = read_safetensors(path)
        header["blueprint"]["config"] |= extra
        write_weights(path, header | {"base": str(tmp_path)}, tensors)
        assert (load(path).digest(), load(path).base) == (target.digest(), None)
    for library, name in [("timm", f"local-dir:{tmp_path}"), ("transformers", "timm_wrapper")]:
        write_weights(path, header | {"blueprint": {"library": library, "name": name}}, tensors)
        with pytest.raises(InputError, match="has no architecture"):
            load(path)


def test_an_export_says_what_the_model_said(folder, path, load):
    transformers.ConvNextImageProcessor(size={"shortest_edge": 16}).save_pretrained(folder)
    change_config(folder, _name_or_path="org/public")
    target = load(folder)
    export_model(target, path)
    exported, images = load(path), probe_images(target.shape, 3)
    assert (exported.resizing, exported.base, exported.class_names) == (
        target.resizing,
        "hf:org/public",
        NAMES,
    )
    assert assumption(exported) is None
    assert_close(exported(images), target(images), atol=1e-4, rtol=0)


def write_onnx(path, input_name="x", **metadata):
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 18]>
        means (float[N, 3, 16, 16] {input_name}) => (float[N, 3] y) {{
            pooled = GlobalAveragePool({input_name})
            y = Flatten(pooled)
        }}""")
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, path)
    return path


def test_ultralytics_metadata(path, load):
    write_onnx(
        path, author="Ultralytics", task="classify", imgsz="[16, 16]", names=str(dict(enumerate(NAMES)))
    )
    assert options_of(path).items() >= {"resize": 16, "crop": 16, "pixel_range": (0, 1)}.items()
    assert load(path).class_names == NAMES


def test_metadata_that_makes_no_sense_is_left_out(path, load):
    write_onnx(path, mean="0.5, 0.4, 0.3", std="0.2", imgsz="640", names="{", interpolation="yes")
    assert options_of(path) == {"mean": (0.5, 0.4, 0.3), "std": (0.2,)}
    assert load(path).class_names is None
    assert options_of(write_onnx(path, mean="high", crop="-1")) == {}


def test_the_configs_beside_an_onnx_file_count_only_for_optimums(folder, load):
    assert options_of(write_onnx(folder / "other.onnx")) == {}
    (folder / "onnx").mkdir()
    target = load(write_onnx(folder / "onnx" / "model.onnx", "pixel_values"))
    assert (target.class_names, target.preprocessing.mean) == (NAMES, (0.4,) * 3)
