"""Reading an ONNX file as onnxruntime does, and what its graph and its metadata say about the model."""

import ast
import copy
import graphlib
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from cloneward.errors import InputError, first_line
from cloneward.models.libraries import metadata
from cloneward.models.libraries.metadata import ModelMetadata
from cloneward.settings import suggest
from cloneward.targets.backend import InputSpec
from cloneward.targets.outputs import Quantisation

_DTYPES = ("float32", "float16", "float64", "uint8", "int8", "int32", "int64")
_AT_INFERENCE = {
    r"\w*keep_?(prob\w*|rate)|pkeep": 1.0,
    r"(is_?)?train(ing)?(_mode|_phase)?|phase_train|(keras_)?learning_phase|drop(out)?_(rate|ratio)": 0.0,
}
"""Inputs whose names leave no doubt of their values once training is over."""
_RESHAPING = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")
_SCALE_INPUT = {"QuantizeLinear": 1, "QGemm": 7}
"""Which input of an operator is the scale of its output. The zero point follows it."""
_SCALE_INPUT |= {f"QLinear{name}": 3 for name in ("Softmax", "Sigmoid", "GlobalAveragePool", "AveragePool")}
_SCALE_INPUT |= {f"QLinear{name}": 6 for name in ("MatMul", "Conv", "Add", "Mul")}
_WEIGHT_INPUT = {"Conv": 1, "ConvInteger": 1, "FusedConv": 1, "QLinearConv": 3}
_WEIGHT_INPUT |= {"Gemm": 1, "FusedGemm": 1, "QGemm": 3, "MatMul": 1, "MatMulInteger": 1, "QLinearMatMul": 3}
_KEEPING_DIRECTIONS = ("Identity", "Cast", "QuantizeLinear", "DequantizeLinear")
_KEYS = {
    "names": ("class_names", "names", "labels", "classes", "id2label"),
    "mean": ("mean", "image_mean", "mean_values"),
    "std": ("std", "image_std", "scale_values"),
    "size": ("input_shape", "input_size", "imgsz", "image_size", "img_size"),
    "resize": ("resize", "resize_size"),
    "crop": ("crop", "crop_size"),
    "base": ("base_model",),
    **{name: (name,) for name in ("pixel_range", "bgr", "threshold", "interpolation", "squash")},
    **{name: (name,) for name in ("crop_pct", "crop_mode", "crop_offset", "resize_steps")},
}
"""Each value's usual keys. The first is the one that an export writes."""
_NOMINAL_RANGES = {
    "nominalrange_0_255": (0, 255),
    "nominalrange_16_235": (16, 235),
    "normalized_0_1": (0, 1),
    "normalized_1_1": (-1, 1),
}
_BLUE_FIRST = {"bgr8": True, "bgra8": True, "rgb8": False, "rgba8": False}


