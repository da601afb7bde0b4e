"""The values of tensors that decide shapes, worked out while lowering. An element is a number or a symbolic size."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from strida.errors import ModelError, index_error
from strida.ir import flow, guards
from strida.ir.dtypes import INT64, Array, DType, is_float, is_integer
from strida.ir.guards import NeedsValue
from strida.ir.primitives import Input, Raster, Reduce
from strida.ir.regions import Region
from strida.ir.sizes import Size, Sym, hint, maximum, minimum, symbols_in, varies_in_run
from strida.ir.tensor import Buffer, Iota, Map, Tensor, current_scope
from strida.ops.context import current
from strida.reference import value_of
from strida.reference.elementwise import FUNCTIONS, cast

SMALL = 64  # elements; anything larger is data, not a shape
_FROM_DATA = "it must know a value that is computed from data"
LARGEST_LOADED = 2**31 - 1
_DEEPEST_FORMULA = 32


def known_sizes(x: Tensor | Sequence[int] | int) -> list[Size]:
    """The elements of an integer tensor, or of an attribute that stands for one. They may be symbolic.

    Those that are computed from data are measured during the run.
    """
    if not isinstance(x, Tensor):
        return [int(item) for item in np.ravel(x)]
    x = x.cast(INT64) if is_float(x.dtype) else x
    try:
        items = _elements(x)
    except NeedsValue:
        if guards.is_cautious() or not _is_small(x.size):
            raise
        items = [_measured_element(x.buffer, position) for position in _positions(x.region)]
    return [item if isinstance(item, Sym) else int(item) for item in items]


def known_size(x: Tensor | int) -> Size:
    return _only(known_sizes(x))


def known_ints(x: Tensor | Sequence[int] | int) -> list[int]:
    """For axes, counts of outputs and the like, which a plan cannot leave open."""
    items = _elements(x.cast(INT64) if is_float(x.dtype) else x) if isinstance(x, Tensor) else np.ravel(x)
    return [guards.static(item) if isinstance(item, Sym) else int(item) for item in items]


def known_int(x: Tensor | int) -> int:
    return guards.static(_only(known_ints(x)))


def known_floats(x: Tensor | Sequence[float] | float) -> list[float]:
    """Each new value needs a new plan, so use this only for values that decide a shape."""
    return [float(_pinned(item)) for item in _elements(x)] if isinstance(x, Tensor) else np.ravel(x).tolist()


def known_bool(x: Tensor) -> bool:
    return bool(_only(known_ints(x)))


def measure(count: Tensor, most: Size | None = None) -> Size:
    """A count that the operator itself computes from data, such as a number of matches, as a size."""
    return known_size(count) if count.is_constant else flow.measure(count, 0, most)


def _only(items: Sequence[Size]) -> Size:
    if len(items) != 1:
        raise ModelError(f"expected a single value, not {len(items)}")
    return items[0]


def _elements(x: Tensor) -> list[Any]:
    if x.is_constant or x.is_empty:
        return [] if x.is_empty else value_of(x).ravel().tolist()
    known = current().known
    for buffer in _missing(x):
        known[buffer] = _compute(buffer)
    return _read(x)


def _missing(x: Tensor) -> list[Buffer]:
    """What must be worked out for `x`, operands first. Raises NeedsValue if any of it is real computation."""
    context = current()
    order: list[Buffer] = []
    seen: set[Buffer] = set()
    stack = [(x, False)]
    while stack:
        view, finished = stack.pop()
        buffer = view.buffer
        if finished:
            order.append(buffer)
            continue
        small = max(hint(view.size), 0 if buffer.constant else hint(buffer.size)) <= SMALL
        moves = varies_in_run(view.region.offset) and (guards.is_cautious() or not isinstance(buffer, Iota))
        if moves or not (small or context.first):
            raise NeedsValue(_FROM_DATA)
        if buffer in seen or buffer in context.known or buffer.constant:
            continue
        # A plan that depended on the floats that it computes with would fit no second call.
        readable = isinstance(buffer, Input) and (context.first or view is x or not is_float(buffer.dtype))
        if not (readable or isinstance(buffer, Map | Raster | Reduce)):
            raise NeedsValue(_FROM_DATA)
        seen.add(buffer)
        stack += [(view, True), *((operand, False) for operand in buffer.operands)]
    return order


def _is_small(size: Size) -> bool:
    return isinstance(size, int) and size <= SMALL


def _measured_element(buffer: Buffer, position: Size, depth: int = _DEEPEST_FORMULA) -> Any:
    """An element as a formula of integers that the run loads. Following the arithmetic back to where they first
    appear shows how sizes are related: that a slice from i to i + 1 is at most one long, say.
    """
    key, loaded = (current_scope(), buffer, guards.static(position)), current().loaded
    if key not in loaded:
        x = Tensor(buffer, Region((), (), position))
        try:
            loaded[key] = _formula(x, depth)
        except NeedsValue:
            if not is_integer(x.dtype):
                raise
            loaded[key] = size = flow.measure(x, 0 if x.dtype.kind == "u" and x.dtype.itemsize < 8 else None)
            guards.within(-LARGEST_LOADED * (x.dtype.kind == "i"), size)  # so that arithmetic on it cannot wrap
            guards.within(size, LARGEST_LOADED)
    return loaded[key]


def _formula(x: Tensor, depth: int) -> Any:
    buffer, position = x.buffer, guards.static(x.region.offset)
    try:
        return _elements(x)[0]
    except NeedsValue:
        if not depth or not _is_small(buffer.size):
            raise

    def element(source: Tensor, index: int) -> Any:
        place = _positions(source.region)[index]
        return place if isinstance(source.buffer, Iota) else _measured_element(source.buffer, place, depth - 1)

    if isinstance(buffer, Raster):
        parts = zip(buffer.operands, map(_positions, buffer.targets), strict=True)
        return next(element(source, places.index(position)) for source, places in parts if position in places)
    if not isinstance(buffer, Map) or buffer.op not in _FOLLOWED or any(y.dtype.itemsize < 4 for y in buffer.operands):
        raise NeedsValue(_FROM_DATA)
    args = [element(source, position) for source in buffer.operands]
    return _apply(buffer, buffer.op, [source.dtype for source in buffer.operands], *args)


def _positions(region: Region) -> list[Size]:
    positions = [region.offset]
    for size, stride in region.axes:
        positions = [start + index * stride for start in positions for index in range(guards.static(size))]
    return positions


def _fetch(buffer: Buffer, positions: Sequence[Size]) -> list[Any]:
    if isinstance(buffer, Iota):
        return list(positions)
    known = current().known
    if buffer not in known:
        known[buffer] = value_of(buffer.tensor).ravel()
    return list(known[buffer][[guards.static(position) for position in positions]].tolist())


def _read(x: Tensor) -> list[Any]:
    return _fetch(x.buffer, _positions(x.region))


def _compute(buffer: Buffer) -> Array:
    result = np.empty(guards.static(buffer.size), object)
    match buffer:
        case Input():
            return current().read_input(buffer)
        case Raster():
            for source, target in zip(buffer.operands, buffer.targets, strict=True):
                for position, item in zip(_positions(target), _read(source), strict=True):
                    result[guards.static(position)] = item
        case Reduce(operands=(source,)):
            items, dtypes = _read(source), [source.dtype] * 2
            length = len(items) // len(result)
            for row in range(len(result)):
                combine = functools.partial(_apply, buffer, buffer.op, dtypes)
                result[row] = functools.reduce(combine, items[row * length : (row + 1) * length])
        case Map(op="gather", operands=(source, offsets)):
            result[:] = _fetch(source.buffer, list(map(operator.add, _positions(source.region), _read(offsets))))
        case Map():
            for position, args in enumerate(zip(*map(_read, buffer.operands), strict=True)):
                result[position] = _apply(buffer, buffer.op, [x.dtype for x in buffer.operands], *args)
    return result


class _Ratio(NamedTuple):
    """A symbolic float. Exporters halve and round sizes in floats, which is exact for powers of two."""

    numerator: Size
    denominator: int


def _truncated(a: Size, b: Size) -> Size:
    if guards.equal(b, 0):
        return 0
    sign_a, sign_b = (1 if guards.within(0, size) else -1 for size in (a, b))
    return (a * sign_a) // (b * sign_b) * (sign_a * sign_b)


def _are_unrelated(a: Size, b: Size) -> bool:
    """As a picture's sides are. Either may then be the larger, and a guard would halve what a plan covers."""
    return isinstance(a, Sym) and isinstance(b, Sym) and symbols_in(a).isdisjoint(symbols_in(b))


