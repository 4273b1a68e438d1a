"""A hardened ONNX model takes and gives exactly what the original did."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
import torch

from cloneward.data.images import Images
from cloneward.defenses import DEFENSES, Guard, Owner
from cloneward.defenses.hardened import Hardened
from cloneward.errors import InputError
from cloneward.exporting.export import export_model
from cloneward.loading.load import load_model
from cloneward.options.model import ModelOptions
from cloneward.randomness import generator
from cloneward.targets.local import WrappedTarget, with_features
from cloneward.targets.onnx import OnnxBackend
from cloneward_runtime.shape import ImageShape

pytestmark = pytest.mark.slow

ZIP_MAP = """
    p = Softmax(scores)
    top = ArgMax <axis = 1, keepdims = 0> (p)
    names = Constant <value = {kind}[3] {{{names}}}> ()
    label = Gather(names, top)
    y = ai.onnx.ml.ZipMap <classlabels_{kind}s = [{names}]> (p)
"""
# Each is a linear model of a 3x4x6 image: its signature, the nodes after `scores`, its opset, its options.
ORIGINALS = {
    "logits, batch of one, old opset": (
        "(float[1,3,4,6] x) => (float[1,3] y)",
        "y = Identity(scores)",
        9,
        {},
    ),
    "normalised, blue first, new opset": (
        "(float[n,3,4,6] x) => (float[n,3,1,1] y)",
        "s = Constant <value = int64[4] {-1,3,1,1}> () l = LogSoftmax(scores) y = Reshape(l, s)",
        21,
        {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.4), "bgr": True},
    ),
    "8 bits, channels last, fixed batch": (
        "(uint8[5,4,6,3] x) => (float[5,3] y, float[5,3] logits, int64[5,1] label)",
        "y = Softmax(scores) logits = Identity(scores) label = ArgMax <axis = 1> (y)",
        13,
        {"layout": "nhwc"},
    ),
    "doubles of any size": (
        "(double[n,3,h,w] x) => (double[n,3] y)",
        "p = Softmax(scores) y = Cast <to = 11> (p)",
        17,
        {},
    ),
    "flat, ZipMap of numbers": (
        "(float[n,72] x) => (int64[n] label, seq(map(int64, float[])) y)",
        ZIP_MAP.format(kind="int64", names="7, 3, 5"),
        12,
        {"pixel_range": (0, 255), "layout": "nhwc"},
    ),
    "flat, ZipMap of names": (
        "(float[n,72] x) => (string[n] label, seq(map(string, float[])) y)",
        ZIP_MAP.format(kind="string", names='"owl", "cat", "dog"'),
        12,
        {},
    ),
    "labels only": (
        "(float[n,3,4,6] x) => (int64[n] y)",
        "y = ArgMax <axis = 1, keepdims = 0> (scores)",
        13,
        {},
    ),
    "one logit": (
        "(float[n,3,4,6] x) => (float[n,1] y)",
        "c = Constant <value = int64[1] {0}> () y = Gather <axis = 1> (scores, c)",
        13,
        {"classes": 2},
    ),
}
IMAGES = torch.randint(256, (10, 3, 4, 6), generator=generator(0)) / 255


class Mirror(Guard):
    """Reverses the classes for images whose first pixel is red, so that any mix-up of axes shows."""

    def forward(self, model, images, noise):
        rejected = images[:, 0, 0, 1] > 0.5
        return torch.where(rejected[:, None], model(images).flip(1), model(images)), rejected


def original(path, signature, tail, opset, options):
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": {opset}, "ai.onnx.ml": 1], metadata_props: ["owner": "me"]>
        linear {signature} {{
            floats = Cast <to = 1> (x)
            flat = Flatten(floats)
            scores = MatMul(flat, weights)
            {tail}
        }}""")
    weights = torch.randn(72, 3, generator=generator(1))
    weights = (weights - weights.mean(0)) / (255 if "uint8" in signature or "pixel_range" in options else 1)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights.numpy(), "weights"))
    onnx.save(model, path)
    return load_model(path, ModelOptions(**{"input_shape": "3x4x6", "classes": 3, **options}))


