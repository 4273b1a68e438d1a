"""Turning torch code into an ONNX graph, which can be stored and opened without that code."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from cloneward.errors import InputError, first_line
from cloneward.targets.backends.onnx import Session

_TOLERANCE = 2e-3
_OPSET = 18
"""That of a joined export. Newer operators, such as Gelu, cannot be converted down to it."""


def to_onnx(module: nn.Module, inputs: Mapping[str, Tensor], outputs: Sequence[str], name: str) -> bytes:
    """A graph for any batch size, seen to answer as the module does. `inputs` hold at least 5 rows."""
    problem = ""
    for export in (_trace, _capture):
        try:
            with _quiet(), torch.no_grad():
                graph = export(module, {key: value[:3] for key, value in inputs.items()}, outputs)
                session = Session(graph, name)
                for rows in (slice(1), slice(None)):
                    _compare(module, session, {key: value[rows] for key, value in inputs.items()})
            return graph
        except Exception as error:
            problem = problem or first_line(error)
    raise InputError(
        f"{name} cannot be written as ONNX, which saving it takes: {problem}. "
        "Export it to ONNX yourself and give that file, or use the hardened model from Python."
    )


def _trace(module: nn.Module, inputs: Mapping[str, Tensor], outputs: Sequence[str]) -> bytes:
    """The older exporter: many times quicker, and the only one that reads TorchScript."""
    stream = io.BytesIO()
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        module = torch.jit.trace(module, tuple(inputs.values()), check_trace=False)  # or it cannot enter them
    export: Callable[..., object] = torch.onnx.export
    export(
        module,
        tuple(inputs.values()),
        stream,
        input_names=list(inputs),
        output_names=list(outputs),
        dynamic_axes={name: {0: "batch"} for name in (*inputs, *outputs)},
        opset_version=_OPSET,
        dynamo=False,
    )
    return stream.getvalue()


def _capture(module: nn.Module, inputs: Mapping[str, Tensor], outputs: Sequence[str]) -> bytes:
    program = torch.onnx.export(
        module,
        tuple(inputs.values()),
        input_names=list(inputs),
        output_names=list(outputs),
        dynamic_shapes=tuple({0: torch.export.Dim.DYNAMIC} for _ in inputs),
        opset_version=_OPSET,
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    return program.model_proto.SerializeToString()


def _compare(module: nn.Module, session: Session, inputs: Mapping[str, Tensor]) -> None:
    answers = session.run({key: value.numpy() for key, value in inputs.items()})
    for got, expected in zip(answers, module(*inputs.values()), strict=True):
        got, expected = torch.from_numpy(got).float(), expected.float()
        bound = _TOLERANCE * max(1.0, float(expected.nan_to_num(0, 0, 0).abs().max()))
        if got.shape != expected.shape or not got.allclose(expected, rtol=0, atol=bound):
            raise ValueError("the converted graph answers differently")


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporters warn, log and print about their own workings."""
    native = vars(torch._C)
    disabled, log = logging.root.manager.disable, native.get("_jit_onnx_log")
    logging.disable(logging.CRITICAL)
    # On a failure this prints the whole graph from C++. It has a switch, but the exporter turns that on.
    native["_jit_onnx_log"] = lambda *_: None
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        logging.disable(disabled)
        native["_jit_onnx_log"] = log
