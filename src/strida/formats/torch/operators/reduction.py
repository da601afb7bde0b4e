"""Reductions, scans, softmax and sorting."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

from strida.formats.torch.emitter import Emitter, Size, Value, product, working_type
from strida.formats.torch.rules import Rule, translates
from strida.ir.dtypes import BOOL, INT32, INT64, DType

Dims: TypeAlias = int | Sequence[int] | None


def _axes(x: Value, dim: Dims) -> list[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(x.rank)
    return [x.axis(each) for each in dims] if x.rank else []


def reduced(op: str, x: Value, axes: list[int], keep: bool = False) -> Value:
    """Few engines reduce booleans."""
    return x.g.op(op, x.to(INT32) if x.dtype == BOOL else x, axes, keepdims=int(keep)) if axes else x


def _reduction(op: str) -> Rule:
    def rule(g: Emitter, x: Value, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None) -> Value:
        return reduced(op, x.to(g.dtype), _axes(x, dim), keepdim)

    return rule


for _op, _names in {
    "ReduceSum": ("sum", "prims:sum"),
    "ReduceMean": ("mean",),
    "ReduceProd": ("prod", "prims:prod"),
    "ReduceMax": ("amax", "max.default", "prims:amax"),
    "ReduceMin": ("amin", "min.default", "prims:amin"),
    "ReduceLogSumExp": ("logsumexp",),
}.items():
    translates(*_names)(_reduction(_op))


def _count_true(x: Value, dim: Dims, keep: bool) -> Value:
    """Unlike a maximum, a sum is right for no elements too."""
    return reduced("ReduceSum", x.to(BOOL).to(INT64), [] if dim == [] else _axes(x, dim), keep)


@translates("any")
def any_(g: Emitter, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return _count_true(x, dim, keepdim) > 0


@translates("all")
def all_(g: Emitter, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    is_false = Value(g, g.op("Not", x.to(BOOL)).name, BOOL, x.variable)
    return _count_true(is_false, dim, keepdim).equals(0)


@translates("count_nonzero")
def count_nonzero(g: Emitter, x: Value, dim: Dims = None) -> Value:
    return _count_true(x, None if dim == [] else dim, False)


def _position(op: str) -> Rule:
    def rule(g: Emitter, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
        x = x.to(INT32) if x.dtype == BOOL else x
        if dim is None or not x.rank:
            return g.op(op, x.reshape([-1]), keepdims=0).reshape([1] * x.rank if keepdim else [])
        return g.op(op, x, axis=dim, keepdims=int(keepdim))

    return rule


def _extreme(kind: str) -> Rule:
    return lambda g, x, dim, keepdim=False: [
        reduced(f"Reduce{kind}", x, _axes(x, dim), keepdim),
        _position(f"Arg{kind}")(g, x, dim, keepdim),
    ]


for _kind in ("Max", "Min"):
    translates(f"arg{_kind.lower()}")(_position(f"Arg{_kind}"))
    translates(f"{_kind.lower()}.dim")(_extreme(_kind))


@translates("var_mean.correction")
def variance_and_mean(
    g: Emitter, x: Value, dim: Dims = None, correction: float | None = None, keepdim: bool = False
) -> list[Value]:
    axes, x = _axes(x, dim), x.widened()
    mean, count = reduced("ReduceMean", x, axes, True), product([x.size(axis) for axis in axes])
    centred, lost = x - mean, 1 if correction is None else correction
    squares = reduced("ReduceMean", centred * centred, axes, keepdim)
    if lost:
        squares = squares * count / g.op("Relu", g.cast(count, x.dtype) - lost)
    return [squares, mean if keepdim else mean.squeeze(*axes)]


@translates("var.correction", "prims:var")
def variance(g: Emitter, x: Value, dim: Dims = None, correction: float | None = None, keepdim: bool = False) -> Value:
    return variance_and_mean(g, x, dim, correction, keepdim)[0]


@translates("std.correction")
def deviation(g: Emitter, x: Value, dim: Dims = None, correction: float | None = None, keepdim: bool = False) -> Value:
    return g.op("Sqrt", variance(g, x, dim, correction, keepdim))


translates("var.dim")(lambda g, x, dim, unbiased=True, keepdim=False: variance(g, x, dim, unbiased, keepdim))
translates("std.dim")(lambda g, x, dim, unbiased=True, keepdim=False: deviation(g, x, dim, unbiased, keepdim))
translates("var.default")(lambda g, x, unbiased=True: variance(g, x, None, unbiased))
translates("std.default")(lambda g, x, unbiased=True: deviation(g, x, None, unbiased))


@translates("linalg_vector_norm", "norm.Scalar", "norm.ScalarOpt_dim")
def norm(
    g: Emitter, x: Value, order: float | None = 2, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None
) -> Value:
    return _norm_over(x, 2 if order is None else order, _axes(x, dim), keepdim)


def _norm_over(x: Value, order: float, axes: list[int], keepdim: bool) -> Value:
    g, x = x.g, x.to(working_type(x.g.dtype))
    if order == 2:
        return g.op("Sqrt", reduced("ReduceSum", x * x, axes, keepdim))
    if math.isinf(order):
        return reduced("ReduceMax" if order > 0 else "ReduceMin", g.op("Abs", x), axes, keepdim)
    if order == 0:
        return reduced("ReduceSum", x.to(BOOL).to(x.dtype), axes, keepdim)
    total = reduced("ReduceSum", g.op("Pow", g.op("Abs", x), g.cast(order, x.dtype)), axes, keepdim)
    return g.op("Pow", total, g.cast(1 / order, x.dtype))


def _along_axis(op: str) -> Rule:
    def rule(g: Emitter, x: Value, dim: int, dtype: object = None) -> Value:
        y = g.op(op, x.to(g.dtype).unsqueeze(*[0] * (not x.rank)), axis=dim)
        return y if x.rank else y.reshape([])

    return rule


translates("softmax", "_softmax")(_along_axis("Softmax"))
translates("log_softmax", "_log_softmax")(_along_axis("LogSoftmax"))


@translates("_safe_softmax")
def safe_softmax(g: Emitter, x: Value, dim: int, dtype: DType | None = None) -> Value:
    x = x.to(g.dtype)
    return g.where(reduced("ReduceMax", x, [dim], True).equals(-math.inf), 0, g.op("Softmax", x, axis=dim))


@translates("cumsum")
def cumulative_sum(g: Emitter, x: Value, dim: int, dtype: DType | None = None) -> Value:
    return g.op("CumSum", x.to(working_type(g.dtype)), dim) if x.rank else x


@translates("cumprod")
def cumulative_product(g: Emitter, x: Value, dim: int, dtype: DType | None = None) -> Value:
    """ONNX's CumProd is too new for the version that models are saved in."""
    x = x.to(working_type(g.dtype))
    if not x.rank:
        return x
    axis, first = (
        x.axis(dim),
        g.constant(1, x.dtype).expand([size for n, size in enumerate(x.sizes) if n != x.axis(dim)]),
    )
    with g.subgraph("product") as body:
        so_far, factor = (g.inner_input(x.dtype) for _ in range(2))
        g.finish([so_far * factor] * 2)
    return g.multi("Scan", 2, first, x, body=body, num_scan_inputs=1, scan_input_axes=[axis], scan_output_axes=[axis])[
        1
    ]


@translates("topk")
def top_k(g: Emitter, x: Value, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Value]:
    if not x.rank:
        return [x, g.constant(0, INT64)]
    return g.multi("TopK", 2, x.to(INT32) if x.dtype == BOOL else x, [k], axis=dim, largest=int(largest))


@translates("sort")
def sort(g: Emitter, x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None) -> list[Value]:
    return top_k(g, x, x.size(dim) if x.rank else 1, dim, descending)


@translates("argsort")
def argsort(g: Emitter, x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Value:
    return sort(g, x, dim, descending)[1]


@translates("cdist", "_cdist_forward")
def distances(g: Emitter, a: Value, b: Value, order: float = 2, compute_mode: int | None = None) -> Value:
    return _norm_over(a.unsqueeze(-2) - b.unsqueeze(-3), order, [-1], False)