def read_graph(path: Path, given: Mapping[str, float]) -> tuple[bytes, tuple[str, ...]]:
    """Return a model with any side files and the `given` values of inputs inside, and notes on those."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if not model.graph.output:
            raise ValueError("it holds no graph")
        for tensor in nested(model, TensorProto):
            if tensor.data_location == TensorProto.EXTERNAL:
                _load_weights(tensor, path)
    except Exception as error:
        raise InputError(
            f"{path} is not an ONNX model that can be read whole: {first_line(error)}. Copy or export it "
            "again, and keep any side file of weights beside it, under the name it was exported with."
        ) from error
    notes = tuple(_fix_inputs(model, given, path.name))
    try:
        return model.SerializeToString(), notes
    except Exception as error:
        raise InputError(f"{path} is over 2 GB with its weights. Serve it, and give its URL.") from error


def has_side_files(graph: bytes) -> bool:
    """Tell whether a graph keeps any weights in another file."""
    tensors = nested(onnx.load_model_from_string(graph), TensorProto)
    return any(tensor.data_location == TensorProto.EXTERNAL for tensor in tensors)


def nested(message: Any, kind: type | tuple[type, ...]) -> Iterator[Any]:
    """Yield every message of this kind in a protobuf, at any depth, and the outer ones first."""
    if isinstance(message, kind):
        yield message
    for field, value in () if isinstance(message, TensorProto) else message.ListFields():
        if field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from nested(part, kind)


def _load_weights(tensor: TensorProto, model: Path) -> None:
    """onnx's own loader refuses every link, and a cache such as Hugging Face's holds nothing else."""
    place = {entry.key: entry.value for entry in tensor.external_data}
    file, start = _side_file(model, place["location"]), int(place.get("offset", 0))
    rest = file.stat().st_size - start
    if not 0 <= (length := int(place.get("length", rest))) <= rest:
        raise ValueError(f"{place['location']} is cut short")
    tensor.raw_data = np.fromfile(file, np.uint8, length, offset=start).tobytes()
    tensor.data_location = TensorProto.DEFAULT
    del tensor.external_data[:]


def _side_file(model: Path, location: str) -> Path:
    """A model from a stranger must not make any other file on this machine a part of its export."""
    folder, real = model.parent.resolve(), model.resolve()
    if Path(location).is_absolute() or ".." in Path(location).parts:
        raise ValueError(f"{location} lies outside the model's folder")
    # A store of links keeps the real files in another folder under its root.
    store = next((parent for parent in real.parents[:-1] if folder.is_relative_to(parent)), folder)
    # Path.is_file raises on a long name.
    if not (found := next(filter(os.path.isfile, (folder / location, real.parent / location)), None)):
        raise ValueError(f"there is no {location}")
    if not any(found.resolve().is_relative_to(root) for root in (store, real.parent)):
        raise ValueError(f"{location} is a link to a file far from the model")
    return found


def values_read(node: NodeProto) -> set[str]:
    """Return the values that a node needs, with those that its subgraphs take from around them."""
    returned = {output.name for graph in nested(node, GraphProto) for output in graph.output}
    return returned.union(*(inner.input for inner in nested(node, NodeProto))) - {""}


def parse_graph(content: bytes) -> onnx.ModelProto:
    """Parse a model, and put its nodes in an order in which they can run, which some converters do not."""
    model = onnx.load_model_from_string(content)
    for graph in nested(model.graph, GraphProto):
        makers = {name: place for place, node in enumerate(graph.node) for name in node.output}
        needs = {
            place: sorted({makers[name] for name in values_read(node) if name in makers} - {place})
            for place, node in enumerate(graph.node)
        }
        if any(earlier and earlier[-1] > place for place, earlier in needs.items()):
            with suppress(graphlib.CycleError):  # onnxruntime will say so
                nodes = [graph.node[place] for place in graphlib.TopologicalSorter(needs).static_order()]
                del graph.node[:]
                graph.node.extend(nodes)
    return model


def image_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """Return a model's inputs without its weights, which older files list there too."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in weights]


def input_spec(model: onnx.ModelProto, name: str) -> tuple[str, InputSpec]:
    """Return the name and the spec of a model's one input."""
    inputs = image_inputs(model)
    if len(inputs) != 1 or _dtype(inputs[0]) not in _DTYPES:
        takes = ", ".join(map(helper.printable_value_info, inputs)) or "nothing"
        fix = "Export it so, or wrap it in a function and name that as package.module:function."
        raise InputError(f"{name} must take one array of pixels, but takes {takes}. {fix}")
    sizes, dtype = [size if size > 0 else None for size in _sizes(inputs[0])], _dtype(inputs[0])
    return inputs[0].name, InputSpec(tuple(sizes[1:]), dtype, sizes[0]) if sizes else InputSpec(dtype=dtype)


def _dtype(value: onnx.ValueInfoProto) -> str:
    kind = value.type.tensor_type.elem_type
    return helper.tensor_dtype_to_np_dtype(kind).name if kind in helper.get_all_tensor_dtypes() else ""


def _sizes(value: onnx.ValueInfoProto) -> list[int]:
    return [axis.dim_value for axis in value.type.tensor_type.shape.dim]


def _fix_inputs(model: onnx.ModelProto, given: Mapping[str, float], name: str) -> Iterator[str]:
    """Put constants in place of the model's inputs besides the images, and yield a note on each."""
    inputs = image_inputs(model)
    numeric = (value for value in inputs if _dtype(value) in (*_DTYPES, "bool"))
    scalars = {v.name: v for v in numeric if len(_sizes(v)) <= 2 and max(_sizes(v), default=1) <= 1}
    if key := next((key for key in given if key not in scalars), None):
        raise InputError(f"{name} has no scalar input {key!r} for --input-values. {suggest(key, scalars)}")
    for key, value in scalars.items():
        words = re.sub(r":\d+$", "", key.rpartition("/")[2]).lower()
        usual = (number for pattern, number in _AT_INFERENCE.items() if re.fullmatch(pattern, words))
        if (number := given.get(key, next(usual, None))) is not None:
            add_constant(model, key, np.full([1] * len(_sizes(value)), number, _dtype(value)))
            model.graph.input.remove(value)
            yield f"The input {key!r} is fixed at {number:g}, and a file written from this model lacks it."
        elif len(scalars) < len(inputs):  # or else it may be the images, with no shape stated
            example = f"`--input-values {key}=1`, or from Python `input_values={{{key!r}: 1}}`"
            raise InputError(f"{name} takes {key!r} besides the images. Say what is sent, as in {example}.")


