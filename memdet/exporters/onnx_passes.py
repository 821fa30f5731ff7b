"""Changes to a traced ONNX graph. Importing this needs onnxscript."""

from typing import Any

import numpy as np
from onnxscript import ir

PRODUCTS = {"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"}  # nearly all of the work and the weights
FP32 = ir.DataType.FLOAT
FP16 = ir.DataType.FLOAT16
CUBIC_REACH = 2  # a cubic kernel is zero beyond so many cells


class _Nodes:
    """Adds nodes to a graph, in front of one that is there. Python's numbers become constants."""

    def __init__(self, graph: Any, before: Any, name: str) -> None:
        self._graph = graph
        self._before = before
        self._name = name
        self._count = 0

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> Any:
        node = ir.node(operator, [self._value(given) for given in inputs], attributes)
        self._count += 1
        node.outputs[0].name = f"{self._name}_{self._count}"
        self._graph.insert_before(self._before, node)
        return node.outputs[0]

    def _value(self, given: Any) -> Any:
        if isinstance(given, ir.Value):
            return given
        dtype = np.float32 if isinstance(given, float) else np.int64
        return self("Constant", value=ir.tensor(np.array(given, dtype)))


def pad_first(graph: Any, multiple: int) -> None:
    """Cut or pad `image` to the largest `size`, rounded up. torch.export traces no shape that a value sets."""
    padded, size = graph.inputs
    image = ir.Value(name="image", type=padded.type, shape=ir.Shape([padded.shape[0], 3, "height", "width"]))
    add = _Nodes(graph, graph[0], "padding")
    if len(size.shape) == 2:  # a batch
        size = add("ReduceMax", size, [0], keepdims=0)
    to_next_multiple = add("Mod", add("Neg", size), multiple)
    wanted = add("Add", size, to_next_multiple)
    growth = add("Sub", wanted, add("Shape", image, start=2))  # a negative one cuts
    pads = add("Concat", [0] * 6, growth, axis=0)  # before each of the four axes, and then after each
    result = add("Pad", image, pads)
    ir.convenience.replace_all_uses_with(padded, result)
    graph.inputs[0] = image


def keep_to_tensorrt(graph: Any) -> None:
    """Rewrite what TensorRT's table lacks: docs/operators.md in onnx/onnx-tensorrt, as of release 10.1."""
    _widen_image(graph)
    for node in list(graph):
        if node.op_type == "Equal" and any(value.dtype == ir.DataType.BOOL for value in node.inputs):
            _compare_as_integers(graph, node)
        elif _is_cubic_resize(node):
            _resize_by_matrices(graph, node)


def _widen_image(graph: Any) -> None:
    """Only Cast takes uint8 there: neither Pad nor even Shape does."""
    image = graph.inputs[0]
    users = [use for use in image.uses() if use.node.op_type in ("Cast", "Pad", "Shape")]
    widened = _Nodes(graph, graph[0], "image_fp32")("Cast", image, to=int(ir.DataType.FLOAT))
    for user, index in users:
        user.replace_input_with(index, widened)


def _compare_as_integers(graph: Any, node: Any) -> None:
    add = _Nodes(graph, node, f"{node.outputs[0].name}_operand")
    for index, value in enumerate(node.inputs):
        node.replace_input_with(index, add("Cast", value, to=int(ir.DataType.INT32)))


def _is_cubic_resize(node: Any) -> bool:
    """Say whether this is torch's `interpolate(x, size, mode="bicubic")`, as position tables are resized."""
    if node.op_type != "Resize" or len(node.inputs) < 4:
        return False
    given = {name: attribute.value for name, attribute in node.attributes.items()}
    is_centred = given.get("coordinate_transformation_mode", "half_pixel").endswith("half_pixel")
    return given.get("mode") == "cubic" and is_centred and not given.get("antialias")


def _resize_by_matrices(graph: Any, node: Any) -> None:
    """Each axis of a (B, C, H, W) input is multiplied by the kernel's weights."""
    resized, _, _, sizes = node.inputs
    add = _Nodes(graph, node, f"{node.outputs[0].name}_cubic")
    for axis in (3, 2):
        old = add("Gather", add("Shape", resized), axis)  # the axis's length before and after
        new = add("Gather", sizes, axis)
        cells = add("Range", -CUBIC_REACH, add("Add", old, CUBIC_REACH), 1)
        inside = add("Min", add("Max", cells, 0), add("Sub", old, 1))  # beyond an edge, the edge's cell repeats
        extended = add("Gather", resized, inside, axis=axis)
        weights = _cubic_weights(add, cells, old, new)
        if axis == 2:
            resized = add("MatMul", weights, extended)
        else:
            resized = add("MatMul", extended, add("Transpose", weights))
    ir.convenience.replace_all_uses_with(node.outputs[0], resized)
    graph.remove(node, safe=True)


def _cubic_weights(add: _Nodes, cells: Any, old: Any, new: Any) -> Any:
    """Return each of the `cells`' share in each new cell, (new, cells), by Keys' kernel with torch's a = -0.75."""

    def real(whole: Any) -> Any:
        return add("Cast", whole, to=int(ir.DataType.FLOAT))

    def polynomial(x: Any, *coefficients: float) -> Any:
        total: Any = coefficients[0]
        for coefficient in coefficients[1:]:
            total = add("Add", add("Mul", total, x), coefficient)
        return total

    centres = add("Add", real(add("Range", 0, new, 1)), 0.5)
    positions = add("Sub", add("Mul", centres, add("Div", real(old), real(new))), 0.5)
    distances = add("Abs", add("Sub", add("Unsqueeze", positions, [1]), real(cells)))
    distances = add("Min", distances, float(CUBIC_REACH))
    a = -0.75
    near = polynomial(distances, a + 2, -(a + 3), 0.0, 1.0)
    far = polynomial(distances, a, -5 * a, 8 * a, -4 * a)
    return add("Where", add("Less", distances, 1.0), near, far)


def multiply_in_fp16(graph: Any) -> None:
    """Store and run the PRODUCTS in fp16, as autocast does. Norms, sums and box arithmetic stay in fp32.

    onnxruntime's converter rounds every value to fp16, even between two nodes that it is told to leave in fp32.
    """
    for weight in graph.initializers.values():
        if weight.dtype == FP32 and all(use.node.op_type in PRODUCTS for use in weight.uses()):
            weight.const_value = ir.tensor(weight.const_value.numpy().astype(np.float16))
            weight.dtype = FP16
    for node in list(graph):
        if node.op_type in PRODUCTS:
            _run_in_fp16(graph, node)


def _run_in_fp16(graph: Any, node: Any) -> None:
    """Cast a node's inputs to fp16, and its output back to fp32."""
    (output,) = node.outputs
    for index, value in enumerate(node.inputs):
        if value is None:  # an optional input, such as a bias
            continue
        is_fp16_weight = value.const_value is not None and value.dtype == FP16
        if not is_fp16_weight:
            narrowed = _cast(value, FP16, f"{output.name}_input_{index}")
            graph.insert_before(node, narrowed)
            node.replace_input_with(index, narrowed.outputs[0])

    users = list(output.uses())  # before the cast becomes one
    widened = _cast(output, FP32, f"{output.name}_fp32")
    graph.insert_after(node, widened)
    for user, index in users:
        user.replace_input_with(index, widened.outputs[0])
    output.dtype = FP16


def _cast(value: Any, dtype: Any, name: str) -> Any:
    return ir.node("Cast", [value], {"to": int(dtype)}, outputs=[ir.Value(name=name, type=ir.TensorType(dtype))])
