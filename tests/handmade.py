"""A classifier whose right answers are known exactly, built as ONNX or torch in any form.

It picks the nearest of six templates: three brightnesses of one pattern, each in two channel orders.
So a wrong scale, channel order or layout costs it accuracy.
"""

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

from cloneward.data.images import Dataset, Images
from cloneward.randomness import generator

NAMES = ("ant", "bee", "cat", "dog", "eel", "fox")


class Problem:
    def __init__(self, shape=(3, 6, 8), classes=6):
        self.shape, self.classes = shape, classes
        pattern = 0.3 * (torch.rand(shape, generator=generator(0)) - 0.5)
        mirrored = pattern.flip(0 if shape[0] == 3 else 2)
        levels = [level + variant for level in (0.25, 0.5, 0.75) for variant in (pattern, mirrored)]
        self.templates = torch.stack(levels[:classes])
        self.data = Dataset("handmade", self.images(240, 1), self.images(120, 2), None, NAMES[:classes])
        self.batch = self.data.test.floats(slice(13))

    def images(self, count, seed):
        labels = torch.arange(count) % self.classes
        noise = 0.04 * torch.randn(count, *self.shape, generator=generator(seed))
        return Images(((self.templates[labels] + noise).clamp(0, 1) * 255).round().byte(), labels)

    def linear(self, prepare=lambda images: images):
        """The layer that classifies flattened `prepare(images)`."""
        centres = prepare(self.templates).flatten(1).double()
        sharpness = 12 / torch.pdist(centres).min() ** 2
        layer = nn.Linear(centres.shape[1], self.classes)
        layer.weight.data = (sharpness * (centres - centres.mean(0))).float()
        bias = -sharpness * centres.square().sum(1) / 2
        layer.bias.data = (bias - bias.mean()).float()
        return layer.requires_grad_(False)

    def module(self, prepare=lambda images: images):
        return nn.Sequential(nn.Flatten(), self.linear(prepare))

    def expected(self, images=None):
        return self.module()(self.batch if images is None else images).softmax(1)

    def onnx(
        self,
        path,
        prepare=lambda images: images,
        *,
        dims=None,
        batch="N",
        dtype=np.float32,
        tail=(),
        outputs=("logits",),
        constants=None,
        **saving,
    ):
        """`tail` are more nodes after `logits`."""
        layer = self.linear(prepare)
        flat = [-1 if batch == "N" else batch, layer.in_features]
        constants = {
            "w": layer.weight.numpy(),
            "b": layer.bias.numpy(),
            "flat": np.array(flat),
            **(constants or {}),
        }
        nodes = [
            node("Cast", "pixels", "floats", to=TensorProto.FLOAT),
            node("Reshape", "floats flat", "rows"),
            node("Gemm", "rows w b", "logits", transB=1),
            *tail,
        ]
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        pixels = helper.make_tensor_value_info(
            "pixels", kind, [batch, *(dims or prepare(self.templates).shape[1:])]
        )
        return save_graph(path, nodes, [pixels], outputs, constants, **saving)


def node(operator, inputs, outputs, **attributes):
    return helper.make_node(operator, inputs.split(), outputs.split(), **attributes)


def save_graph(path, nodes, inputs, outputs, constants, **saving):
    weights = [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]
    untyped = [onnx.ValueInfoProto(name=name) for name in outputs]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 1)]
    graph = helper.make_graph(nodes, "handmade", inputs, untyped, weights)
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path, **saving)
    return path


def channels_last(images):
    return images.permute(0, 2, 3, 1)


def score(inputs):
    test = inputs.data.test
    return (inputs.target(test.floats()).argmax(1) == test.labels).float().mean().item()


def assert_close(got, expected, tolerance=2e-3):
    torch.testing.assert_close(got, expected, atol=tolerance, rtol=0)