def add_constant(model: onnx.ModelProto, name: str, values: Any) -> str:
    """Add an initializer to the model, and return its name. A Constant held no integers before opset 9."""
    model.graph.initializer.append(numpy_helper.from_array(values, name))
    model.ir_version = max(model.ir_version, 4)  # before 4, every initializer had to be an input
    return name


def quantised_outputs(model: onnx.ModelProto) -> dict[str, Quantisation]:
    """Return the scale and the zero point of each output that a quantising operator makes."""
    constants, found = _constants(model.graph), {}
    for output in model.graph.output:
        name, node = output.name, None
        for maker in reversed(model.graph.node):  # the nodes are in the order in which they run
            if name and name in maker.output:
                node, name = maker, maker.input[0] if maker.op_type in _RESHAPING else ""
        if node is None or node.op_type not in _SCALE_INPUT:
            continue
        names = list(filter(None, node.input[_SCALE_INPUT[node.op_type] :][:2]))
        tensors = [constants.get(name, TensorProto()) for name in names]
        if tensors and all(tensor.data_type and math.prod(tensor.dims) == 1 for tensor in tensors):
            stated = Quantisation(*(numpy_helper.to_array(tensor).item() for tensor in tensors))
            if stated.scale > 0:
                found[output.name] = stated
    return found


