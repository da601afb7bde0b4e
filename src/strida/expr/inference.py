"""The type and shape of a new expression, found by lowering its operator on symbolic sizes.

Lowering answers its questions from the values that sizes have in one call, and here there is no call yet. So the
values are made up, changed when they cause a mismatch, and changed again to see which results depend on them.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from strida.errors import StridaError
from strida.ir import build, flow, guards
from strida.ir.dtypes import Array, DType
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
    terms_of,
    total,
)
from strida.ir.tensor import Tensor, constant
from strida.ops.context import Context

_MADE_UP = 2**6 * 3**2 * 5 * 7  # larger than any window, and divisible by the usual strides
_unnamed = itertools.count(1)

Lower: TypeAlias = Callable[[list[Tensor]], list[Tensor]]


class Sketch(NamedTuple):
    """What is known about a tensor before anything runs."""

    dtype: DType
    shape: Shape | None  # None if even the number of axes depends on the run
    array: Array | None = None  # the content of a constant
    elements: Shape | None = None  # the content of a tensor that holds sizes


def open_size(name: str | None = None) -> Sym:
    """The size called `name`, or a new one that is unrelated to all others."""
    return symbol(name or f"size_{next(_unnamed)}", _MADE_UP)


def common_shape(a: Shape | None, b: Shape | None) -> Shape | None:
    """A shape that covers both."""
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(one if one == other else open_size() for one, other in zip(a, b, strict=True))


def stand_in(dtype: DType, shape: Shape) -> Tensor:
    return Input(dtype, shape, (), "").tensor


def infer(lower: Lower, operands: Sequence[Sketch]) -> list[Sketch]:
    """The results of `lower`. It raises an error only if no values of the open sizes were found that avoid it."""
    operands = [x._replace(shape=(open_size(), open_size())) if x.shape is None else x for x in operands]
    trials = _Trials(lower, operands)
    values, results = trials.find_values()
    shapes = [list(x.shape) for x in results]
    # Most operators only pass a shape on, and that needs no second look.
    if trials.asked or not {x.shape for x in results} <= {x.shape for x in trials.tensors}:
        for changed in trials.small_variants(values):
            try:
                others = trials.run(changed)
            except StridaError:
                continue
            for shape, other in zip(shapes, others, strict=True):
                for axis, (size, actual) in enumerate(zip(shape, other.shape, strict=False)):
                    if evaluate(size, _MadeUp(changed)) != hint(actual):
                        shape[axis] = open_size()
    return [Sketch(x.dtype, tuple(map(trials.restore, shape))) for x, shape in zip(results, shapes, strict=True)]


class _MadeUp(dict[str, int]):
    def __missing__(self, name: str) -> int:
        return _MADE_UP


def _no_values(buffer: Input) -> Array:
    raise NeedsValue


class _Trials:
    """Lowers one operator again and again. Each open size, however derived, is a plain symbol that can be set."""

    def __init__(self, lower: Lower, operands: Sequence[Sketch]) -> None:
        self.lower, self.operands = lower, operands
        self.axes = {str(size): size for x in operands for size in x.shape or () if isinstance(size, Sym)}
        self.sizes = self.axes | {
            str(size): size for x in operands for size in x.elements or () if isinstance(size, Sym)
        }
        # Of the latest trial:
        self.tensors: list[Tensor] = []
        self.asked: dict[guards.Guard, None] = {}

    def run(self, values: Mapping[str, int]) -> list[Tensor]:
        def settable(size: Size) -> Size:
            if isinstance(size, int):
                return size
            value = values[str(size)]
            return symbol(str(size), value) if value > 1 else value

        def tensor(x: Sketch) -> Tensor:
            shape = tuple(map(settable, x.shape or ()))
            if x.elements is not None:
                return build.sizes_as_tensor(list(map(settable, x.elements))).reshape(shape)
            return stand_in(x.dtype, shape) if x.array is None else constant(x.array)

        with (
            guards.recording(cautious=True) as recording,
            flow.measuring(),
            Context(_no_values, lambda: constant(0)).active(),
        ):
            self.asked = recording.guards
            self.tensors = list(map(tensor, self.operands))
            return self.lower(self.tensors)

    def find_values(self) -> tuple[dict[str, int], list[Tensor]]:
        errors = []
        for values in self._candidates():
            try:
                results = self.run(values)
            except StridaError as error:
                errors.append(error)
                continue
            # A 1 would show in the results as a fixed size, so only those that are needed stay.
            for name in [name for name, value in values.items() if value == 1]:
                with contextlib.suppress(StridaError):
                    results = self.run(values | {name: _MADE_UP})
                    values[name] = _MADE_UP
            return values, results
        raise errors[0]

    def _candidates(self) -> Iterator[dict[str, int]]:
        """After each failure, values that change the answer to the last question that lowering asked."""
        values = {name: hint(size) or _MADE_UP for name, size in self.sizes.items()}
        yield values
        free = set(values)
        while change := next(filter(None, (_flip(guard, values, free) for guard in reversed(self.asked))), None):
            free -= change.keys()
            values = values | change
            yield values
        if values:
            yield dict.fromkeys(values, 1)

    def small_variants(self, values: dict[str, int]) -> Iterator[dict[str, int]]:
        """Results are stated for axes that are not empty, but a size that is only a bound or a count may be 0."""
        for name in values:
            yield from (values | {name: small} for small in ((1,) if name in self.axes else (1, 0)))

    def restore(self, size: Size) -> Size:
        """`size` in terms of the operands' own sizes."""

        def restored(atom: Atom) -> Size:
            args = list(map(self.restore, atom.args))
            if atom.kind == "floor":
                return args[0] // args[1]
            if args:
                return maximum(args) if atom.kind == "max" else minimum(args)
            return open_size() if atom.kind == "measured" else self.sizes.get(atom.text, open_size(atom.text))

        if isinstance(size, int):
            return size
        return total(factor * product(map(restored, atoms)) for atoms, factor in size.terms.items())


def _flip(guard: guards.Guard, values: dict[str, int], free: set[str]) -> dict[str, int] | None:
    """Positive values for some of the `free` symbols that break `guard`."""
    if guard.relation == "==":
        return None
    names = sorted(free & {atom.text for atom in symbols_in(guard.size)})
    divisors = [atom.args[1] for atoms in terms_of(guard.size) for atom in atoms if atom.kind == "floor"]
    for others, name in itertools.product(({}, dict.fromkeys(names, 1)), names):
        at_0, at_1 = (evaluate(guard.size, values | others | {name: value}) for value in (0, 1))
        target = 0 if guard.relation == "!=" else -1
        root = (target - at_0) // (at_1 - at_0 or 1)  # right if the guard is linear in this symbol
        for value in (root, values[name] * math.prod(map(hint, divisors))):
            if value > 0 and not guard.holds(values | others | {name: value}):
                return others | {name: value}
    return None
