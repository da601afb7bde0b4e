"""The one inference of types, shapes and small integer values: it lowers a node on stand-ins, and reads them off.

A node that cannot be lowered before the run, for want of ranks or of values, has what ONNX's definition declares.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from strida.errors import StridaError
from strida.ir import build, flow
from strida.ir.dtypes import INT64, Array, DType
from strida.ir.graph import OPSET, Graph, Node, TensorInfo
from strida.ir.guards import NeedsValue
from strida.ir.primitives import Input
from strida.ir.sizes import (
    Atom,
    Shape,
    Size,
    Sym,
    evaluate,
    hint,
    maximum,
    minimum,
    product,
    symbol,
    symbols_in,
    total,
    varies_in_run,
)
from strida.ir.tensor import Tensor, constant, empty
from strida.ops import functions
from strida.ops.context import Context, NeedsHost
from strida.ops.known import SMALL
from strida.ops.lowering import Environment, GraphAnalysis, lower_node
from strida.ops.trials import MADE_UP, Substitute, Trial, Trials
from strida.reference import value_of

S = TypeVar("S")
T = TypeVar("T")

_HIGH_RANK = 6
_unnamed = itertools.count(1)


class AbstractValue(NamedTuple):
    """What is known about a tensor before anything runs."""

    dtype: DType
    shape: Shape | None  # None if even the number of axes depends on the run
    array: Array | None = None  # the content of a constant
    elements: Shape | None = None  # the content of a tensor that holds sizes

    def info(self, name: str) -> TensorInfo:
        return TensorInfo(name, self.dtype, map_sizes(lambda x: x if isinstance(x, int) else str(x), self.shape))


class _Finding(NamedTuple):
    """An AbstractValue whose unknown sizes have no names yet."""

    dtype: DType
    shape: tuple[Size | None, ...] | None
    array: Array | None = None

    def named(self) -> AbstractValue:
        shape = map_sizes(lambda size: open_size() if size is None else size, self.shape)
        return AbstractValue(self.dtype, shape, self.array)


_Lower: TypeAlias = Callable[[list[Tensor]], list[Tensor]]


def open_size(name: str | None = None, signed: bool = False) -> Sym:
    """The size called `name`, or a new one that is unrelated to all others. A `signed` one is any integer."""
    return symbol(name or f"size_{next(_unnamed)}", MADE_UP, "value" if signed else "size")


def map_sizes(function: Callable[[S], T], shape: Sequence[S] | None) -> tuple[T, ...] | None:
    return None if shape is None else tuple(map(function, shape))


def common_shape(a: Shape | None, b: Shape | None) -> Shape | None:
    """A shape that covers both."""
    return _Finding(INT64, agreed_sizes(a, b)).named().shape


def agreed_sizes(a: Sequence[Any] | None, b: Sequence[Any] | None) -> tuple[Any, ...] | None:
    """The sizes that two shapes share, with None for the others. It is None itself if they differ in rank."""
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(one if one == other else None for one, other in zip(a, b, strict=True))


def infer_node(
    op: str,
    operands: Sequence[AbstractValue | None],
    attributes: dict[str, Any],
    count: int = 1,
    shortest: int = 0,
    domain: str = "",
    opset: int = OPSET,
) -> list[AbstractValue]:
    """The `count` outputs of an ONNX operator, in all runs in which no open axis is shorter than `shortest`.

    A size that cannot be told from those of the operands is a new open one. Raises an error if no values of the open
    sizes were found that the operator accepts.
    """
    operands = [x and (x if _may_decide_shapes(x) else x._replace(array=None)) for x in operands]
    node = replace(_node(op, operands, attributes, count), domain=domain, opset=opset)
    key = _frozen([op, domain, opset, operands, [*attributes.items()], count, shortest])
    try:
        return [finding.named() for finding in _answer(_Question(key, node, operands, shortest))]
    except StridaError as error:
        raise type(error)(str(error).replace(node.label, op, 1)) from None


def as_declared(
    op: str, operands: Sequence[AbstractValue | None], attributes: dict[str, Any], count: int = 1
) -> list[AbstractValue]:
    """The types, ranks and fixed sizes in ONNX's definition of the operator, for a node that cannot be lowered."""
    return [finding.named() for finding in _declared(_node(op, operands, attributes, count), operands)]


