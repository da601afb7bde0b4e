"""Branches and loops. Their functions are called now, on expressions, to record what the model will do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from strida.errors import ModelError
from strida.expr.expression import Expr, Operand
from strida.expr.promotion import as_expr, common_type
from strida.expr.recording import record
from strida.expr.trace import ARGUMENT, TracedBlock, TracedOp, check_visible, current_block, entered
from strida.ir.dtypes import BOOL
from strida.ir.sizes import Shape
from strida.ops.inference import AbstractValue, common_shape


def cond(pred: Operand, true_fn: Callable[[], Any], false_fn: Callable[[], Any]) -> Any:
    """What `true_fn` returns if the single value `pred` is true, else what `false_fn` does. Only that one runs.

    Both return one tensor, or a tuple or list of as many. They may differ in shape and in rank.
    """
    condition = _as_condition(pred)
    blocks = TracedBlock(current_block()), TracedBlock(current_block())
    returned = []
    for block, function in zip(blocks, (true_fn, false_fn), strict=True):
        with entered(block):
            returned.append(function())
    sides = [_as_list(values) for values in returned]
    if len(sides[0]) != len(sides[1]) or not sides[0]:
        raise ModelError(
            f"the branches must return as many tensors, at least one, not {len(sides[0])} and {len(sides[1])}"
        )
    dtypes = [common_type(*pair) for pair in zip(*sides, strict=True)]
    for block, values in zip(blocks, sides, strict=True):
        with entered(block):
            _finish(block, [as_expr(value, dtype) for value, dtype in zip(values, dtypes, strict=True)])
    pairs = zip(blocks[0].results, blocks[1].results, strict=True)
    abstracts = [AbstractValue(a.dtype, common_shape(a._abstract.shape, b._abstract.shape)) for a, b in pairs]
    traced = TracedOp("If", [condition], {"then_branch": blocks[0], "else_branch": blocks[1]})
    results = _record_like(traced, abstracts, blocks[0].results)
    return tuple(results) if isinstance(returned[0], tuple | list) else results[0]


def while_loop(
    cond_fn: Callable[..., Operand], body_fn: Callable[..., Any], loop_vars: Operand | Sequence[Operand]
) -> tuple[Expr, ...]:
    """Replaces the values by `body_fn(*values)` while `cond_fn(*values)` is true, and gives the last ones.

    A value keeps its type. If it changes a size, `body_fn` is called again with that size left open.
    """
    initial = [as_expr(value) for value in _as_list(loop_vars)]
    if not initial:
        raise ModelError("a loop needs at least one value to carry")
    shapes = starts = [x._abstract.shape for x in initial]
    while True:
        body = _trace(initial, shapes, lambda *values: _next_values(values, _as_list(body_fn(*values))))
        wider = list(map(_widened, starts, shapes, (x._abstract.shape for x in body.results)))
        if wider == shapes:
            break
        shapes = wider
    test = _trace(initial, shapes, lambda *values: [_as_condition(cond_fn(*values))])
    abstracts = [
        AbstractValue(x.dtype, common_shape(x._abstract.shape, shape)) for x, shape in zip(initial, shapes, strict=True)
    ]
    return tuple(_record_like(TracedOp("While", initial, {"cond": test, "body": body}), abstracts, initial))


def _as_list(values: Any) -> list[Any]:
    if values is None:
        raise ModelError("the function of a branch or loop must return its results, but it returned None")
    return list(values) if isinstance(values, tuple | list) else [values]


def _as_condition(value: Operand) -> Expr:
    x = as_expr(value, BOOL)
    shape = x._abstract.shape
    if any(isinstance(size, int) and size != 1 for size in shape or ()):
        raise ModelError(f"a condition is a single value, not the shape {list(x.shape)}; use any(), all() or where")
    return x if shape == () else x.reshape(())


def _finish(block: TracedBlock, results: Sequence[Expr]) -> None:
    for x in results:
        check_visible(x, block)
    block.results = results


def _record_like(traced: TracedOp, abstracts: Sequence[AbstractValue], models: Sequence[Expr]) -> list[Expr]:
    results = record(traced, abstracts)
    for x, model in zip(results, models, strict=True):
        x._layout = model.layout
    return results


def _trace(initial: Sequence[Expr], shapes: Sequence[Shape | None], function: Callable[..., list[Expr]]) -> TracedBlock:
    block = TracedBlock(current_block())
    with entered(block):
        abstracts = [AbstractValue(x.dtype, shape) for x, shape in zip(initial, shapes, strict=True)]
        block.arguments = _record_like(TracedOp(ARGUMENT), abstracts, initial)
        _finish(block, function(*block.arguments))
    return block


def _next_values(current: Sequence[Expr], returned: Sequence[Operand]) -> list[Expr]:
    if len(returned) != len(current):
        raise ModelError(f"the loop carries {len(current)} value(s), but its body returns {len(returned)}")
    for place, (old, new) in enumerate(zip(current, returned, strict=True)):
        if (dtype := common_type(old, new)) != old.dtype:
            raise ModelError(f"the loop's value {place} starts as {old.dtype}, but its body makes it {dtype}")
    return [as_expr(new, old.dtype) for old, new in zip(current, returned, strict=True)]


def _widened(start: Shape | None, assumed: Shape | None, returned: Shape | None) -> Shape | None:
    """`assumed`, with the sizes that the body changed left open. One that was opened before stays as it is."""
    common = common_shape(assumed, returned)
    if start is None or assumed is None or common is None:
        return None
    return tuple(new if size == first else size for first, size, new in zip(start, assumed, common, strict=True))
