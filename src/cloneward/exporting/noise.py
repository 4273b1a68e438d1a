"""Random numbers for an exported guard, which callers cannot foretell.

onnxruntime's own come from 31 bits of state, and two sessions in one process draw the same ones.
"""

import secrets

import numpy as np
from onnx import TensorProto

from cloneward.exporting.graph_builder import GraphBuilder

_TABLE = 4096
_SALT_BITS = 12


def add_noise(graph: GraphBuilder, batch: str, size: int) -> str:
    """A row of `size` numbers in 0..1 for each row of `batch`: the runtime's, salted, plus secret ones."""
    count = graph.node("Shape", batch, end=1)

    def zeros(*sizes: int) -> str:
        return graph.node("ConstantOfShape", graph.node("Concat", count, graph.constant(sizes), axis=0))

    def number(value: float) -> str:
        return graph.constant(value, np.float32)

    # Dropout is the one operator that takes a new seed for each call, from a counter that sessions share.
    mask = graph.node("Dropout", zeros(size, _SALT_BITS), number(0.5), graph.constant(True, bool), output=1)
    powers = graph.constant(2.0 ** np.arange(_SALT_BITS), np.float32)
    salt = graph.node("MatMul", graph.node("Cast", mask, to=TensorProto.FLOAT), powers)
    total = graph.node("RandomUniformLike", zeros(size))
    secret = np.random.default_rng(secrets.randbits(256))
    for _ in range(2):
        drawn = graph.node("Mul", graph.node("RandomUniformLike", zeros(size)), number(_TABLE))
        place = graph.node("Cast", graph.node("Add", drawn, salt), to=TensorProto.INT64)
        table = graph.constant(secret.random(_TABLE), np.float32)
        total = graph.node(
            "Add", total, graph.node("Gather", table, graph.node("Mod", place, graph.constant(_TABLE)))
        )
    return graph.node("Sub", total, graph.node("Floor", total))