def infer_graph(graph: Graph, arguments: Sequence[AbstractValue], shortest: int = 0) -> list[AbstractValue]:
    """`infer_node` for a whole graph, on arguments of known rank. Raises NeedsHost if it does not fit in one plan."""
    analysis = GraphAnalysis(graph)

    def state(name: str) -> Tensor:
        return _stand_in(graph.initializers[name].dtype, graph.initializers[name].shape)

    trials = _trials(lambda tensors: Environment(analysis, state).call(tensors), arguments, shortest)
    return [finding.named() for finding in _agreed(trials)]


def _node(op: str, operands: Sequence[AbstractValue | None], attributes: dict[str, Any], count: int) -> Node:
    inputs = [f"x{place}" if x else "" for place, x in enumerate(operands)]
    return Node(op, inputs, [f"y{place}" for place in range(count)], attributes)


@dataclass(frozen=True)
class _Question:
    key: Hashable
    node: Node = field(compare=False)
    operands: Sequence[AbstractValue | None] = field(compare=False)
    shortest: int = field(compare=False)


def _frozen(value: Any) -> tuple[Any, ...]:
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    # NumPy holds the default type equal to None, and types equal to their names.
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else (type(value), value)


def _may_decide_shapes(x: AbstractValue) -> bool:
    return x.array is not None and (x.array.size <= SMALL or (x.dtype == INT64 and x.array.size <= SMALL**2))


@functools.lru_cache(maxsize=4096)  # layers repeat
def _answer(question: _Question) -> list[_Finding]:
    node, operands = question.node, question.operands
    present = [x for x in operands if x is not None]

    def lower(tensors: list[Tensor]) -> list[Tensor]:
        remaining = iter(tensors)
        return lower_node(node, [x and next(remaining) for x in operands], _inline)[: len(node.outputs)]

    unranked = [place for place, x in enumerate(present) if x.shape is None]
    with contextlib.suppress(NeedsValue, NeedsHost):
        if not unranked:
            return _of_known_ranks(lower, present, question.shortest)
        if len(unranked) == 1 and (findings := _of_any_rank(lower, present, unranked[0], question.shortest)):
            return findings
    return _declared(node, operands)


def _declared(node: Node, operands: Sequence[AbstractValue | None]) -> list[_Finding]:
    named = zip(node.inputs, operands, strict=True)
    constants = {name: x.array for name, x in named if x and x.array is not None and _may_decide_shapes(x)}
    outputs = functions.declared_outputs(node, [x and x.info("") for x in operands], constants)
    return [
        _Finding(np.dtype(x.dtype), map_sizes(lambda size: size if isinstance(size, int) else None, x.shape))
        for x in map(outputs.__getitem__, node.outputs)
    ]


def _inline(function: Graph, arguments: Sequence[Tensor]) -> list[Tensor]:
    nothing: dict[str, Tensor] = {}
    return Environment(GraphAnalysis(function), nothing.__getitem__).call(arguments)


def _of_known_ranks(lower: _Lower, operands: Sequence[AbstractValue], shortest: int) -> list[_Finding]:
    # Arithmetic on floats is left to the compiler, which decides how it rounds.
    exact = all(x.array is None or x.dtype.kind in "ib" for x in operands)
    return _agreed(_trials(lower, operands, shortest), with_arrays=exact)


