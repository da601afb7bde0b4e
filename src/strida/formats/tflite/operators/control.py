"""Branches, loops, calls and resource variables.

A variable that a branch or loop assigns becomes one more of its results, since the model graph has no side effects.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from strida.errors import ModelError
from strida.formats.tflite.model import Tensor
from strida.formats.tflite.op import Op
from strida.formats.tflite.rules import translates
from strida.formats.tflite.translation import translate
from strida.formats.tflite.variables import handle_key
from strida.ir.dtypes import BOOL, DType
from strida.ir.graph import OWN_DOMAIN, Graph, TensorInfo
from strida.ir.graph_builder import GraphBuilder

Assigned = dict[str, str]  # the latest value of each variable that has changed
Branch = Callable[[GraphBuilder, Assigned], list[str]]


def close(builder: GraphBuilder, results: Iterable[str], dtypes: Iterable[DType | None]) -> Graph:
    """Ends a subgraph. Each output is a tensor of its own, as ONNX asks."""
    pairs = zip(results, dtypes, strict=True)
    builder.graph.outputs = [TensorInfo(builder.node("Identity", value), dtype) for value, dtype in pairs]
    return builder.graph


def _data(op: Op, values: Sequence[str]) -> list[str]:
    """Those of the operator's results that exist at run time: handles are resolved now."""
    if len(values) != len(op.operator.outputs):
        raise ModelError(f"{op.label} has {len(op.operator.outputs)} outputs, but its subgraph has {len(values)}")
    return [value for value, tensor in zip(values, op.operator.outputs, strict=True) if not tensor.is_resource]


def _with_handles(tensors: Sequence[Tensor], data: Iterable[str], handles: Sequence[str]) -> list[str]:
    """Undoes `_data`, taking each handle from its place in `handles`."""
    rest = iter(data)
    return [handle if tensor.is_resource else next(rest) for tensor, handle in zip(tensors, handles, strict=True)]


def _dtypes(op: Op, variables: Iterable[str]) -> list[DType | None]:
    own = [None if tensor.is_list else tensor.dtype for tensor in op.operator.outputs if not tensor.is_resource]
    return own + [op.scope.variables.initial[variable].dtype for variable in variables]


def _changed(op: Op, *afterwards: Assigned) -> list[str]:
    before = op.scope.assigned
    return sorted({name for after in afterwards for name, value in after.items() if value != before.get(name)})


def _current(assigned: Assigned, variables: Iterable[str]) -> list[str]:
    return [assigned.get(variable, variable) for variable in variables]


def _take_results(op: Op, results: list[str], variables: list[str], handles: Sequence[str]) -> list[str]:
    """Hands the last of a node's `results` to `variables`, and returns the operator's own."""
    op.scope.assigned.update(zip(variables, results[len(results) - len(variables) :], strict=True))
    return _with_handles(op.operator.outputs, results, handles)


def _branch(op: Op, condition: str, *branches: Branch) -> list[str]:
    builders = [op.builder.subgraph(name) for name in ("then", "else")]
    states = [dict(op.scope.assigned) for _ in branches]
    results = [branch(builder, state) for branch, builder, state in zip(branches, builders, states, strict=True)]
    variables = _changed(op, *states)
    dtypes = _dtypes(op, variables)
    then, otherwise = (
        close(builder, _data(op, values) + _current(state, variables), dtypes)
        for builder, values, state in zip(builders, results, states, strict=True)
    )
    if any(tensor.is_resource and a != b for tensor, a, b in zip(op.operator.outputs, *results, strict=True)):
        raise op.unsupported("choosing between variables at run time")
    outputs = op.builder.multi("If", len(dtypes), condition, then_branch=then, else_branch=otherwise) if dtypes else []
    return _take_results(op, outputs, variables, results[0])


def _call(op: Op, callee: int, arguments: list[str]) -> Branch:
    index = op.operator.callees[callee]
    return lambda builder, assigned: translate(op.scope.enter(index, builder, assigned), arguments)


@translates("IF")
def branch(op: Op) -> list[str]:
    condition, *arguments = map(op.stored, op.positions)
    return _branch(op, condition, _call(op, 0, arguments), _call(op, 1, arguments))


@translates("STABLEHLO_COMPOSITE")
def composite(op: Op) -> list[str]:
    """A named operator that brings its own definition."""
    return _call(op, 0, [op.stored(position) for position in op.positions])(op.builder, op.scope.assigned)


@translates("WHILE")
def loop(op: Op) -> list[str]:
    arguments = [op.stored(position) for position in op.positions]

    def trace(callee: int, variables: list[str]) -> tuple[GraphBuilder, list[str], Assigned]:
        """Translates the condition or the body, with `variables` carried along with the operands."""
        builder = op.builder.subgraph(("cond", "body")[callee])
        builder.graph.inputs = [TensorInfo(builder.names.fresh("carried"), dtype) for dtype in _dtypes(op, variables)]
        names = [info.name for info in builder.graph.inputs]
        before = op.scope.assigned | dict(zip(variables, names[len(names) - len(variables) :], strict=True))
        after = dict(before)
        results = _call(op, callee, _with_handles(op.operator.outputs, names, arguments))(builder, after)
        if callee == 0 and after != before:
            raise op.unsupported("a loop condition that assigns variables")
        return builder, results, after

    initial = _data(op, arguments)
    body, results, state = trace(1, [])
    if variables := _changed(op, state):  # only now is it known which ones the body assigns
        body, results, state = trace(1, variables)
    close(body, _data(op, results) + _current(state, variables), _dtypes(op, variables))
    cond, (going,), _ = trace(0, variables)
    close(cond, [cond.node("Reshape", going, np.zeros(0, np.int64))], [BOOL])
    initial += _current(op.scope.assigned, variables)
    outputs = op.builder.multi("While", len(initial), *initial, domain=OWN_DOMAIN, cond=cond.graph, body=body.graph)
    return _take_results(op, outputs, variables, arguments)


@translates("VAR_HANDLE")
def variable_handle(op: Op) -> str:
    return op.scope.variables.names[handle_key(op.options)]


def _variable(op: Op) -> str:
    if op.stored(0) not in op.scope.variables.names.values():
        raise op.unsupported("a variable whose handle does not come from VAR_HANDLE")
    return op.stored(0)


@translates("READ_VARIABLE")
def read_variable(op: Op) -> str:
    return op.scope.read(_variable(op), op.output)


@translates("ASSIGN_VARIABLE")
def assign_variable(op: Op) -> list[str]:
    op.scope.assign(_variable(op), op.stored(1), op.input(1))
    return []


@translates("CALL_ONCE")
def call_once(op: Op) -> list[str]:
    """Runs a subgraph that sets up variables before the first run."""
    if _adopt_initial_values(op):
        return []
    variables = op.scope.variables
    pending = variables.names[op.operator.callees[0]]
    variables.initial[pending] = np.array(True)
    _branch(op, op.scope.assigned.get(pending, pending), _call(op, 0, []), lambda builder, assigned: [])
    op.scope.assigned[pending] = op.node("Identity", np.array(False))
    return []


def _adopt_initial_values(op: Op) -> bool:
    """Where the subgraph only assigns constants, as is usual, they are simply the variables' initial values."""
    variables = op.scope.variables
    initial = variables.constants_of(op.operator.callees[0])
    if initial is None or any(variable in variables.initial for variable in initial):  # already in use
        return False
    variables.initial.update(initial)
    return True
