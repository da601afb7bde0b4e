"""NumPy-like functions that build primitives. They check shapes, choose layouts and deal with empty tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from strida.errors import LimitError, ModelError
from strida.ir.dtypes import BOOL, FLOAT32, INT32, INT64, DType, highest, is_float, is_integer, lowest
from strida.ir.guards import expect_some, is_zero, match, static, within
from strida.ir.primitives import Combine, Conv, MatMul, Pool, Raster, Reduce, Scan, Sort, Update, Variable, Window
from strida.ir.regions import Region, compose
from strida.ir.sizes import Size, product, running_totals, total
from strida.ir.tensor import (
    IOTA,
    Derivative,
    Iota,
    Map,
    Operand,
    Tensor,
    apply,
    as_tensor,
    broadcast_shape,
    compact_map,
    empty,
    move_unrounded,
    preferred_order,
    raw_map,
    restored,
)
from strida.limits import MAX_REDUCED


def full(shape: Sequence[Size], value: Operand, dtype: DType) -> Tensor:
    return as_tensor(value, dtype).broadcast(shape)


def arange(count: Size, start: Size = 0, step: Size = 1) -> Tensor:
    return Tensor(IOTA, Region.of([(count, step)], start))


def coordinates(shape: Sequence[Size], axis: int) -> Tensor:
    """Each element's index along `axis`."""
    return Tensor(IOTA, Region.of([(size, int(i == axis % len(shape))) for i, size in enumerate(shape)]))


def sizes_as_tensor(sizes: Sequence[Size]) -> Tensor:
    return concat([arange(1, size) for size in sizes], 0) if sizes else empty((0,), INT64)


def before_reshape(x: Tensor) -> Tensor:
    """The elements of `x` in order, but where they lay before a reshape had to copy them. The shape may differ."""
    if not isinstance(x.buffer, Map) or x.buffer.op != "copy" or x.buffer.constant or x.is_empty:
        return x
    (source,) = x.buffer.operands
    if isinstance(source.buffer, Variable):  # it may have changed since
        return x
    region = source.region if x.region.is_whole(x.buffer.size) else compose(x.region, source.region)
    return Tensor(source.buffer, region) if region else x


def where(condition: Tensor, a: Operand, b: Operand) -> Tensor:
    """At least one of `a` and `b` is a tensor."""
    dtypes = {x.dtype for x in (a, b) if isinstance(x, Tensor)}
    if len(dtypes) != 1 or condition.dtype != BOOL:
        raise ModelError(f"needs a boolean and two values of one type, not {condition.dtype} and {list(dtypes)}")
    (dtype,) = dtypes
    return compact_map("where", dtype, [condition, as_tensor(a, dtype), as_tensor(b, dtype)])


def clip(x: Tensor, low: Operand, high: Operand) -> Tensor:
    return apply("min", apply("max", x, low), high)


