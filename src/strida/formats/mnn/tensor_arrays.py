"""TensorFlow's tensor arrays and ONNX's sequences, which MNN treats alike. They become ONNX sequences.

Each operator's first input is a handle that says nothing, and its last is the array. A slot that has not been
written holds a scalar zero, which takes the shape of the other elements when it is read.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from strida.errors import ModelError
from strida.formats.mnn.emitter import Emitter
from strida.formats.mnn.registry import Op, translates
from strida.formats.mnn.schema import Layout
from strida.formats.mnn.values import Shape, TensorArray, Value, either
from strida.formats.mnn.weights import runtime_dtype
from strida.ir.dtypes import BOOL, INT32, INT64


def _array(op: Op) -> TensorArray:
    if not isinstance(array := op.inputs[-1], TensorArray):
        raise ModelError("its last input is not a tensor array")
    return array


def _position(g: Emitter, op: Op) -> Value:
    return g.cast(g.scalar(op.inputs[1]), INT64)


def _changed(g: Emitter, op: str, array: TensorArray, *inputs: Value, **attributes: int | None) -> TensorArray:
    """Adds a node that makes a sequence with the same kind of elements as `array`."""
    return replace(array, name=g.builder.node(op, *[x.name for x in inputs], **attributes), blank_length=None)


def _tensor(g: Emitter, op: str, array: TensorArray, shape: Shape | None, *inputs: Value, **attributes: int) -> Value:
    return g.opaque(op, [array, *inputs], [Value("", array.dtype, shape, array.layout)], **attributes)[0]


def _length(g: Emitter, array: TensorArray) -> Value:
    return array.blank_length or g.opaque("SequenceLength", [array], [Value("", INT64, ())])[0]


def _blank(g: Emitter, like: TensorArray, length: Value) -> TensorArray:
    zeros = g.node("Expand", np.zeros((), like.dtype), g.indices(length))
    return replace(_changed(g, "SplitToSequence", like, zeros, keepdims=0), blank_length=length)


def _ready_for(g: Emitter, array: TensorArray, element: Value) -> TensorArray:
    """`array`, described as it is once it holds `element`. The converter calls most arrays float, even of ints."""
    if array.blank_length and array.dtype != element.dtype:
        array = _blank(g, replace(array, dtype=element.dtype), array.blank_length)
    shape = either(array, element).shape if array.written else element.shape
    return replace(array, shape=shape, layout=element.layout, written=True)


def _repeat(
    g: Emitter, count: Value, carried: Sequence[Value], step: Callable[[Emitter, Value, list[Value]], list[Value]]
) -> list[Value]:
    """A loop. `step` takes the counter and the carried values, and gives their next ones, then any to be stacked."""
    inner = g.subgraph("body")
    counter, condition = inner.parameter(INT64), inner.parameter(BOOL)
    made = step(inner, counter, [inner.parameter(x.dtype, x) for x in carried])
    results = [*carried, *(replace(x, shape=None) for x in made[len(carried) :])]
    return g.opaque("Loop", [count, g.constant(True), *carried], results, body=inner.returning([condition, *made]))


def _stacked(g: Emitter, array: TensorArray, positions: Value, element_shape: Value) -> Value:
    def read(inner: Emitter, counter: Value, _: list[Value]) -> list[Value]:
        element = _tensor(inner, "SequenceAt", array, None, inner.node("Gather", positions, counter))
        return [inner.node("Expand", element, element_shape)]

    (rows,) = _repeat(g, g.node("Size", positions), [], read)
    return replace(g.reshape(rows, g.join(g.node("Shape", positions), element_shape)), layout=array.layout)


@translates("TensorArray", params="TensorArray")
def new_array(g: Emitter, op: Op) -> list[Value]:
    params = op.params
    shape = tuple(size if size >= 0 else None for size in params.element_shape.tolist()) or None
    layout, dtype = Layout(op.record.defaultDimentionFormat), runtime_dtype(params.T)
    like = TensorArray("", dtype, shape, layout, grows=bool(params.dynamic_size))
    return [_blank(g, like, g.cast(g.scalar(op.x), INT64))] * 2


@translates("TensorArraySize")
def size(g: Emitter, op: Op) -> Value:
    return replace(g.cast(g.reshape(_length(g, _array(op)), [1]), INT32), layout=_array(op).layout)


@translates("TensorArrayRead")
def read(g: Emitter, op: Op) -> Value:
    array = _array(op)
    if array.shape and len(fixed := [size for size in array.shape if isinstance(size, int)]) == array.rank:
        return g.node("Expand", _tensor(g, "SequenceAt", array, None, _position(g, op)), fixed)
    return _tensor(g, "SequenceAt", array, array.shape, _position(g, op))


@translates("TensorArrayInsert")
def insert(g: Emitter, op: Op) -> Value:
    array = _ready_for(g, _array(op), op.inputs[2])
    return _changed(g, "SequenceInsert", array, array, g.cast(op.inputs[2], array.dtype), _position(g, op))


@translates("TensorArrayErase")
def erase(g: Emitter, op: Op) -> Value:
    return _changed(g, "SequenceErase", _array(op), _array(op), _position(g, op))


@translates("TensorArrayWrite")
def write(g: Emitter, op: Op) -> Value:
    array, position = _ready_for(g, _array(op), op.inputs[2]), _position(g, op)

    def append_zero(inner: Emitter, _: Value, carried: list[Value]) -> list[Value]:
        return [_changed(inner, "SequenceInsert", array, carried[0], inner.constant(0, array.dtype))]

    extended: Value = array
    if array.grows:
        missing = g.node("Max", g.node("Sub", g.node("Add", position, 1), _length(g, array)), 0)
        (extended,) = _repeat(g, missing, [array], append_zero)
    rest = _changed(g, "SequenceErase", array, extended, position)
    return _changed(g, "SequenceInsert", array, rest, g.cast(op.inputs[2], array.dtype), position)


@translates("TensorArrayGather")
def gather(g: Emitter, op: Op) -> Value:
    array, positions = _array(op), g.indices(op.inputs[1])
    first = _tensor(g, "SequenceAt", array, array.shape, g.node("Gather", positions, np.array(0)))
    rows = _stacked(g, array, positions, g.node("Shape", first))
    return replace(rows, shape=None if array.shape is None else (*positions.sizes, *array.shape))


@translates("TensorArrayScatter")
def scatter(g: Emitter, op: Op) -> Value:
    old, positions, rows = _array(op), g.indices(op.inputs[1]), op.inputs[2]
    array = _ready_for(g, old, replace(rows, shape=None if rows.shape is None else rows.shape[1:]))
    length, element_shape = _length(g, old), g.node("Shape", rows, start=1)
    kept = _stacked(g, array, g.count_to(length), element_shape) if old.blank_length is None else None
    needed = g.node("Max", g.node("Add", g.node("ReduceMax", positions), 1), length)
    added = g.node("Sub", needed, length) if kept else needed
    zeros = g.node("Expand", np.zeros((), array.dtype), g.join(added, element_shape))
    places = g.node("Unsqueeze", positions, [1])
    merged = g.node("ScatterND", g.join(kept, zeros) if kept else zeros, places, g.cast(rows, array.dtype))
    return _changed(g, "SplitToSequence", array, merged, keepdims=0)


@translates("TensorArraySplit", params="TensorArray")
def split(g: Emitter, op: Op) -> Value:
    """A lone length holds for every part, and parts of length 1 may lose their axis."""
    x, lengths, axis, keeps_axis = op.inputs[1], op.inputs[2], op.params.axis, op.params.keepdims
    lengths = g.scalar(lengths) if lengths.shape == (1,) else lengths
    drops_axis = not keeps_axis and lengths.array is not None and lengths.numbers() == [1]
    shape = None
    if x.shape is not None:
        axis = range(x.rank)[axis]
        shape = (*x.shape[:axis], *([] if drops_axis else [None]), *x.shape[axis + 1 :])
    parts = TensorArray("", x.dtype, shape, x.layout, written=True, grows=_array(op).grows)
    if drops_axis:
        return _changed(g, "SplitToSequence", parts, x, axis=axis, keepdims=0)
    return _changed(g, "SplitToSequence", parts, x, g.cast(lengths, INT64), axis=axis)


@translates("TensorArrayConcat", params="TensorArray")
def concat(g: Emitter, op: Op) -> Value:
    array, axis, new_axis = _array(op), op.params.axis, op.params.new_axis
    shape = None
    if array.shape is not None:
        axis = range(array.rank + new_axis)[axis]
        shape = (*array.shape[:axis], None, *array.shape[axis + 1 - new_axis :])
    return _tensor(g, "ConcatFromSequence", array, shape, axis=axis, new_axis=new_axis)
