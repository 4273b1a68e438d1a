"""Reading an ONNX file, and what its graph says about the model."""

import copy
from pathlib import Path

import onnx
from onnx import TensorProto, helper, numpy_helper

from cloneward.errors import InputError, first_line
from cloneward.targets.backends.base import InputSpec

_DTYPES: dict[int, str] = {
    TensorProto.FLOAT: "float32",
    TensorProto.FLOAT16: "float16",
    TensorProto.DOUBLE: "float64",
    TensorProto.UINT8: "uint8",
    TensorProto.INT8: "int8",
    TensorProto.INT32: "int32",
    TensorProto.INT64: "int64",
}


def read_graph(path: Path) -> bytes:
    """The model as one string of bytes, with any weights from side files inside."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if not model.graph.output:
            raise ValueError("it holds no graph")
    except Exception as error:
        raise InputError(
            f"{path} is not an ONNX model, or is cut short: {first_line(error)}. Copy or export it again."
        ) from error
    try:
        onnx.load_external_data_for_model(model, str(path.resolve().parent))
    except Exception as error:
        raise InputError(
            f"{path} keeps its weights in a side file that cannot be read: {first_line(error)}. "
            "Put that file beside the model, under the name it was exported with."
        ) from error
    try:
        return model.SerializeToString()
    except Exception as error:
        raise InputError(f"{path} is over 2 GB with its weights. Serve it, and give its URL.") from error


def image_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """Older files list their weights as inputs too."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in weights]


def input_spec(model: onnx.ModelProto, name: str) -> tuple[str, InputSpec]:
    inputs = image_inputs(model)
    if len(inputs) != 1 or inputs[0].type.tensor_type.elem_type not in _DTYPES:
        raise InputError(
            f"{name} must take one array of pixels, but takes "
            f"{', '.join(map(helper.printable_value_info, inputs)) or 'nothing'}. "
            "Export it so, or wrap it in a function and name that as package.module:function."
        )
    tensor = inputs[0].type.tensor_type
    sizes = [axis.dim_value if axis.dim_value > 0 else None for axis in tensor.shape.dim]
    dtype = _DTYPES[tensor.elem_type]
    return inputs[0].name, InputSpec(tuple(sizes[1:]), dtype, sizes[0]) if sizes else InputSpec(dtype=dtype)


def class_names(model: onnx.ModelProto) -> tuple[str, ...] | None:
    """The classes that a converted scikit-learn model lists."""
    for node in reversed(model.graph.node):
        for attribute in node.attribute:
            if attribute.name.startswith("classlabels_") and (attribute.ints or attribute.strings):
                names = (name.decode(errors="replace") for name in attribute.strings)
                return (*map(str, attribute.ints), *names)
    return None


def with_free_batch(model: onnx.ModelProto, batch: int) -> onnx.ModelProto:
    """A guess at the same graph for any batch size, which the caller must check against the original."""
    model = copy.deepcopy(model)
    graph = model.graph
    (image,) = image_inputs(model)
    image.type.tensor_type.shape.dim[0].dim_param = "batch"
    del graph.value_info[:]
    for output in graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    batched = {image.name}
    for index, node in enumerate(graph.node):
        if batched.isdisjoint(node.input):
            continue
        batched.update(node.output)
        if node.op_type == "Reshape" and node.input[-1] in constants and constants[node.input[-1]].dims:
            sizes = numpy_helper.to_array(constants[node.input[-1]]).copy()
            if sizes.size and sizes[0] == batch:
                sizes[0] = 0  # keeps the size of that axis
                del node.attribute[:]  # allowzero would make it mean an empty one
                node.input[-1] = f"free_batch_{index}"
                graph.initializer.append(numpy_helper.from_array(sizes, node.input[-1]))
    model.ir_version = max(model.ir_version, 4)  # before 4, every initializer had to be an input
    return model