def _of_any_rank(lower: _Lower, operands: Sequence[AbstractValue], place: int, shortest: int) -> list[_Finding]:
    """What holds whichever rank the operand at `place` has. It is empty if the operator wants a certain one."""
    high = max(_HIGH_RANK, *(len(x.shape or ()) for x in operands))
    findings: list[_Finding] = []
    ranked = list(operands)
    for rank in (2, high + 1, 1, 3, 4, 0, high, 5):  # most results differ in rank between the first two
        ranked[place] = operands[place]._replace(shape=tuple(open_size(f"#{rank}.{axis}") for axis in range(rank)))
        with contextlib.suppress(StridaError):
            new = _of_known_ranks(lower, ranked, shortest)
            pairs = zip(findings or new, new, strict=True)
            findings = [_Finding(a.dtype, agreed_sizes(a.shape, b.shape)) for a, b in pairs]
        if all(x.shape is None for x in findings) if findings else rank > high:
            break

    def own(size: Size | None) -> Size | None:
        return None if size is None or any(atom.text[0] == "#" for atom in symbols_in(size)) else size

    return [x._replace(shape=map_sizes(own, x.shape)) for x in findings]


def _stand_in(dtype: DType, shape: Shape) -> Tensor:
    return Input(dtype, shape, (), "").tensor


def _no_values(buffer: Input) -> Array:
    raise NeedsValue("it must know a value that is computed from data")


def _trials(lower: _Lower, operands: Sequence[AbstractValue], shortest: int) -> Trials:
    def tensor(x: AbstractValue, substitute: Substitute) -> Tensor:
        shape = tuple(map(substitute, x.shape or ()))
        if x.elements is not None:
            return build.sizes_as_tensor(list(map(substitute, x.elements))).reshape(shape)
        if x.array is not None:
            return constant(x.array)
        return empty(shape, x.dtype) if 0 in shape else _stand_in(x.dtype, shape)

    def run(substitute: Substitute) -> list[Tensor]:
        with flow.measuring(), Context(_no_values, lambda: _stand_in(INT64, ())).active():
            return lower([tensor(x, substitute) for x in operands])

    axes = [size for x in operands for size in x.shape or ()]
    return Trials(run, axes, [size for x in operands for size in x.elements or ()], shortest)


def _agreed(trials: Trials, with_arrays: bool = False) -> list[_Finding]:
    """The results of the first trial, less whatever another contradicts."""
    first = trials.first()
    findings = [
        _Finding(x.dtype, tuple(map(_unless_measured, x.shape)), _content(x) if with_arrays else None)
        for x in first.results
    ]
    for other in trials.others(first):
        findings = [_confirmed(finding, x, other) for finding, x in zip(findings, other.results, strict=True)]

    def restored(size: Size | None) -> Size | None:
        return None if size is None else _restored(size, trials.sizes)

    return [x._replace(shape=map_sizes(restored, x.shape)) for x in findings]


def _unless_measured(size: Size) -> Size | None:
    return None if varies_in_run(size) else size


def _content(x: Tensor) -> Array | None:
    if x.is_constant and all(isinstance(size, int) for size in x.shape) and hint(x.size) <= SMALL:
        with contextlib.suppress(StridaError):  # an index may be out of range in a branch that is never taken
            return np.array(value_of(x))
    return None


def _confirmed(finding: _Finding, x: Tensor, trial: Trial) -> _Finding:
    if finding.shape is None or len(finding.shape) != x.rank:
        return _Finding(finding.dtype, None)

    def holds(size: Size | None, actual: Size) -> bool:
        return size is not None and not varies_in_run(actual) and evaluate(size, trial.values) == hint(actual)

    shape = tuple(size if holds(size, actual) else None for size, actual in zip(finding.shape, x.shape, strict=True))
    same = finding.array is not None and (array := _content(x)) is not None and np.array_equal(finding.array, array)
    return _Finding(finding.dtype, shape, finding.array if same else None)


def _restored(size: Size, originals: dict[str, Sym]) -> Size:
    """`size` in terms of the operands' own sizes."""

    def restored(atom: Atom) -> Size:
        if not atom.args:
            return originals[atom.text]
        args = [_restored(arg, originals) for arg in atom.args]
        return args[0] // args[1] if atom.kind == "floor" else (maximum if atom.kind == "max" else minimum)(args)

    if isinstance(size, int):
        return size
    return total(factor * product(map(restored, atoms)) for atoms, factor in size.terms.items())