_FOLLOWED = {"copy", "cast", "neg", "abs", "add", "sub", "mul", "div", "max", "min", "floor", "ceil"}
_ON_SIZES: dict[str, Callable[..., Any]] = {
    "neg": operator.neg,
    "abs": lambda a: guards.larger(a, -a),
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _truncated,
    "rem": lambda a, b: 0 if guards.equal(b, 0) else a - _truncated(a, b) * b,
    "max": lambda a, b: maximum([a, b]) if _are_unrelated(a, b) else guards.larger(a, b),
    "min": lambda a, b: minimum([a, b]) if _are_unrelated(a, b) else guards.smaller(a, b),
    "eq": guards.equal,
    "ne": lambda a, b: not guards.equal(a, b),
    "lt": guards.less,
    "le": guards.at_most,
}


def _apply(buffer: Buffer, op: str, dtypes: Sequence[DType], *args: Any) -> Any:
    if op == "copy":
        return args[0]
    if op == "where":
        return args[1] if args[0] else args[2]
    if op == "check_index":
        index, size, wrap = args
        if not (guards.within(-wrap, index) and guards.within(index + 1, size)):
            raise index_error(buffer.origin, index, size)
        return index + guards.if_negative(index, wrap)
    if any(isinstance(arg, Sym | _Ratio) for arg in args):
        result = _symbolic(op, dtypes[0], buffer.dtype, args)
        if result is not None:
            return result
    arrays = [np.array(_pinned(arg), dtype) for arg, dtype in zip(args, dtypes, strict=True)]
    if op == "bitcast":
        return arrays[0].view(buffer.dtype).item()
    with np.errstate(all="ignore"):
        value = arrays[0] if op == "cast" else FUNCTIONS[op](*arrays)
        return cast(np.asarray(value), buffer.dtype).item()


