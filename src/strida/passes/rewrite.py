"""The tools that rewrites share: replacing buffers, and looking through views at what made a tensor."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from strida.ir.primitives import in_order
from strida.ir.regions import compose
from strida.ir.tensor import Buffer, Constant, Map, Tensor, placed
from strida.reference import value_of

Rule = Callable[[Buffer], Tensor | None]


def rewrite(results: Sequence[Tensor], rule: Rule, uses: Counter[Buffer] | None = None) -> list[Tensor]:
    """Offers each buffer to `rule`, operands first. The rule may give a tensor with the same elements in order.

    Buffers are changed in place. If given, `uses` follows the replacements.
    """
    replaced: dict[Buffer, Tensor] = {}

    def updated(x: Tensor) -> Tensor:
        if (new := replaced.get(x.buffer)) is None:
            return x
        return Tensor(new.buffer, x.region._replace(offset=x.region.offset + new.region.offset))

    for buffer in in_order(x.buffer for x in results):
        if buffer.operands:
            buffer.operands = tuple(map(updated, buffer.operands))
        with placed(scope=buffer.scope, origin=buffer.origin):
            if (new := rule(buffer)) is not None:
                replaced[buffer] = new.dense()
                if uses is not None:
                    kept = replaced[buffer].buffer
                    uses[kept] += uses[buffer] - (kept in uses)
    return [updated(x) for x in results]


def count_uses(results: Sequence[Tensor]) -> Counter[Buffer]:
    uses = Counter(x.buffer for x in results)
    uses.update(x.buffer for buffer in in_order(uses) for x in buffer.operands)
    return uses


def made_by(x: Tensor, op: str) -> list[Tensor] | None:
    """If the elementwise `op` made `x`: its operands, arranged like `x`."""
    if not isinstance(x.buffer, Map) or x.buffer.op != op:
        return None
    operands = []
    for operand in x.buffer.operands:
        region = compose(x.region, operand.region)
        if region is None or (region := region.reshaped(x.shape)) is None:
            return None
        operands.append(Tensor(operand.buffer, region))
    return operands


def scalar_of(x: Tensor) -> Any:
    """The number that `x` repeats, if it is such a constant; else None."""
    if not x.buffer.constant or any(stride != 0 for stride in x.region.strides) or not isinstance(x.region.offset, int):
        return None
    if isinstance(x.buffer, Constant):
        return x.buffer.array.item(x.region.offset)
    return value_of(x.view([])).item()


def peak_of(x: Tensor) -> float:
    """The largest magnitude in a constant, or NaN if it holds one."""
    values = value_of(x.unbroadcast())
    return max(float(values.max()), -float(values.min()))


def is_whole(x: Tensor) -> bool:
    return x.region.is_whole(x.buffer.size)