def signature_of(path):
    session = onnxruntime.InferenceSession(path)
    ends = [(end.name, end.type, end.shape) for end in (*session.get_inputs(), *session.get_outputs())]
    return ends, session.get_modelmeta().custom_metadata_map["owner"]


def read_back(path, like):
    backend = OnnxBackend.open(path)
    return backend, WrappedTarget(backend, like.preprocessing, like.output_spec, like.shape)


@pytest.mark.parametrize("case", ORIGINALS)
def test_the_signature_stays_and_every_output_is_defended(tmp_path, case):
    before, after = tmp_path / "before.onnx", tmp_path / "after.onnx"
    plain = original(before, *ORIGINALS[case])
    hardened = Hardened(plain, DEFENSES.create("round"), Mirror())
    export_model(hardened, after)
    assert signature_of(after) == signature_of(before)
    expected, (backend, exported) = hardened(IMAGES), read_back(after, plain)
    assert not torch.allclose(expected, plain(IMAGES), atol=0.1)
    assert torch.allclose(exported(IMAGES), expected, atol=1e-4)
    outputs = backend.run(plain.preprocessing(IMAGES))
    if "label" in outputs:
        assert torch.equal(outputs["label"].flatten(), expected.argmax(1))
    if "logits" in outputs:
        assert torch.allclose(outputs["logits"].softmax(1), expected, atol=1e-4)
        assert outputs["logits"].logsumexp(1).abs().max() < 1e-4  # true answers and false ones look alike


QUANTISE = """
    scale = Constant <value = float {{{scale}}}> ()
    zero = Constant <value = {kind} {{{zero}}}> ()
    real = {operator}(scores)
    y = QuantizeLinear(real, scale, zero)
"""
TOP_ONLY = """
    p = Softmax(scores) top = ReduceMax <axes = [1]> (p) kept = Equal(p, top) mask = Cast <to = 1> (kept)
    y = Mul(p, mask)
"""


@pytest.mark.parametrize(
    ("kind", "tail"),
    [
        ("int8", QUANTISE.format(kind="int8", scale=1 / 256, zero=-128, operator="Softmax")),
        ("uint8", QUANTISE.format(kind="uint8", scale=0.1, zero=120, operator="Identity")),
        ("float", TOP_ONLY),
    ],
    ids=["int8 softmax", "uint8 logits", "top score only"],
)
def test_a_quantised_or_cut_output_keeps_its_meaning(tmp_path, kind, tail):
    plain = original(tmp_path / "a.onnx", f"(float[n,3,4,6] x) => ({kind}[n,3] y)", tail, 13, {})
    export_model(Hardened(plain, DEFENSES.create("round"), Mirror()), tmp_path / "b.onnx")
    images = IMAGES[IMAGES[:, 0, 0, 1] < 0.5]
    before, after = (
        OnnxBackend.open(tmp_path / name).run(images)["y"].float() for name in ("a.onnx", "b.onnx")
    )
    if kind == "uint8":
        before, after = before.diff(), after.diff()
    assert torch.allclose(before, after, atol=0.02 if kind == "float" else 1)


def test_sigmoids_are_never_rescaled_in_silence(tmp_path):
    model = (tmp_path / "a.onnx", "(float[n,3,4,6] x) => (float[n,3] y)", "y = Sigmoid(scores)", 13)
    with pytest.raises(InputError, match="multi-label"):
        export_model(Hardened(original(*model, {}), DEFENSES.create("round"), Mirror()), tmp_path / "b.onnx")
    plain = original(*model, {"output_kind": "probabilities"})
    notes = " ".join(
        export_model(Hardened(plain, DEFENSES.create("round"), Mirror()), tmp_path / "b.onnx").notes
    )
    assert "rescaled to sum to 1" in notes
    assert "pixels of another scale" in notes


def test_an_output_that_would_bypass_the_defense_is_dropped_aloud(tmp_path):
    signature = "(float[n,3,4,6] x) => (float[n,3] y, float[n,72] features)"
    plain = original(tmp_path / "a.onnx", signature, "y = Softmax(scores) features = Relu(flat)", 13, {})
    exported = export_model(
        Hardened(plain, DEFENSES.create("round"), Mirror()), tmp_path / "b.onnx", verdict=True
    )
    assert [output.name for output in onnx.load(tmp_path / "b.onnx").graph.output] == ["y", "rejected"]
    assert any("'features'" in note for note in exported.notes)


