"""What ONNX's definitions say: which operators are functions of others, and which nodes are valid."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from strida.errors import ModelError, UnsupportedError
from strida.ir.dtypes import Array
from strida.ir.graph import Graph, Node, TensorInfo
from strida.ops.registry import host_step_of, lowering_of

if TYPE_CHECKING:
    from onnx.defs import OpSchema


def check_supported(graph: Graph) -> None:
    missing = {
        f"{node.domain + '.' if node.domain else ''}{node.op} (opset {node.opset})"
        for part in graph.walk()
        for node in part.nodes
        if not is_supported(node)
    }
    if missing:
        raise UnsupportedError(f"the model needs operators that Strida lacks: {', '.join(sorted(missing))}")


def is_supported(node: Node) -> bool:
    return bool(lowering_of(node) or host_step_of(node) or _schema(node))


def definition(node: Node) -> OpSchema | None:
    """What ONNX says of the node's operator, if it is one of ONNX's."""
    from onnx import defs

    return defs.get_schema(node.op, node.opset, node.domain) if defs.has(node.op, node.opset, node.domain) else None


def _schema(node: Node) -> OpSchema | None:
    """The node's definition, if that is a function."""
    schema: Any = definition(node)
    return schema if schema and (schema.has_function or schema.has_context_dependent_function) else None


def violation(node: Node, inputs: Sequence[TensorInfo | None]) -> str | None:
    """What is wrong with the node, by ONNX's own checks or by what its operator's function takes."""
    if definition(node) is None or node.subgraphs():
        operator = lowering_of(node) or host_step_of(node)
        return operator.misuse(node) if operator else None
    try:
        declared_outputs(node, inputs, {})
    except ModelError as error:
        return str(error)
    return None


def declared_outputs(
    node: Node, inputs: Sequence[TensorInfo | None], constants: Mapping[str, Array]
) -> dict[str, TensorInfo]:
    """What the operator's definition says of the node's outputs. Raises ModelError if the node breaks it."""
    import onnx

    from strida.proto.decoding import Decoder
    from strida.proto.encoding import Encoder, type_proto

    if (schema := definition(node)) is None:
        raise UnsupportedError(f"{node.label}: the types of its results cannot be told before the run")
    types = {name: type_proto(info) for name, info in zip(node.inputs, inputs, strict=True) if info}
    encoder = Encoder()
    contents = {name: encoder.weight(name, array) for name, array in constants.items()}
    try:
        found = onnx.shape_inference.infer_node_outputs(schema, encoder.node(node), types, contents)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, TypeError, ValueError) as error:
        raise ModelError(str(error).splitlines()[0]) from error
    return {name: Decoder({}).info(name, proto) for name, proto in found.items()}


def expand(node: Node, inputs: Sequence[TensorInfo | None]) -> Graph:
    """The body of a function operator, as a graph that takes the inputs which are present."""
    import onnx

    from strida.proto.decoding import Decoder, opsets_of
    from strida.proto.encoding import Encoder, type_proto

    schema: Any = _schema(node)
    call = Encoder().node(node)
    versions = schema.function_opset_versions or schema.context_dependent_function_opset_versions
    version = max((version for version in versions if version <= node.opset), default=min(versions))
    if schema.has_function:
        code = schema.get_function_with_opset_version(version)
    else:
        types = [(type_proto(info) if info else onnx.TypeProto()).SerializeToString() for info in inputs]
        code = schema.get_context_dependent_function_with_opset_version(version, call.SerializeToString(), types)
    if not code:
        raise UnsupportedError("ONNX gives no definition for these inputs and attributes")
    function = onnx.FunctionProto.FromString(code)

    values = {name: known.default_value for name, known in schema.attributes.items() if known.default_value.type}
    values |= {attribute.name: attribute for attribute in call.attribute}
    present = [name for name, info in zip(function.input, inputs, strict=False) if info]
    _bind(function.node, values, set(function.input) - set(present))
    decoder = Decoder({node.domain: node.opset} | opsets_of(function))
    body = Graph([TensorInfo(name) for name in present], nodes=[decoder.node(proto) for proto in function.node])
    # An output that the caller omits may be missing from the body; any tensor will do in its place.
    outputs = zip(function.output, node.outputs, strict=False)
    body.outputs = [TensorInfo(inner if outer else function.output[0]) for inner, outer in outputs]
    return body


def _bind(nodes: Any, values: dict[str, Any], omitted: set[str]) -> None:
    """Replaces references to the caller's attributes with their values."""
    for proto in nodes:
        proto.input[:] = ["" if name in omitted else name for name in proto.input]
        for attribute in list(proto.attribute):
            name, reference = attribute.name, attribute.ref_attr_name
            if reference in values:
                attribute.CopyFrom(values[reference])
                attribute.name = name
            elif reference:
                proto.attribute.remove(attribute)
            elif attribute.HasField("g"):
                _bind(attribute.g.node, values, omitted)
