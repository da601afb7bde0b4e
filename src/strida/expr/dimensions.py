"""Sizes and axes as arguments. An open size is read from its tensor in every run, so its name is only a label."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from strida.errors import ModelError
from strida.expr.expression import Expr
from strida.expr.recording import apply, const, record
from strida.expr.trace import TracedOp
from strida.ir.dtypes import INT64, Array, DType, is_integer, onnx_number
from strida.ir.sizes import Size, Sym
from strida.ops.inference import AbstractValue, open_size

Dim: TypeAlias = "int | OpenSize | Expr"
Dims: TypeAlias = "Sequence[Dim] | Array"

_ON_SIZES = (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)


def _arithmetic(function: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[[Any, Any], Any]:
    """Integer arithmetic on whole numbers and sizes gives a size again. Anything else gives an expression."""

    def method(self: OpenSize, other: Any) -> Any:
        def combine(own: Any, theirs: Any) -> Any:
            return function(theirs, own) if reflected else function(own, theirs)

        if isinstance(other, Expr) or (isinstance(other, str) and not isinstance(other, OpenSize)):
            return NotImplemented
        if function not in _ON_SIZES or not isinstance(other, int | np.integer | OpenSize):
            return combine(self._scalar(), other)
        size = combine(self._size, other._size if isinstance(other, OpenSize) else int(other))
        return size if isinstance(size, int) else OpenSize(size, lambda: combine(self._scalar(), other))

    return method


class OpenSize(str):
    """A size that is not known before the run. It equals its name, and computes like an integer."""

    _size: Sym
    _scalar: Callable[[], Expr]  # makes the expression anew, in whichever branch wants it
    __array_ufunc__ = None

    def __new__(cls, size: Sym, scalar: Callable[[], Expr]) -> OpenSize:
        self = super().__new__(cls, str(size))
        self._size, self._scalar = size, scalar
        return self

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, reflected=True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, reflected=True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, reflected=True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, reflected=True)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv), _arithmetic(operator.floordiv, reflected=True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, reflected=True)
    __pow__, __rpow__ = _arithmetic(operator.pow), _arithmetic(operator.pow, reflected=True)
    __lt__, __gt__ = _arithmetic(operator.lt), _arithmetic(operator.gt)
    __le__, __ge__ = _arithmetic(operator.le), _arithmetic(operator.ge)

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)  # a copy is only the name

    def __neg__(self) -> Any:
        return self * -1


def shape_of(x: Expr) -> tuple[int | OpenSize, ...]:
    if (shape := x._abstract.shape) is None:
        raise ModelError(f"the number of axes of {x!r} depends on the run; reshape it first")

    def public(axis: int, size: Size) -> int | OpenSize:
        def scalar() -> Expr:
            return apply(
                "Gather", record(TracedOp("Shape", [x]), [AbstractValue(INT64, (len(shape),))])[0], const(axis)
            )

        return size if isinstance(size, int) else OpenSize(size, scalar)

    return tuple(public(axis, size) for axis, size in enumerate(shape))


def cast(x: Expr, dtype: DType) -> Expr:
    return x if x.dtype == dtype else apply("Cast", x, to=onnx_number(dtype))


def as_dims(sizes: Dim | Dims) -> list[Dim]:
    """One size, a sequence of them or a vector, as a list."""
    single = isinstance(sizes, int | np.integer | str) or getattr(sizes, "ndim", None) == 0
    return [sizes] if single else list(sizes)  # type: ignore[arg-type, list-item]


def size_scalar(size: Dim) -> Expr:
    """An int64 scalar whose value shape inference can see. One that depends on data counts as a new open size."""
    if isinstance(size, int | np.integer):
        return const(int(size))
    x = size._scalar() if isinstance(size, OpenSize) else size
    if not isinstance(x, Expr) or not is_integer(x.dtype) or x.ndim:
        raise ModelError(f"a size is an integer, an entry of a .shape or an integer scalar expression, not {size!r}")
    if x._abstract.array is not None:
        return const(x._abstract.array, INT64)
    elements = (size._size if isinstance(size, OpenSize) else open_size(signed=True),)
    return record(TracedOp("Identity", [cast(x, INT64)]), [AbstractValue(INT64, (), elements=elements)])[0]


def size_vector(sizes: Dim | Dims) -> Expr:
    scalars = [size_scalar(size) for size in as_dims(sizes)]
    elements = tuple(
        x._abstract.elements[0] if x._abstract.elements else np.asarray(x._abstract.array).item() for x in scalars
    )
    if all(isinstance(size, int) for size in elements):
        return const(np.array(elements, INT64))
    parts = [apply("Unsqueeze", x, const([0])) for x in scalars]
    return record(TracedOp("Concat", parts, {"axis": 0}), [AbstractValue(INT64, (len(parts),), elements=elements)])[0]


def as_axes(axes: int | Sequence[int], rank: int) -> list[int]:
    """One axis or several, counted from the front."""
    given = np.ravel(axes).tolist()
    valid = all(isinstance(axis, int) and -rank <= axis < rank for axis in given)
    if not valid or len({axis % rank for axis in given}) < len(given):
        raise ModelError(f"axis={axes!r} does not name distinct axes of a tensor that has {rank}")
    return [axis % rank for axis in given]


def as_axis(axis: int, rank: int) -> int:
    return as_axes(operator.index(axis), rank)[0]