def _constants(graph: onnx.GraphProto) -> dict[str, TensorProto]:
    made = {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    return {tensor.name: tensor for tensor in graph.initializer} | made


def graph_weights(model: onnx.ModelProto) -> list[NDArray[np.float32]]:
    """Return the weights of a graph's convolutions and products in order, with a row for each filter."""
    values = {name: numpy_helper.to_array(tensor) for name, tensor in _constants(model.graph).items()}
    layers = []
    for node in model.graph.node:
        settings = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        if node.op_type == "Transpose" and node.input[0] in values:
            values[node.output[0]] = values[node.input[0]].transpose(settings.get("perm"))
        elif node.op_type in _KEEPING_DIRECTIONS and node.input[0] in values:
            values[node.output[0]] = values[node.input[0]]
        elif node.op_type in _WEIGHT_INPUT:
            weights = values.get(node.input[_WEIGHT_INPUT[node.op_type]])
            if weights is not None and weights.ndim in (2, 4):
                by_columns = weights.ndim == 2 and not settings.get("transB")
                layers.append((weights.T if by_columns else weights).astype(np.float32))
    return layers


def layer_values(model: onnx.ModelProto) -> dict[str, bool]:
    """Return the values that meet weights in a convolution or a product, and whether each is a map."""
    from_images, found = {value.name for value in image_inputs(model)}, {}
    # Dynamic quantisation scales each batch anew, so the value from before it is the one to read.
    unquantised = {n.output[0]: n.input[0] for n in model.graph.node if n.op_type == "DynamicQuantizeLinear"}
    for node in model.graph.node:
        variable = [name in from_images for name in node.input]
        if node.op_type in _WEIGHT_INPUT and variable[:2] == [True, False]:
            found[unquantised.get(node.input[0], node.input[0])] = "Conv" in node.op_type
        if any(variable) and node.op_type != "Shape":
            from_images.update(node.output)
    return found


def class_names(model: onnx.ModelProto) -> tuple[str, ...] | None:
    """Return the classes that a converted scikit-learn model lists."""
    for node in reversed(model.graph.node):
        for attribute in node.attribute:
            if attribute.name.startswith("classlabels_") and (attribute.ints or attribute.strings):
                names = (name.decode(errors="replace") for name in attribute.strings)
                return (*map(str, attribute.ints), *names)
    return None


def with_free_batch(model: onnx.ModelProto, batch: int) -> onnx.ModelProto:
    """Guess at the same graph for any batch size. The caller must check it against the original."""
    model = copy.deepcopy(model)
    graph = model.graph
    (image,) = image_inputs(model)
    image.type.tensor_type.shape.dim[0].dim_param = "batch"
    del graph.value_info[:]
    for output in graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    constants, batched = _constants(graph), {image.name}
    for index, node in enumerate(graph.node):
        if batched.isdisjoint(node.input):
            continue
        batched.update(node.output)
        if node.op_type == "Reshape" and node.input[-1] in constants and constants[node.input[-1]].dims:
            sizes = numpy_helper.to_array(constants[node.input[-1]]).copy()
            if sizes.size and sizes[0] == batch:
                sizes[0] = 0  # keeps the size of that axis
                del node.attribute[:]  # allowzero would make it mean an empty one
                node.input[-1] = add_constant(model, f"free_batch_{index}", sizes)
    return model


def read_metadata(entries: Mapping[str, str], spec: InputSpec) -> ModelMetadata:
    """Return what an ONNX file's metadata says of its input and its classes."""
    lowered = {key.lower(): text for key, text in entries.items()}
    values = {
        name: next((_parsed(lowered[key]) for key in keys if key in lowered), None)
        for name, keys in _KEYS.items()
    }
    shape = _shape(values["size"], spec)
    if shape and not any(values[name] for name in ("resize", "crop", "squash", "resize_steps")):
        if lowered.get("task") == "classify" and "imgsz" in lowered:  # Ultralytics crops the centre
            values["crop_pct"] = 1
        values |= metadata.timm_values({**values, "input_size": shape})
    if lowered.get("author") == "Ultralytics" and not values["mean"] and not values["pixel_range"]:
        values["pixel_range"] = (0, 1)
    # ONNX's own keys, which Custom Vision and Windows ML write. An export's flags may have overruled them.
    if all(values[name] is None for name in metadata.SCALE):
        values["pixel_range"] = _NOMINAL_RANGES.get(lowered.get("image.nominalpixelrange", "").lower())
    if values["bgr"] is None:
        values["bgr"] = _BLUE_FIRST.get(lowered.get("image.bitmappixelformat", "").lower())
    names = values["names"]
    if isinstance(names, str):
        names = [name.strip() for name in names.split("\n" if "\n" in names else ",")]
    stated = ModelMetadata.of("its metadata", values | {"input_shape": shape}, names, values["base"])
    if isinstance(threshold := values["threshold"], float) and 0 < threshold < 1:
        stated = stated.changed(threshold=threshold)
    return _agreeing(stated, spec)


def with_configs_beside(own: ModelMetadata, path: Path, input_name: str, spec: InputSpec) -> ModelMetadata:
    """Add what the configs beside an ONNX file or above its `onnx/` folder say, if they are this model's."""
    for folder in path.absolute().parents[: 2 if path.parent.name == "onnx" else 1]:
        with suppress(InputError):
            config = metadata.read_json(folder / metadata.CONFIG)
            if input_name == "pixel_values" or "pretrained_cfg" in config:
                beside = _agreeing(metadata.stated_in(folder, config), spec)
                if beside.class_names or beside.unmatched or beside.options.model_dump(exclude_defaults=True):
                    first, second = (own, beside) if own.options.states_scale else (beside, own)
                    names = first.class_names or second.class_names
                    return first.changed(class_names=names, base=own.base, threshold=own.threshold)
    return own


def _parsed(text: str) -> Any:
    """JSON, or a Python literal as Ultralytics writes them. Neither can run code."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text)
    return text


def _shape(size: Any, spec: InputSpec) -> tuple[int, ...] | None:
    sides = [size] * 2 if isinstance(size, int) else size
    if not isinstance(sides, list | tuple) or not all(isinstance(side, int) for side in sides):
        return None
    channels = next((side for side in spec.dims or () if side in (1, 3)), 3)
    return {2: (channels, *sides), 3: tuple(sides), 4: tuple(sides[1:])}.get(len(sides))


def _agreeing(stated: ModelMetadata, spec: InputSpec) -> ModelMetadata:
    """The graph's own input comes before what is said about it."""
    dims = spec.dims or ()
    if len(dims) == 3:
        stated = stated.with_channels(next((side for side in (dims[0], dims[2]) if side in (1, 3)), None))
    if not (shape := stated.options.input_shape) or not dims:
        return stated
    channels, height, width = shape
    forms = (shape, (height, width, channels), (height, width), (channels * height * width,))
    return stated if any(map(spec.admits, forms)) else stated.without(*metadata.SIZE)