def test_a_model_hardened_on_smaller_images(tmp_path):
    plain = original(
        tmp_path / "a.onnx", "(float[n,3,4,6] x) => (float[n,3] y)", "y = Softmax(scores)", 13, {}
    )
    small = WrappedTarget(plain.backend, plain.preprocessing, plain.output_spec, ImageShape(3, 2, 4))
    hardened = Hardened(small, DEFENSES.create("round"), Mirror())
    export_model(hardened, tmp_path / "b.onnx")
    images = IMAGES[:, :, :2, :4]
    assert np.allclose(read_back(tmp_path / "b.onnx", small)[1](images), hardened(images), atol=1e-4)


def test_a_larger_image_is_scaled_down_with_antialiasing(tmp_path):
    plain = original(tmp_path / "before.onnx", *ORIGINALS["doubles of any size"])
    export_model(Hardened(plain, DEFENSES.create("round"), Mirror()), tmp_path / "after.onnx")
    large = torch.rand(6, 3, 20, 30, generator=generator(2))
    small = torch.nn.functional.interpolate(large, (4, 6), mode="bilinear", antialias=True)
    backend = OnnxBackend.open(tmp_path / "after.onnx")
    assert torch.allclose(backend.run(large.double())["y"], backend.run(small.double())["y"], atol=1e-4)
    assert torch.allclose(plain.answer(large).probabilities, plain(small), atol=1e-5)


def test_a_file_for_0_to_255_fails_on_pixels_in_0_to_1(tmp_path):
    plain = original(tmp_path / "a.onnx", *ORIGINALS["flat, ZipMap of numbers"])
    export_model(Hardened(plain, DEFENSES.create("round"), Mirror()), tmp_path / "b.onnx")
    backend = OnnxBackend.open(tmp_path / "b.onnx")
    assert backend.stated.options.pixel_range == (0, 255)
    with pytest.raises(InputError, match="another scale"):
        backend.run(IMAGES.flatten(1))
    assert len(backend.run(IMAGES.flatten(1).round())["y"]) == len(IMAGES)  # merely dark


DETECTOR = """
    c = Constant <value = int64[1] {0}> () y = Gather <axis = 1> (scores, c)
    own = Constant <value = float {-1}> () label = Greater(y, own)
"""


@pytest.mark.parametrize("hardened", [False, True])
def test_a_label_is_decided_at_the_threshold_which_the_file_carries(tmp_path, hardened):
    signature, options = (
        "(float[n,3,4,6] x) => (float[n,1] y, bool[n,1] label)",
        {"classes": 2, "output": "y"},
    )
    plain = original(tmp_path / "a.onnx", signature, DETECTOR, 13, options | {"threshold": 0.9})
    model = Hardened(plain, DEFENSES.create("round"), Mirror()) if hardened else plain
    notes = " ".join(export_model(model, tmp_path / "b.onnx").notes)
    images = torch.rand(200, 3, 4, 6, generator=generator(3))
    got, scores = OnnxBackend.open(tmp_path / "b.onnx").run(images), model(images)[:, 1:]
    assert ((scores > 0.5) & (scores < 0.9)).any()
    assert torch.equal(got["label"], scores > 0.9)
    assert torch.allclose(got["y"].sigmoid(), scores, atol=1e-5)
    assert load_model(tmp_path / "b.onnx", ModelOptions(**options)).threshold == 0.9
    assert "logarithms" not in notes


RETIRED = {
    "ImageScaler <scale = 0.5, bias = [0.1, -0.2, 0.3]> (x)": 7,
    "Affine <alpha = 0.5, beta = 0.2> (x)": 8,
    "Scale <scale = 0.5> (x)": 9,
    "ScaledTanh <alpha = 0.5, beta = 2.0> (x)": 9,
    "ParametricSoftplus <alpha = 0.5, beta = 2.0> (x)": 9,
    "ThresholdedRelu <alpha = 0.4> (x)": 9,
    "Crop <border = [1, 0, 2, 1]> (x)": 9,
    "Crop <border = [2, 1, 0, 0], scale = [2, 3]> (x)": 9,
    "LayerNormalization <axis = -1> (x, row, row)": 13,
    "Upsample <scales = [1.0, 1.0, 2.0, 2.0]> (x)": 7,
    "Identity(x)": 13,
}