def dequantize(codes: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """`(codes - zero) * scale` in float32, for codes and zero points of one integer type."""
    return compact_map("dequantize", FLOAT32, [codes, scale.cast(FLOAT32), zero])


def identity_of(op: Combine, dtype: DType) -> float:
    """What combining no elements gives."""
    return {"add": 0, "mul": 1, "max": lowest(dtype), "min": highest(dtype)}[op]


def reduce(op: Combine, x: Tensor, axes: Sequence[int], keep: bool = True) -> Tensor:
    axes = sorted({x.axis(axis) for axis in axes})
    kept = [axis for axis in range(x.rank) if axis not in axes]
    if x.is_empty:
        result = full([x.shape[axis] for axis in kept], identity_of(op, x.dtype), x.dtype)
    elif all(x.shape[axis] == 1 for axis in axes):
        result = x.view([x.region.axes[axis] for axis in kept])
    elif not within(product(x.shape[axis] for axis in axes), MAX_REDUCED):
        raise LimitError(f"a reduction may combine at most {MAX_REDUCED:,} elements into one")
    else:
        wide = x.widen()
        order = sorted(wide.region.memory_order(), key=lambda axis: axis in axes)
        source = wide.transpose(order)
        stored = Reduce(wide.dtype, source.shape[: len(kept)], (source,), op).tensor
        result = restored(stored, order[: len(kept)]).cast(x.dtype)
    for axis in axes if keep else ():
        result = result.unsqueeze(axis)
    return result


def mean(x: Tensor, axes: Sequence[int], keep: bool = True) -> Tensor:
    count = product(x.shape[axis] for axis in {x.axis(axis) for axis in axes})
    return (reduce("add", x.widen(), axes, keep) / count).cast(x.dtype)


def softmax(x: Tensor, axis: int) -> Tensor:
    wide = x.widen()
    powers = apply("exp", wide - reduce("max", wide, [axis]))
    y = powers / reduce("add", powers, [axis])
    return with_derivative(y, wide, lambda g, y: (g - reduce("add", g * y, [axis])) * y).cast(x.dtype)


def with_derivative(y: Tensor, x: Tensor, rule: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """`y` is a new function of `x` alone, and `rule(g, y)` gives the gradient of `x` from its own."""
    if isinstance(y.buffer, Map) and y.buffer.size == y.size:
        y.buffer.derivative = Derivative(y.region, x, rule)
    return y


def watched(x: Tensor) -> Tensor:
    """`x` in a buffer that nothing else reads and that is never constant, so that a gradient can be taken of it."""
    if x.is_empty or not is_float(x.dtype):
        return x
    result = raw_map("watch", x.dtype, [x], x.region.memory_order())
    result.buffer.constant = False
    return result


def scan(op: Combine, x: Tensor, axis: int) -> Tensor:
    if x.is_empty:
        return x
    source = x.widen().move_axis(axis, -1)
    return Scan(source.dtype, source.shape, (source,), op).tensor.move_axis(-1, axis).cast(x.dtype)


def argsort(x: Tensor, axis: int, count: Size, descending: bool) -> Tensor:
    """The first `count` indices of a stable sort along `axis`. The caller keeps `count` within the axis."""
    source = x.widen().move_axis(axis, -1)
    shape = (*source.shape[:-1], count)
    nothing = x.is_empty or is_zero(count)
    return (empty(shape, INT64) if nothing else Sort(INT64, shape, (source,), descending).tensor).move_axis(-1, axis)


def assemble(shape: Sequence[Size], parts: Sequence[tuple[Tensor, Sequence[Size]]]) -> Tensor:
    """A tensor made of boxes that tile it exactly, each given with its lowest corner."""
    dtype = parts[0][0].dtype
    if any(part.dtype != dtype for part, _ in parts):
        raise ModelError(f"the parts differ in type: {', '.join(str(part.dtype) for part, _ in parts)}")
    parts = [(part, corner) for part, corner in parts if not part.is_empty]
    if len(parts) < 2:
        return parts[0][0] if parts else empty(shape, dtype)
    order = preferred_order([part for part, _ in parts])
    stored_shape = tuple(shape[axis] for axis in order)
    strides = Region.dense(stored_shape).strides
    sources = tuple(part.transpose(order) for part, _ in parts)
    targets = tuple(
        Region.of(
            list(zip(source.shape, strides, strict=True)),
            total(corner[axis] * stride for axis, stride in zip(order, strides, strict=True)),
        )
        for source, (_, corner) in zip(sources, parts, strict=True)
    )
    move_unrounded(raster := Raster(dtype, stored_shape, sources, targets))
    return restored(raster.tensor, order)


def concat(tensors: Sequence[Tensor], axis: int) -> Tensor:
    axis = tensors[0].axis(axis)
    shape = list(tensors[0].shape)
    # Exporters pass an empty tensor of any shape for "nothing yet".
    present = [x for x in tensors if x.rank == len(shape) and not is_zero(x.shape[axis])] or tensors[:1]
    shape = list(present[0].shape)
    fits = all(i == axis or match(a, b) for x in present for i, (a, b) in enumerate(zip(x.shape, shape, strict=True)))
    if not fits or any(x.rank != len(shape) and not x.is_empty for x in tensors):
        raise ModelError(f"cannot join {', '.join(str(list(x.shape)) for x in tensors)} along axis {axis}")
    *starts, shape[axis] = running_totals([x.shape[axis] for x in present])
    corners = ([start if i == axis else 0 for i in range(len(shape))] for start in starts)
    return assemble(shape, list(zip(present, corners, strict=True)))


def pad(x: Tensor, before: Sequence[Size], after: Sequence[Size], value: Operand = 0) -> Tensor:
    """Surrounds `x` with a scalar. The amounts are not negative."""
    shape = [size + a + b for size, a, b in zip(x.shape, before, after, strict=True)]
    parts: list[tuple[Tensor, Sequence[Size]]] = [(x, before)]
    box, corner = list(shape), [0 * size for size in shape]
    for axis in x.region.memory_order():  # peeling the outermost axis first gives the longest runs
        for start, count in ((0, before[axis]), (before[axis] + x.shape[axis], after[axis])):
            box[axis], corner[axis] = count, start
            if count != 0:
                parts.append((full(box, value, x.dtype), list(corner)))
        box[axis], corner[axis] = x.shape[axis], before[axis]
    return assemble(shape, parts)


def checked(index: Tensor, size: Size, from_end: bool = True) -> Tensor:
    """`index` as int64; a negative one may count `from_end`. One that is out of range fails the run."""
    if not is_integer(index.dtype):
        raise ModelError(f"indices must be integers, not {index.dtype}")
    return compact_map(
        "check_index", INT64, [index.cast(INT64), *(as_tensor(n, INT64) for n in (size, size * from_end))]
    )


def gather(x: Tensor, indices: Mapping[int, Tensor]) -> Tensor:
    """Reads `x` at `indices[axis]` along those axes, and at the result's own position along the others.

    The indices are int64, of `x`'s rank, and broadcast with each other and with the other axes. They must be
    in range: pass them through `checked` or `clip`.
    """
    rest = x.view([(1, 0) if axis in indices else pair for axis, pair in enumerate(x.region.axes)])
    shape = broadcast_shape(rest.shape, *(index.shape for index in indices.values()))
    if x.is_empty and not any(is_zero(size) for size in shape):
        raise ModelError(f"cannot pick elements from the empty shape {list(x.shape)}")
    expect_some(x.size, product(shape))
    offset = _offsets(indices, x.region.strides).broadcast(shape)
    return raw_map("gather", x.dtype, [rest.broadcast(shape), offset], x.region.memory_order())


def take(x: Tensor, index: Tensor, axis: int) -> Tensor:
    """NumPy's `take`, for indices that are in range."""
    axis = x.axis(axis)
    if index.rank == 0:
        return take(x, index.unsqueeze(0), axis).select(axis, 0)
    for _ in range(index.rank - 1):
        x = x.unsqueeze(axis + 1)
    spread = index.view([(1, 0)] * axis + index.region.axes + [(1, 0)] * (x.rank - axis - index.rank))
    return gather(x, {axis: spread})


def scatter(
    base: Tensor, indices: Sequence[Tensor], updates: Tensor, op: Combine | None = None, distinct: bool = False
) -> Tensor:
    """`base` with `base[indices] = updates`, or combined by `op`. There is one in-range index tensor per axis.

    `distinct` promises that no element that matters is updated twice.
    """
    if updates.dtype != base.dtype:
        raise ModelError(f"the updates are {updates.dtype}, but the data is {base.dtype}")
    if updates.is_empty:
        return base
    if base.is_empty:
        raise ModelError(f"cannot update elements of the empty shape {list(base.shape)}")
    expect_some(base.size, updates.size)
    updates = updates if updates.rank else updates.unsqueeze(0)
    strides, indices = Region.dense(base.shape).strides, [x.broadcast(updates.shape) for x in indices]
    # An index that only counts along one axis becomes a stride, so that a row needs one offset.
    counting = {axis: x.region for axis, x in enumerate(indices) if _is_coordinate(x)}
    steps = [total(x.strides[n] * strides[axis] for axis, x in counting.items()) for n in range(updates.rank)]
    target = Region(updates.shape, tuple(steps), total(x.offset * strides[axis] for axis, x in counting.items()))
    offsets = _offsets({n: x for n, x in enumerate(indices) if n not in counting}, strides).broadcast(updates.shape)
    distinct |= all(size == 1 or step != 0 for size, step in target.axes)
    start = base.widen() if op and not distinct else base
    if op and distinct:
        whole = base.dense()
        old = Tensor(whole.buffer, target._replace(offset=target.offset + whole.region.offset))
        updates = apply(op, raw_map("gather", base.dtype, [old, offsets], range(old.rank)), updates)
        op = None
    operands = start, offsets, updates.cast(start.dtype)
    return Update(start.dtype, base.shape, operands, target, op, distinct).tensor.cast(base.dtype)


def _is_coordinate(x: Tensor) -> bool:
    steps = [stride for stride in x.region.strides if stride != 0]
    return isinstance(x.buffer, Iota) and len(steps) <= 1 and all(isinstance(step, int) for step in steps)


def _offsets(indices: Mapping[int, Tensor], strides: Sequence[Size]) -> Tensor:
    terms = [index * strides[axis] for axis, index in indices.items()]
    return sum(terms[1:], terms[0]) if terms else as_tensor(0, INT64)


def _product_type(a: Tensor, b: Tensor) -> DType:
    if is_integer(a.dtype) and is_integer(b.dtype) and a.dtype.itemsize == 1 and b.dtype.itemsize <= 2:
        return INT32
    if a.dtype != b.dtype:
        raise ModelError(f"the operands differ in type: {a.dtype} and {b.dtype}")
    return a.dtype


def matmul(a: Tensor, b: Tensor, may_round: bool = False) -> Tensor:
    """NumPy's `matmul`, except that 8-bit integers give int32."""
    if not a.rank or not b.rank or not match(a.shape[-1], b.shape[-min(2, b.rank)]):
        raise ModelError(f"inner sizes differ, {list(a.shape)} x {list(b.shape)}")
    if b.rank == 1:
        return matmul(a, b.unsqueeze(1)).select(-1, 0)
    if a.rank == 1:
        return matmul(a.unsqueeze(0), b, may_round).select(-2, 0)
    dtype, batch = _product_type(a, b), broadcast_shape(a.shape[:-2], b.shape[:-2])
    rows, (depth, columns) = a.shape[-2], b.shape[-2:]
    if a.is_empty or b.is_empty:
        return full((*batch, rows, columns), 0, dtype)
    expect_some(depth, product((*batch, rows, columns)))
    a, b = a.widen().broadcast((*batch, rows, depth)), b.widen().broadcast((*batch, depth, columns))
    return MatMul(a.dtype if is_float(dtype) else dtype, (*batch, rows, columns), (a, b), may_round).tensor.cast(dtype)


def conv(x: Tensor, w: Tensor, window: Window, sizes: Sequence[Size], groups: int = 1, fill: Operand = 0) -> Tensor:
    """Convolves [N, C, spatial...] with [O, C / groups, kernel...] to [N, O, sizes...], padding with `fill`."""
    if x.rank != w.rank or x.rank < 3 or groups < 1 or not match(x.shape[1], static(w.shape[1]) * groups):
        raise ModelError(f"the image {list(x.shape)} does not fit the weights {list(w.shape)} in {groups} group(s)")
    if static(w.shape[0]) % groups or tuple(map(static, w.shape[2:])) != window.kernel:
        raise ModelError(f"the weights {list(w.shape)} do not fit {groups} group(s) of {list(window.kernel)} kernels")
    dtype, shape = _product_type(x, w), (x.shape[0], *_checked_sizes(x, window, sizes), static(w.shape[0]))
    if x.is_empty or any(is_zero(size) for size in shape):
        return full(shape, 0, dtype).move_axis(-1, 1)
    image = _channels_last(x)
    weights = w.widen().broadcast(tuple(map(static, w.shape))).transpose([*range(2, w.rank), 1, 0])
    operands = (image, weights, as_tensor(fill, x.dtype).reshape(()).widen())
    result = Conv(image.dtype if is_float(dtype) else dtype, shape, operands, window, groups)
    return result.tensor.move_axis(-1, 1).cast(dtype)


def pool(op: Literal["add", "max"], x: Tensor, window: Window, sizes: Sequence[Size]) -> Tensor:
    """The sum or maximum of each window of [N, C, spatial...], as [N, C, sizes...]. Padding is left out."""
    shape = (x.shape[0], *_checked_sizes(x, window, sizes), static(x.shape[1]))
    if x.is_empty or any(is_zero(size) for size in shape):
        return full(shape, identity_of(op, x.dtype), x.dtype).move_axis(-1, 1)
    image = _channels_last(x)
    return Pool(image.dtype, shape, (image,), window, op).tensor.move_axis(-1, 1).cast(x.dtype)


def _channels_last(x: Tensor) -> Tensor:
    return x.widen().broadcast((x.shape[0], static(x.shape[1]), *x.shape[2:])).move_axis(1, -1)


def _checked_sizes(x: Tensor, window: Window, sizes: Sequence[Size]) -> Sequence[Size]:
    steps = (*window.kernel, *window.strides, *window.dilations)
    if any(len(part) != x.rank - 2 for part in (*window, sizes)) or min(steps) < 1:
        raise ModelError(f"{window} does not fit the image {list(x.shape)}")
    if not all(within(0, size) for size in sizes):
        raise ModelError(f"the image {list(x.shape)} is smaller than the window {list(window.kernel)}")
    expect_some(product(x.shape[2:]), product(sizes))
    return sizes
