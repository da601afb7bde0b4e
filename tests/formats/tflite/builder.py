"""Writes small TFLite and Circle models: buffers, tensors, operators and subgraphs."""

import importlib

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from circle_schema.v0_10.circle.BuiltinOperator import BuiltinOperator
from circle_schema.v0_10.circle.BuiltinOptions import BuiltinOptions

_FIRST_VERSIONS = {"BROADCAST_TO": 2}


def table(kind, **fields):
    """An object of the schema, such as `table("AddOptions", fusedActivationFunction=1)`."""
    module = schema if hasattr(schema, kind) else importlib.import_module(f"circle_schema.v0_10.circle.{kind}")
    made = getattr(module, f"{kind}T")()
    assert set(fields) <= set(vars(made))
    vars(made).update(fields)
    return made


def options(kind, **fields):
    return table(f"{kind}Options", **fields)


def scaled(scale, zero_point=0, axis=0):
    """Quantisation parameters: one scale, or one per index along `axis`."""
    scale = np.atleast_1d(np.float32(scale))
    zero_point = np.broadcast_to(np.int64(zero_point), scale.shape).copy()
    return table("QuantizationParameters", scale=scale, zeroPoint=zero_point, quantizedDimension=axis)


def _packed_strings(array):
    texts = [text.encode() for text in array.flat]
    bounds = np.cumsum([4 * (len(texts) + 2), *map(len, texts)])
    return np.int32([len(texts), *bounds]).tobytes() + b"".join(texts)


class SubgraphBuilder:
    """Tensors are referred to by their index. A size of -1 is open."""

    def __init__(self, model):
        self.model, self.index = model, len(model.table.subgraphs)
        self.table = table("SubGraph", tensors=[], inputs=[], outputs=[], operators=[])
        model.table.subgraphs.append(self.table)

    def tensor(self, shape=(), dtype="float32", name=None, **fields):
        """`dtype` is a name or the schema's number."""
        tensors = self.table.tensors
        tensors.append(table("Tensor", name=name or f"t{self.index}_{len(tensors)}", **fields))
        tensors[-1].type = dtype if isinstance(dtype, int) else getattr(schema.TensorType, str(dtype).upper())
        self.resize(len(tensors) - 1, shape)
        return len(tensors) - 1

    def resize(self, index, shape):
        tensor = self.table.tensors[index]
        tensor.shape = [abs(size) for size in shape]
        tensor.shapeSignature = list(shape) if -1 in shape else None

    def input(self, *args, **fields):
        self.table.inputs.append(self.tensor(*args, **fields))
        return self.table.inputs[-1]

    def constant(self, value, shape=None, dtype=None, **fields):
        """Python numbers become 32-bit. Packed data needs the `shape` and `dtype` that it stands for."""
        array = np.asarray(value)
        if not isinstance(value, np.ndarray | np.generic) and array.dtype.itemsize == 8:
            array = array.astype("float32" if array.dtype.kind == "f" and array.size else "int32")
        buffers = self.model.table.buffers
        data, dtype = (_packed_strings(array), "string") if array.dtype.kind in "OU" else (array.tobytes(), dtype)
        buffers.append(table("Buffer", data=np.frombuffer(data, np.uint8)))
        shape = array.shape if shape is None else shape
        return self.tensor(shape, dtype or array.dtype, buffer=len(buffers) - 1, **fields)

    def operator(self, name, inputs, outputs, settings=None, **fields):
        """`settings` is an options table, or the bytes of a custom operator's."""
        operator = table("Operator", opcodeIndex=self.model.code(name), inputs=inputs, outputs=outputs, **fields)
        kind = type(settings).__name__.removesuffix("T")
        if isinstance(settings, bytes | bytearray):
            operator.customOptions = list(settings)
        elif hasattr(BuiltinOptions, kind):
            operator.builtinOptionsType, operator.builtinOptions = getattr(BuiltinOptions, kind), settings
        elif settings:
            operator.builtinOptions2Type, operator.builtinOptions2 = getattr(schema.BuiltinOptions2, kind), settings
        self.table.operators.append(operator)

    def apply(self, operator, inputs, settings=None, shape=(), dtype="float32", **fields):
        """Adds an operator with one new output, and returns that."""
        output = self.tensor(shape, dtype, **fields)
        self.operator(operator, inputs, [output], settings)
        return output

    def returns(self, *outputs):
        self.table.outputs = list(outputs)
        return self.index


class ModelBuilder:
    def __init__(self, circle=False):
        self.circle = circle
        self.table = table("Model", version=3, operatorCodes=[], subgraphs=[], buffers=[table("Buffer")])
        self.main = self.subgraph()

    def subgraph(self):
        return SubgraphBuilder(self)

    def code(self, name):
        number = getattr(BuiltinOperator, name, BuiltinOperator.CUSTOM)
        custom = name if number == BuiltinOperator.CUSTOM else None
        code = table("OperatorCode", builtinCode=number, deprecatedBuiltinCode=min(number, 127), customCode=custom)
        code.version = _FIRST_VERSIONS.get(name, 1)
        self.table.operatorCodes.append(code)
        return len(self.table.operatorCodes) - 1

    def signature(self, key, subgraph, inputs, outputs):
        inputs, outputs = (
            [table("TensorMap", name=name, tensorIndex=index) for name, index in side.items()]
            for side in (inputs, outputs)
        )
        entry = table("SignatureDef", signatureKey=key, subgraphIndex=subgraph.index, inputs=inputs, outputs=outputs)
        self.table.signatureDefs = [*(self.table.signatureDefs or []), entry]

    def to_bytes(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.table.Pack(builder), b"CIR0" if self.circle else b"TFL3")
        return bytes(builder.Output())
