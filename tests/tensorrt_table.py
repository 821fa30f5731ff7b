"""What TensorRT 10.1 takes, of the operators that exports use, after docs/operators.md in onnx/onnx-tensorrt."""

import pytest

REAL = "FLOAT FLOAT16"
OPERATORS = {
    "BOOL": "And Not Or Xor",
    REAL: """ArgMax Atan BatchNormalization Ceil Clip Conv ConvTranspose Cos CumSum Einsum Erf Exp Floor Gemm GridSample
        InstanceNormalization IsInf IsNaN LayerNormalization Log LogSoftmax MatMul MaxPool NonMaxSuppression Pow
        Reciprocal Resize RoiAlign Round Sigmoid Sin Softmax Sqrt Tanh""",
    f"{REAL} INT32 INT64": """Abs Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mod Mul Neg Pad Range
        ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceSum Relu ScatterElements ScatterND Sub TopK""",
    f"{REAL} INT32 INT64 BOOL": """Concat Constant ConstantOfShape Expand Flatten Gather GatherElements GatherND
        Identity Reshape Shape Slice Split Squeeze Tile Transpose Unsqueeze Where""",
    f"{REAL} INT32 INT64 BOOL UINT8": "Cast CastLike",
}
TYPES = {name: types.split() for types, names in OPERATORS.items() for name in names.split()}
MOST_TOP_K = 3839


def beyond_tensorrt(path):
    """Return what the file holds that the table does not list."""
    onnx = pytest.importorskip("onnx")
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info, *graph.output)}
    types |= {weight.name: weight.data_type for weight in graph.initializer}
    weights, found = {weight.name: weight for weight in graph.initializer}, set()
    for node in graph.node:
        data = node.output[0] if node.op_type in ("Constant", "ConstantOfShape", "Where") else node.input[0]
        given = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        if (kind := onnx.TensorProto.DataType.Name(types[data])) not in TYPES.get(node.op_type, ()):
            found.add(f"{node.op_type} on {kind}")
        if node.op_type == "Resize" and (given["mode"] == b"cubic" or given.get("antialias")):
            found.add("a cubic or antialiased Resize")
        if node.op_type == "ScatterND" and given.get("reduction", b"none") != b"none":
            found.add("ScatterND with a reduction")
        if node.op_type == "TopK":
            count = onnx.numpy_helper.to_array(weights[node.input[1]]).item() if node.input[1] in weights else 1
            if count > MOST_TOP_K or not given.get("sorted", 1):
                found.add("a large or unsorted TopK")
    return found
