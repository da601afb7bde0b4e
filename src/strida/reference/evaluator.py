"""Evaluates buffers with NumPy, as plainly as possible."""

from __future__ import annotations

import functools
import itertools
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from strida import system
from strida.errors import LimitError, index_error
from strida.ir import primitives as p
from strida.ir.build import identity_of
from strida.ir.dtypes import STRING, Array, is_integer
from strida.ir.regions import Region
from strida.ir.sizes import Size, evaluate
from strida.ir.tensor import Buffer, Constant, Iota, Map, Scope, Tensor
from strida.limits import PHYSICAL_MEMORY
from strida.reference.elementwise import FUNCTIONS, cast
from strida.reference.forest import leaves_reached
from strida.reference.suppression import survivors

_COMBINE: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}

# OpenBLAS deadlocks if the process forks while its threads multiply, so a fork waits for the product.
_blas = threading.Lock()
system.at_fork(before=_blas.acquire, after_in_parent=_blas.release, after_in_child=_blas.release)


def value_of(tensor: Tensor) -> Array:
    """The content of a constant tensor. It may be a view of a weight."""
    return Evaluator({}, {}).run([tensor])[0]


class Evaluator:
    """One run. `values` holds the symbols, `arrays` the inputs; `poll` is called between primitives."""

    def __init__(
        self, values: Mapping[str, int], arrays: Mapping[Buffer, Array], poll: Callable[[], None] = lambda: None
    ) -> None:
        self.values, self.arrays, self.poll = dict(values), dict(arrays), poll
        self.flops = 0
        self.on_computed: Callable[[Buffer, float], None] | None = None  # also hears when the work began
        self.scopes: dict[Scope | None, list[Buffer]] = {}
        self.unread: Counter[Buffer] = Counter()

    def run(self, results: Sequence[Tensor]) -> list[Array]:
        self.unread.update(x.buffer for x in results)
        for buffer in p.in_order(x.buffer for x in results):
            if not isinstance(buffer, p.Input | p.Variable | Iota):
                self.scopes.setdefault(None if buffer.constant else buffer.scope, []).append(buffer)
                self.unread.update(x.buffer for x in buffer.operands)
        with np.errstate(all="ignore"):
            self.run_scope(None)
        return [self.read(x) for x in results]

    def run_scope(self, scope: Scope | None) -> None:
        self.poll()
        for buffer in self.scopes.get(scope, []):
            self.check_fits(buffer.tensor)
            started = time.perf_counter()
            self.arrays[buffer] = np.asarray(self.compute(buffer), buffer.dtype, order="C")
            if self.on_computed:
                self.on_computed(buffer, started)
            self.flops += self.size(buffer.flops)
            self.poll()
            for x in buffer.operands if scope is None else ():  # a loop body may need its operands again
                self.unread[x.buffer] -= 1
                if not self.unread[x.buffer] and x.buffer.operands:
                    self.arrays.pop(x.buffer, None)

    def size(self, size: Size) -> int:
        return int(evaluate(size, self.values))

    def shape(self, shape: Sequence[Size]) -> tuple[int, ...]:
        return tuple(map(self.size, shape))

    def storage(self, buffer: Buffer) -> Array:
        if isinstance(buffer, p.Variable) and buffer not in self.arrays:
            self.arrays[buffer] = np.zeros(self.shape(buffer.shape), buffer.dtype)
        return self.arrays[buffer]

    def positions(self, region: Region) -> Array:
        grids = np.indices(self.shape(region.shape), np.int64, sparse=True)
        steps = (grid * self.size(stride) for grid, stride in zip(grids, region.strides, strict=True))
        return np.asarray(sum(steps, np.int64(self.size(region.offset))))

    def strided(self, array: Array, region: Region) -> Array:
        shape, item = self.shape(region.shape), array.itemsize
        if 0 in shape:
            return np.zeros(shape, array.dtype)
        strides = [stride * item for stride in self.shape(region.strides)]
        memory = array.reshape(-1).view(np.uint8)
        return np.ndarray(shape, array.dtype, memory, self.size(region.offset) * item, strides)

    def check_fits(self, x: Tensor) -> None:
        """Views count too, as whatever reads one may well copy it. An empty one counts by its other sizes."""
        shape = self.shape(x.shape)
        if math.prod(filter(None, shape)) * x.dtype.itemsize > (PHYSICAL_MEMORY if all(shape) else 2**62):
            raise LimitError(f"a tensor of the shape {list(shape)} does not fit in memory")

    def read(self, x: Tensor) -> Array:
        self.check_fits(x)
        if isinstance(x.buffer, Iota):
            return self.positions(x.region)
        if x.dtype == STRING:
            return np.asarray(self.storage(x.buffer).reshape(-1)[self.positions(x.region)], STRING)
        return self.strided(self.storage(x.buffer), x.region)

    def write(self, array: Array, region: Region, source: Tensor) -> None:
        if array.dtype == STRING:
            array.reshape(-1)[self.positions(region)] = self.read(source)
        else:
            self.strided(array, region)[...] = self.read(source)

    def compute(self, buffer: Buffer) -> Any:
        match buffer:
            case Constant():
                return buffer.array
            case Map(op="gather", operands=(source, offset)):
                at = self.positions(source.region) + self.read(offset)
                return at if isinstance(source.buffer, Iota) else self.storage(source.buffer).reshape(-1)[at]
            case p.Raster():
                result = np.empty(self.shape(buffer.shape), buffer.dtype)
                for source, target in zip(buffer.operands, buffer.targets, strict=True):
                    self.write(result, target, source)
                return result
            case p.Write(operands=(source,), target=target):
                self.write(self.storage(target.buffer), target.region, source)
            case p.Branch():
                self.run_scope(buffer.scopes[0 if self.read(buffer.operands[0]).item() else 1])
            case p.Loop():
                self.loop(buffer)
            case p.Measure():
                sizes = [self.read(x).item() for x in buffer.operands[: len(buffer.symbols)]]
                self.values.update(zip(map(str, buffer.symbols), sizes, strict=True))
            case p.After():
                return self.storage(buffer.variable).copy()
            case _:
                return self.arithmetic(buffer, [self.read(x) for x in buffer.operands])
        return 0

    def loop(self, loop: p.Loop) -> None:
        for trip in itertools.count():
            self.values[str(loop.counter)] = trip
            if loop.trips is not None and trip >= self.size(loop.trips):
                return
            if loop.going and not self.storage(loop.going).item():
                return
            self.run_scope(loop.body)
            for old, new in loop.swaps:
                self.arrays[old], self.arrays[new] = self.storage(new), self.storage(old)

    def arithmetic(self, buffer: Buffer, args: list[Array]) -> Any:
        x, shape = args[0], self.shape(buffer.shape)
        match buffer:
            case Map(op="cast"):
                return cast(x, buffer.dtype)
            case Map(op="bitcast"):
                return x.view(buffer.dtype)
            case Map(op="check_index"):
                if (outside := (x < -args[2]) | (x >= args[1])).any():
                    raise index_error(buffer.origin, x[outside][0], args[1][outside][0])
                return np.where(x < 0, x + args[2], x)
            case Map():
                return FUNCTIONS[buffer.op](*args)
            case p.Reduce():
                exact = np.float64 if buffer.op == "add" and x.dtype.kind == "f" else x.dtype
                return _COMBINE[buffer.op].reduce(x, tuple(range(len(shape), x.ndim)), exact)
            case p.Scan():
                return _COMBINE[buffer.op].accumulate(x, -1, x.dtype)
            case p.Sort(descending=False):
                return np.argsort(x, kind="stable")[..., : shape[-1]]
            case p.Sort():
                return (x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable"))[..., ::-1][..., : shape[-1]]
            case p.Suppress():
                kept = survivors(x, args[1], args[2], args[3], self.size(buffer.limit))
                return np.pad([len(kept), *kept], (0, shape[0] - 1 - len(kept)))
            case p.Forest():
                return functools.reduce(_COMBINE[buffer.op], args[3][leaves_reached(*args[:3])])
            case p.Update():
                result, places = x.flatten(), (self.positions(buffer.target) + args[1]).ravel()
                if buffer.op:
                    _COMBINE[buffer.op].at(result, places, args[2].ravel())
                else:
                    result[places] = args[2].ravel()
                return result
            case p.MatMul():
                return cast(_multiply(_for_blas(x), _for_blas(args[1])), buffer.dtype)
            case p.Conv():
                return cast(self.convolve(buffer, _for_blas(x), _for_blas(args[1]), args[2].item()), buffer.dtype)
            case p.Pool():
                windows = self.windows(buffer, x, identity_of(buffer.op, buffer.dtype))
                return _COMBINE[buffer.op].reduce([part for _, part in windows], 0, buffer.dtype)
        raise AssertionError(f"{buffer} is not a primitive")

    def convolve(self, conv: p.Conv, x: Array, weights: Array, fill: float) -> Array:
        groups, depth = conv.groups, weights.shape[-2]
        result: Any = 0
        for tap, part in self.windows(conv, x, fill):
            left = part.reshape(-1, groups, depth).transpose(1, 0, 2)
            result += _multiply(left, np.ascontiguousarray(weights[tap].reshape(depth, groups, -1).transpose(1, 0, 2)))
        return np.asarray(result.transpose(1, 0, 2))

    def windows(self, op: p.Sliding, x: Array, fill: float) -> Iterator[tuple[tuple[int, ...], Array]]:
        """For each tap of the window, the pixel that it reads for every output pixel."""
        kernel, strides, dilations, before = op.window
        starts = [
            np.arange(size) * stride - pad
            for size, stride, pad in zip(self.shape(op.shape[1:-1]), strides, self.shape(before), strict=True)
        ]
        padded = np.pad(x, [(0, 0), *[(0, 1)] * len(kernel), (0, 0)], constant_values=fill)
        for tap in np.ndindex(*kernel):
            part = padded
            for axis, (start, step, dilation) in enumerate(zip(starts, tap, dilations, strict=True), 1):
                at = start + step * dilation
                part = part.take(np.where((at >= 0) & (at < x.shape[axis]), at, -1), axis)
            yield tap, part


def _multiply(a: Array, b: Array) -> Array:
    with _blas:
        return np.asarray(a @ b)


def _for_blas(x: Array) -> Array:
    """NumPy multiplies integer matrices slowly, and float64 holds sums of 8-bit products exactly."""
    return x.astype(np.float64) if is_integer(x.dtype) and x.itemsize == 1 else np.ascontiguousarray(x)
