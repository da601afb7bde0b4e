"""The running total of a reduction."""

from __future__ import annotations

from strida.codegen.kernel import elementwise
from strida.codegen.kernel.ir import Builder, Value
from strida.ir.build import identity_of
from strida.ir.dtypes import FLOAT32
from strida.ir.sizes import Size
from strida.ir.term import Term

_RUN = 256  # additions to one partial sum
_LEVELS = 3
_SHORT = 4 * _RUN  # so few additions need no partial sums


class Total:
    """Each addition to a large float32 sum loses the same low bits, so a long sum of similar values would drift.

    Such a sum is therefore a cascade, in which each level hands its partial sum on after a short run.
    """

    def __init__(self, k: Builder, reduce: Term, lanes: int, additions: Size) -> None:
        self.k, self.op = k, reduce.detail
        self.identity = k.value(identity_of(self.op, reduce.dtype), elementwise.value_type(reduce.dtype).wide(lanes))
        is_short = isinstance(additions, int) and additions <= _SHORT
        cascades = (self.op, reduce.dtype) == ("add", FLOAT32) and not is_short
        self.levels = [k.variable(self.identity) for _ in range(_LEVELS if cascades else 1)]
        self.count = k.variable(0) if cascades else None

    def add(self, value: Value, factor: Value | None = None) -> None:
        """Combines `value` with the total. With `factor`, it adds their product in one step."""
        k, old = self.k, self.levels[0].load()
        self.levels[0].store(elementwise.combine(self.op, old, value) if factor is None else k.fma(value, factor, old))
        if self.count is not None:
            self.count.store(count := self.count.load() + 1)
            self._carry(0, count)

    def _carry(self, level: int, count: Value) -> None:
        if level + 1 < len(self.levels):
            with self.k.when((count & _RUN ** (level + 1) - 1).eq(0)):
                self.levels[level + 1].store(self.levels[level + 1].load() + self.levels[level].load())
                self.levels[level].store(self.identity)
                self._carry(level + 1, count)

    def result(self) -> Value:
        return sum((level.load() for level in self.levels[1:]), self.levels[0].load())
