"""Moves out of a loop the products that are the same in every trip, with all that leads to them."""

from __future__ import annotations

from collections.abc import Sequence

from strida.ir.primitives import Loop, MatMul, Reduce, Variable, in_order
from strida.ir.sizes import varies_in_run
from strida.ir.tensor import Buffer, Map, Scope, Tensor


def hoist_invariants(results: Sequence[Tensor]) -> list[Tensor]:
    """Elementwise work alone stays, as it costs less fused into its reader than stored."""
    order = in_order(x.buffer for x in results)
    around: dict[Scope | None, Scope | None] = {x.body: x.scope for x in order if isinstance(x, Loop)}
    invariant: set[Buffer] = set()
    for buffer in order if around else ():
        if buffer.scope in around and _may_run_early(buffer):
            sources = [x.buffer for x in buffer.operands if not x.buffer.constant]
            if all(x in invariant if x.scope is buffer.scope else not isinstance(x, Variable) for x in sources):
                invariant.add(buffer)
    wanted: set[Buffer] = {buffer for buffer in invariant if isinstance(buffer, MatMul | Reduce)}
    for buffer in reversed(order) if wanted else ():
        if buffer in wanted:
            wanted.update(x.buffer for x in buffer.operands if x.buffer in invariant and x.buffer.scope is buffer.scope)
            buffer.scope = around[buffer.scope]
    return list(results)


def _may_run_early(buffer: Buffer) -> bool:
    """Even if there is no trip. So an index must not be checked yet, nor used unchecked."""
    sizes = (size for x in (buffer.tensor, *buffer.operands) for size in (*x.shape, *x.region.strides, x.region.offset))
    is_safe = isinstance(buffer, MatMul | Reduce) or (
        isinstance(buffer, Map) and buffer.op not in ("check_index", "gather")
    )
    return is_safe and not buffer.constant and not any(map(varies_in_run, sizes))
