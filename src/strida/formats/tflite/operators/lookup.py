"""Hash tables. A table is filled once and never changes, so its content is a constant wherever it is read."""

from __future__ import annotations

import numpy as np

from strida.errors import ModelError
from strida.formats.tflite.model import Operator, Tensor
from strida.formats.tflite.op import Op, Value, ints
from strida.formats.tflite.rules import translates
from strida.ir.dtypes import INT64, STRING, Array

_MOST_KEYS = 2**31 - 1  # of a table whose length is open
_LABEL_ENCODER_OPSET = 2  # the first in which keys and values are listed apart


def _handle(table: Operator) -> str:
    return f"table {table.options.TableId()}"


@translates("HASHTABLE")
def table_handle(op: Op) -> str:
    return _handle(op.operator)


@translates("HASHTABLE_IMPORT")
def import_table(op: Op) -> list[str]:
    return []  # `_content` finds it


def _content(op: Op) -> tuple[Array, Array] | None:
    """The sorted keys and their values. As in LiteRT, only the first import and a key's first entry count."""
    for subgraph in op.scope.model.subgraphs:
        handles = {step.outputs[0]: _handle(step) for step in subgraph.operators if step.name == "HASHTABLE"}
        for step in subgraph.operators:
            match step.name, step.inputs:
                case "HASHTABLE_IMPORT", [Tensor() as table, Tensor(data=keys), Tensor(data=values)]:
                    if handles.get(table) != op.stored(0):
                        continue
                    if keys is None or values is None:
                        raise op.unsupported("a table whose keys or values are computed")
                    if keys.shape != values.shape:
                        raise ModelError(f"{op.label} reads a table of {keys.size} keys and {values.size} values")
                    keys, first = np.unique(keys, return_index=True)
                    return keys, values.ravel()[first]
    return None


@translates("HASHTABLE_SIZE")
def table_size(op: Op) -> str:
    content = _content(op)
    return op.node("Identity", ints(len(content[0]) if content else 0))


@translates("HASHTABLE_FIND")
def find(op: Op) -> str:
    if (content := _content(op)) is None:
        raise ModelError(f"{op.label} reads a table that nothing fills")
    (keys, values), wanted = content, op.stored(1)
    if keys.size == 0:
        rows = op.node("Expand", np.array(-1, INT64), op.sizes(wanted))
    elif keys.dtype == STRING:
        table = {"keys_strings": keys.tolist(), "values_int64s": list(range(len(keys))), "default_int64": -1}
        rows = op.node("LabelEncoder", wanted, domain="ai.onnx.ml", **table)
        op.builder.graph.nodes[-1].opset = _LABEL_ENCODER_OPSET
    else:
        rows = _search(op, op.builder.constant(keys), len(keys), wanted)
    default = op.input(2).data
    if default is not None:
        return op.node("Gather", np.append(values, default.ravel()[:1]), rows)
    return op.node("Gather", op.node("Concat", values, op.slice(op.reshape(op.stored(2), -1), 0, 0, 1), axis=0), rows)


@translates("HASHTABLE_LOOKUP")
def lookup(op: Op) -> list[str]:
    """The table is two operands, of sorted keys and their rows. A missing key gives zeros or the empty string."""
    rows = _search(op, op.stored(1), op.input(1).shape[0] or _MOST_KEYS, op.stored(0))
    values, dtype = op.stored(2), op.output.dtype
    blank = op.node("Expand", np.array("" if dtype == STRING else 0, dtype), op.vector(1, op.sizes(values, 1)))
    hits = op.cast(op.node("GreaterOrEqual", rows, ints(0)), op.operator.outputs[1].dtype)
    return [op.node("Gather", op.node("Concat", values, blank, axis=0), rows), hits]


def _search(op: Op, keys: str, most: int, wanted: str) -> str:
    """The position of each integer among at `most` sorted keys, or -1: a binary search, a bit at a time."""
    last = op.reshape(op.node("Sub", op.size(keys, 0), ints(1)))
    found: Value = np.array(0, INT64)
    for bit in reversed(range(most.bit_length())):
        further = op.node("Min", op.node("Add", found, np.array(1 << bit, INT64)), last)
        found = op.node("Where", op.node("LessOrEqual", op.node("Gather", keys, further), wanted), further, found)
    return op.node("Where", op.node("Equal", op.node("Gather", keys, found), wanted), found, np.array(-1, INT64))