@pytest.mark.parametrize(("first", "opset"), RETIRED.items())
def test_an_old_or_unsorted_graph_has_features_and_exports(tmp_path, first, opset):
    model = onnx.parser.parse_model(f"""
        <ir_version: 4, opset_import: ["": {opset}]>
        old (float[n,3,4,6] x) => (float[n,3] y) <float[6] row = {{1, 2, 3, 1, 2, 3}}> {{
            y = MatMul(flat, head) flat = Flatten(pooled) pooled = GlobalAveragePool(lit)
            lit = Relu(maps) maps = Conv(scaled, kernel) scaled = {first}
        }}""")
    for name, shape in (("kernel", (128, 3, 2, 2)), ("head", (128, 3))):
        weights = torch.randn(shape, generator=generator(name)) / 4
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights.numpy(), name))
    onnx.save(model, tmp_path / "a.onnx")
    plain = with_features(load_model(tmp_path / "a.onnx", ModelOptions(pixel_range=(0, 1))))
    assert plain.taps
    hardened = Hardened(plain, DEFENSES.create("round"), Mirror())
    export_model(hardened, tmp_path / "b.onnx")
    assert torch.allclose(load_model(tmp_path / "b.onnx")(IMAGES), hardened(IMAGES), atol=1e-4)


def test_a_very_sure_models_logits_carry_the_mark(tmp_path):
    tail = "gain = Constant <value = float {3000}> () y = Mul(scores, gain)"
    plain = original(tmp_path / "a.onnx", "(float[n,3,4,6] x) => (float[n,3] y)", tail, 13, {})
    images = Images(torch.rand(200, 3, 4, 6, generator=generator(3)))
    logits = []
    for key in (bytes(32), bytes(range(32))):
        marked = Hardened.fit(plain, DEFENSES.create("watermark"), Owner(images, generator(0), key))
        export_model(marked, path := tmp_path / f"{key[1]}.onnx")
        logits.append(OnnxBackend.open(path).run(IMAGES)["y"])
        assert torch.allclose(logits[-1], marked(IMAGES).log(), atol=0.01)
    assert (plain(IMAGES) == 0).sum() == 2 * len(IMAGES)
    assert ((logits[0] - logits[1]).abs().amax(1) > 0.01).all()


BRANCH = "yes () => (float[n,3] a) { a = MatMul(flat, weights) }"
NESTED = """yes () => (float[n,3] a) <float[3] gains = {1, 2, 3}> {
    a = If(always) <
        then_branch = inner () => (float[n,3] c) { c = Mul(scores, gains) },
        else_branch = never () => (float[n,3] d) { d = Neg(scores) }
    > }"""


@pytest.mark.parametrize("branch", [BRANCH, NESTED], ids=["one deep", "two deep"])
def test_a_subgraph_keeps_the_weights_that_it_takes_from_around_it(tmp_path, branch):
    tail = f"""
        always = Constant <value = bool {{1}}> ()
        y = If(always) <then_branch = {branch}, else_branch = no () => (float[n,3] b) {{ b = Neg(scores) }}>
    """
    plain = original(tmp_path / "a.onnx", "(float[n,3,4,6] x) => (float[n,3] y)", tail, 13, {})
    export_model(hardened := Hardened(plain, DEFENSES.create("round"), Mirror()), tmp_path / "b.onnx")
    assert torch.allclose(read_back(tmp_path / "b.onnx", plain)[1](IMAGES), hardened(IMAGES), atol=1e-4)


@pytest.mark.parametrize("case", ["flat, ZipMap of numbers", "flat, ZipMap of names"])
def test_a_model_that_is_read_by_its_listed_labels_keeps_them(tmp_path, case):
    *model, options = ORIGINALS[case]
    plain = original(tmp_path / "a.onnx", *model, options | {"output": "label"})
    export_model(hardened := Hardened(plain, DEFENSES.create("round"), Mirror()), tmp_path / "b.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "b.onnx")
    labels = session.run(["label"], {"x": plain.preprocessing(IMAGES).numpy()})[0]
    assert list(map(str, labels)) == [plain.class_names[place] for place in hardened(IMAGES).argmax(1)]
