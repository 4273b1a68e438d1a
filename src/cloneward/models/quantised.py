"""A backbone as an onnxruntime graph, in 8 bits if its features survive that. It is for the CPU."""

import io
import logging
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from cloneward.models.libraries import quiet

_SEVEN_BITS = torch.backends.cpu.get_cpu_capability() == "AVX2"
"""Without VNNI, sums of products of 8 bits overflow."""
METHOD = f"2 {version('cloneward')} {torch.__version__} {onnxruntime.__version__} {_SEVEN_BITS}"
"""Raise its number when a graph or features would be made otherwise, so that kept ones are made again."""
_MOST_ERROR = 0.05
"""As a share of the variance of the features. ResNets lose about 0.02, and MobileNets ten times that."""
_FEW_WEIGHTS = 2**23
"""With more, a graph in float32 is slower than torch in bfloat16."""


class Graph:
    """A graph gives images their features one at a time, so that none depends on its batch."""

    def __init__(self, content: bytes) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self._session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])

    def __call__(self, image: Tensor) -> Tensor:
        return torch.from_numpy(self._session.run(None, {"image": image[None].contiguous().numpy()})[0][0])


def fastest_graph(network: nn.Module, samples: Tensor) -> bytes:
    """Return the fastest graph that gives a network's features, or nothing if torch itself is best."""
    calibration, trial = samples.chunk(2)
    with quiet("torch"), torch.no_grad():
        expected, stream = network(trial), io.BytesIO()
        torch.onnx.export(network, (trial[:1],), stream, input_names=["image"], dynamo=False)  # type: ignore[arg-type]
        graphs = [_in_8_bits(stream.getvalue(), calibration)]
    if sum(weight.numel() for weight in network.parameters()) < _FEW_WEIGHTS:
        graphs.append(stream.getvalue())
    for graph in graphs:
        error = torch.stack(list(map(Graph(graph), trial))) - expected
        if error.square().mean(0).sum() < _MOST_ERROR * expected.var(0).sum():
            return graph
    return b""


def _in_8_bits(graph: bytes, calibration: Tensor) -> bytes:
    """A transformer's activations are scaled for each image, and a convolution's once for all."""
    from onnxruntime.quantization import QuantType, quantize_dynamic, quantize_static

    model = onnx.load_model_from_string(graph)
    feeds = ({"image": image[None].contiguous().numpy()} for image in calibration)
    # The quantiser logs through the root logger, which would install a handler if it had none.
    logging.root.addHandler(placeholder := logging.NullHandler())
    try:
        with TemporaryDirectory(prefix="cloneward-") as folder:
            path = Path(folder, "quantised.onnx")
            if any(node.op_type == "MatMul" for node in model.graph.node):
                quantize_dynamic(model, path, ["MatMul"], per_channel=True, reduce_range=_SEVEN_BITS)
            else:
                quantize_static(
                    model,
                    path,
                    SimpleNamespace(get_next=lambda: next(feeds, None)),
                    op_types_to_quantize=["Conv", "Relu", "Add", "MaxPool"],
                    per_channel=True,
                    reduce_range=_SEVEN_BITS,
                    activation_type=QuantType.QUInt8,
                )
            return path.read_bytes()
    finally:
        logging.root.removeHandler(placeholder)
