"""Views, copies, and operators that cut, join and pad."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from strida.formats.torch.emitter import Emitter, Operand, Size, Value, is_constant, product
from strida.formats.torch.rules import NotCovered, translates, views
from strida.ir.dtypes import INT64, DType

_END = 2**63 - 1
_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@views("alias", "detach", "contiguous", "to", "type_as", "lift_fresh", "resolve_conj", "resolve_neg", "prims:view_of")
@translates("clone", "_to_copy", "positive", "prims:convert_element_type", "prims:clone", "prims:device_put")
def same(g: Emitter, x: Value, *args: Any, **keywords: Any) -> Value:
    """Every result is cast to its type afterwards, and the compiler chooses layouts."""
    return x


@translates("copy")
def copy(g: Emitter, x: Value, source: Operand, non_blocking: bool = False) -> Value:
    content = g.cast(source, x.dtype)
    return content.reshape(x.sizes) if content.variable and content.rank > x.rank else content.expand(x.sizes)


@views("view", "reshape", "_unsafe_view")
@translates("prims:reshape")
def reshape(g: Emitter, x: Value, sizes: Sequence[Size] | DType) -> Value:
    if not isinstance(sizes, Sequence):
        return _reinterpreted(x, sizes)
    return x.reshape(sizes)


def _reinterpreted(x: Value, dtype: DType) -> Value:
    if dtype != x.dtype:
        raise NotCovered("as another element type")
    return x


@views("view_as", "reshape_as")
def reshape_as(g: Emitter, x: Value, other: Value) -> Value:
    return x.reshape(other.sizes)


@views("flatten", "ravel", "prims:collapse_view")
def flatten(g: Emitter, x: Value, start_dim: int = 0, end_dim: int = -1) -> Value:
    start, end, sizes = x.axis(start_dim), x.axis(end_dim) + 1, x.sizes
    return x.reshape([*sizes[:start], product(sizes[start:end]), *sizes[end:]])


@views("unflatten")
def unflatten(g: Emitter, x: Value, dim: int, parts: Sequence[Size]) -> Value:
    sizes = x.sizes
    return x.reshape([*sizes[: x.axis(dim)], *parts, *sizes[x.axis(dim) + 1 :]])


@views("prims:split_dim")
def split_axis(g: Emitter, x: Value, dim: int, outer: Size) -> Value:
    return unflatten(g, x, dim, [outer, x.size(dim) // outer])


@views("squeeze", "prims:squeeze")
def squeeze(g: Emitter, x: Value, dim: int | Sequence[int] | None = None) -> Value:
    dims = range(x.rank) if dim is None else [dim] if isinstance(dim, int) else dim
    return x.squeeze(*(x.axis(each) for each in dims if x.rank and x.shape[each] == 1))


@views("unsqueeze")
def unsqueeze(g: Emitter, x: Value, dim: int) -> Value:
    return x.unsqueeze(dim)


@views("permute", "prims:transpose")
def permute(g: Emitter, x: Value, dims: Sequence[int]) -> Value:
    return x.permute([x.axis(dim) for dim in dims])


@views("transpose", "swapaxes", "swapdims", "mT")
def transpose(g: Emitter, x: Value, first: int = -2, second: int = -1) -> Value:
    swaps = {x.axis(first): x.axis(second), x.axis(second): x.axis(first)}
    return x.permute([swaps.get(axis, axis) for axis in range(x.rank)])


@views("t", "numpy_T")
def reverse_axes(g: Emitter, x: Value) -> Value:
    return x.permute(range(x.rank)[::-1])


@views("movedim", "moveaxis")
def move_axes(g: Emitter, x: Value, source: int | list[int], destination: int | list[int]) -> Value:
    sources, places = (
        [x.axis(n) for n in ([dims] if isinstance(dims, int) else dims)] for dims in (source, destination)
    )
    moved, rest = dict(zip(places, sources, strict=True)), (axis for axis in range(x.rank) if axis not in sources)
    return x.permute([moved[place] if place in moved else next(rest) for place in range(x.rank)])


@views("expand", "broadcast_to")
def expand(g: Emitter, x: Value, sizes: Sequence[Size], implicit: bool = False) -> Value:
    return x.expand([1 if is_constant(size, -1) else size for size in sizes])


@views("expand_as")
def expand_as(g: Emitter, x: Value, other: Value) -> Value:
    return x.expand(other.sizes)


@views("prims:broadcast_in_dim")
def broadcast_in_axes(g: Emitter, x: Value, sizes: Sequence[Size], axes: Sequence[int]) -> Value:
    return x.unsqueeze(*(axis for axis in range(len(sizes)) if axis not in axes)).expand(sizes)


@views("slice")
def slice_(
    g: Emitter, x: Value, dim: int = 0, start: Size | None = None, end: Size | None = None, step: Size = 1
) -> Value:
    start, end = start or 0, _END if end is None else end
    is_whole = is_constant(start, 0) and is_constant(end, _END) and is_constant(step, 1)
    return x if is_whole else x.slice(dim, start, end, step)


@views("narrow")
def narrow(g: Emitter, x: Value, dim: int, start: Size, length: Size) -> Value:
    return x.slice(dim, start).slice(dim, 0, length)


@views("select")
def select(g: Emitter, x: Value, dim: int, index: Size) -> Value:
    return g.op("Gather", x, index, axis=dim)


@views("unbind")
def unbind(g: Emitter, x: Value, dim: int = 0) -> list[Value]:
    return [select(g, x, dim, index) for index in range(len(g.results))]


@views("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")
def split(g: Emitter, x: Value, sizes: Size | list[Size], dim: int = 0) -> list[Value]:
    if not isinstance(sizes, list):
        whole = len(g.results) - 1
        sizes = [*[sizes] * whole, x.size(dim) - sizes * whole]
    return g.multi("Split", len(sizes), x, sizes, axis=dim)


@views("chunk", "unsafe_chunk")
def chunk(g: Emitter, x: Value, chunks: int, dim: int = 0) -> list[Value]:
    return split(g, x, (x.size(dim) + (chunks - 1)) // chunks, dim)


@views("unfold")
def unfold(g: Emitter, x: Value, dim: int, size: Size, step: Size) -> Value:
    axis, starts = x.axis(dim), g.arange((x.size(dim) - size) // step + 1) * step
    windows = g.op("Gather", x, starts.unsqueeze(1) + g.arange(size), axis=axis)
    return windows.permute([*range(axis + 1), *range(axis + 2, x.rank + 1), axis + 1])


@views("diagonal")
def diagonal(g: Emitter, x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    rows, columns = x.axis(dim1), x.axis(dim2)
    others = [axis for axis in range(x.rank) if axis not in (rows, columns)]
    height, width = x.size(rows), x.size(columns)
    flat = x.permute([*others, rows, columns]).reshape([*map(x.size, others), height * width])
    length = g.op("Max", g.op("Min", height + min(offset, 0), width - max(offset, 0)), 0)
    return g.op("Gather", flat, g.arange(length) * (width + 1) + (offset if offset > 0 else width * -offset), axis=-1)


@views("as_strided", "prims:as_strided")
def as_strided(
    g: Emitter, x: Value, sizes: list[Size], strides: list[Size], storage_offset: Size | None = None
) -> Value:
    """Only of a tensor whose elements fill their memory, in some order of its axes."""
    assert x.variable
    shape, steps = x.variable.traced_shape, x.variable.traced_strides
    order = sorted(range(x.rank), key=lambda axis: -steps[axis])
    if any(
        shape[axis] > 1 and steps[axis] != product([shape[n] for n in order[place + 1 :]])
        for place, axis in enumerate(order)
    ):
        raise NotCovered("of a tensor with gaps")
    places = g.cast(0 if storage_offset is None else storage_offset - x.variable.traced_offset, INT64)
    for size, stride in zip(sizes, strides, strict=True):
        places = places.unsqueeze(-1) + g.arange(size) * stride
    return g.op("Gather", x.permute(order).reshape([-1]), places)


@translates("cat", "concat", "concatenate", "prims:cat")
def concatenate(g: Emitter, parts: Sequence[Value], dim: int = 0) -> Value:
    kept = [x.to(g.dtype) for x in parts if x.shape != (0,)]  # an empty vector may stand in for any shape
    return g.op("Concat", *kept, axis=dim) if kept else parts[0]


@translates("stack")
def stack(g: Emitter, parts: Sequence[Value], dim: int = 0) -> Value:
    return g.op("Concat", *(x.to(g.dtype).unsqueeze(dim) for x in parts), axis=dim)


@translates("repeat", "tile")
def repeat(g: Emitter, x: Value, counts: list[Size]) -> Value:
    return g.op("Tile", x.unsqueeze(*range(len(counts) - x.rank)), [1] * (x.rank - len(counts)) + counts)


@translates("repeat_interleave.self_int")
def repeat_each(g: Emitter, x: Value, count: Size, dim: int | None = None, output_size: Size | None = None) -> Value:
    sizes, axis = ([x.count], 0) if dim is None else (x.sizes, x.axis(dim))
    before, size, after = sizes[:axis], sizes[axis], sizes[axis + 1 :]
    repeated = x.reshape([*before, size, 1, *after]).expand([*before, size, count, *after])
    return repeated.reshape([*before, size * count, *after])


@translates("flip", "prims:rev")
def flip(g: Emitter, x: Value, dims: list[int]) -> Value:
    return g.op("Slice", x, [-1] * len(dims), [-_END] * len(dims), dims, [-1] * len(dims)) if dims and x.rank else x


@translates("roll")
def roll(g: Emitter, x: Value, shifts: list[Size], dims: Sequence[int] = ()) -> Value:
    y = x if dims else x.reshape([-1])
    for shift, dim in zip(shifts, dims or [0], strict=True):
        size = x.size(dim) if dims else x.count
        cut = -shift % max(size, 1) if isinstance(shift, int) and isinstance(size, int) else g.op("Mod", -shift, size)
        y = g.op("Concat", y.slice(dim, cut), y.slice(dim, 0, cut), axis=dim)
    return y if dims else y.reshape(x.sizes)


@translates("pad")
def pad(g: Emitter, x: Value, amounts: list[Size], mode: str = "constant", value: Operand | None = None) -> Value:
    if all(is_constant(amount, 0) for amount in amounts):
        return x
    rest: list[Size] = [0] * (x.rank - len(amounts) // 2)
    pads = rest + amounts[-2::-2] + rest + amounts[::-2]  # PyTorch lists pairs, from the last axis on
    return g.op("Pad", x, pads, None if value is None else g.cast(value, x.dtype), mode=_PAD_MODES[mode])


translates("constant_pad_nd")(lambda g, x, amounts, value=0: pad(g, x, amounts, "constant", value))
translates(*(f"reflection_pad{n}d" for n in (1, 2, 3)))(lambda g, x, amounts: pad(g, x, amounts, "reflect"))
translates(*(f"replication_pad{n}d" for n in (1, 2, 3)))(lambda g, x, amounts: pad(g, x, amounts, "replicate"))


@translates("pixel_shuffle")
def pixel_shuffle(g: Emitter, x: Value, factor: int) -> Value:
    if x.rank != 4:
        raise NotCovered
    return g.op("DepthToSpace", x, blocksize=factor, mode="CRD")


@translates("tril")
def lower_triangle(g: Emitter, x: Value, diagonal: Size = 0) -> Value:
    return g.op("Trilu", x, diagonal, upper=0)


@translates("triu")
def upper_triangle(g: Emitter, x: Value, diagonal: Size = 0) -> Value:
    return g.op("Trilu", x, diagonal, upper=1)