def _symbolic(op: str, source: DType, target: DType, args: Sequence[Any]) -> Any:
    """The result for any value of the symbols, or None if sizes cannot express it."""
    if source.itemsize < 4 or source.kind == "u":
        return None  # it could wrap
    if is_integer(source):
        if op != "cast":
            return _ON_SIZES[op](*args) if op in _ON_SIZES else None
        if target == np.bool_:
            return not guards.equal(args[0], 0)
        fits = target.kind in "if" and target.itemsize >= 4
        if not fits or not (guards.within(-(2**24), args[0]) and guards.within(args[0], 2**24)):
            return None
        return _Ratio(args[0], 1) if is_float(target) else args[0]
    if op == "div" and isinstance(args[1], float) and args[1] and (1 / args[1] * args[1] == 1):
        op, args = "mul", (args[0], 1 / args[1])
    largest = 2**65 if op in ("max", "min", "eq", "ne", "lt", "le") else 2**24  # comparing rounds nothing
    ratios = [ratio for arg in args if (ratio := _as_ratio(arg, largest)) is not None]
    match op, ratios if len(ratios) == len(args) else None:
        case "cast", [(a, m)] if target.kind in "if" and target.itemsize >= 4:
            return _Ratio(a, m) if is_float(target) else _truncated(a, m)
        case "floor" | "ceil", [(a, m)]:
            return _Ratio((a if op == "floor" else a + m - 1) // m, 1)
        case "mul", [(a, m), (b, n)]:
            return _Ratio(a * b, m * n)
        case "add" | "sub" | "max" | "min", [(a, m), (b, n)]:
            return _Ratio(_ON_SIZES[op](a * n, b * m), m * n)
        case "eq" | "ne" | "lt" | "le", [(a, m), (b, n)]:
            return _ON_SIZES[op](a * n, b * m)
    return None


def _as_ratio(value: float | _Ratio, largest: int) -> _Ratio | None:
    if isinstance(value, _Ratio):
        return value
    exact = Fraction(value) if abs(value) < largest else None
    return _Ratio(exact.numerator, exact.denominator) if exact is not None and exact.denominator <= 256 else None


def _pinned(value: Any) -> Any:
    if isinstance(value, _Ratio):
        return _pinned(value.numerator) / value.denominator
    if not isinstance(value, Sym):
        return value
    if not current().first and any(atom.kind == "value" for atom in symbols_in(value)):
        raise NeedsValue(_FROM_DATA)  # cheaper than a plan for every value of an input
    return guards.static(value)
