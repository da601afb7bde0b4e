"""The Expr class. Its methods hand over to the package's other modules, which in turn make new expressions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from numpy.typing import ArrayLike, DTypeLike

from strida import expr
from strida.errors import ModelError
from strida.expr.trace import TracedOp
from strida.ir.dtypes import Array, DType
from strida.ir.graph import Graph
from strida.ops.inference import AbstractValue

if TYPE_CHECKING:
    from strida.expr.dimensions import Dim, Dims, OpenSize
    from strida.expr.updating import Indexer

Layout: TypeAlias = Literal["NCHW", "NHWC", "NC4HW4"]
Operand: TypeAlias = "Expr | ArrayLike"
Axes: TypeAlias = int | Sequence[int] | None


def _binary(name: str, reflected: bool = False) -> Callable[[Expr, Any], Expr]:
    def method(self: Expr, other: Any) -> Any:
        if other is None:
            return NotImplemented
        return expr.arithmetic.OPERATORS[name](*((other, self) if reflected else (self, other)))

    return method


class Expr:
    """A tensor that has not been computed yet. Make one with `input`, `const` or `parameter`."""

    __slots__ = ("_abstract", "_layout", "_names", "_traced")
    __array_ufunc__ = None  # makes an array on the left of an operator defer to this class

    def __init__(self, traced: TracedOp, abstract: AbstractValue, layout: Layout) -> None:
        self._traced, self._abstract, self._layout = traced, abstract, layout
        self._names: list[str] = []

    @property
    def dtype(self) -> DType:
        return self._abstract.dtype

    @property
    def shape(self) -> tuple[int | OpenSize, ...]:
        """An open size equals its name, and can be used and computed with wherever a size is wanted."""
        return expr.dimensions.shape_of(self)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def layout(self) -> Layout:
        return self._layout

    @property
    def name(self) -> str | None:
        return self._names[-1] if self._names else None

    def named(self, name: str) -> Expr:
        """Gives this expression a name by which `outputs=[...]` can fetch it, and returns it. Earlier names stay."""
        if not isinstance(name, str) or not name:
            raise ModelError(f"a name must be a string that is not empty, not {name!r}")
        if name not in self._names:
            self._names.append(name)
        return self

    def numpy(self) -> Array:
        """Computes the value now. It must not depend on an input; parameters have their initial values."""
        return expr.assembly.evaluate(self)

    def _splice(self, graph: Graph, inputs: Mapping[str, Any]) -> list[Expr]:
        return expr.splicing.splice(graph, inputs)

    def __repr__(self) -> str:
        shape = "of any shape" if self._abstract.shape is None else list(self._abstract.shape)
        name = f" {self.name!r}" if self.name else ""
        return f"<Expr{name} {self.dtype} {shape}{'' if self.layout == 'NCHW' else ' ' + self.layout}>"

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return self.numpy().astype(self.dtype if dtype is None else dtype, copy=False)

    def __bool__(self) -> bool:
        raise ModelError(
            "an expression has no truth value until the model runs; "
            "use cond or where in place of `if`, and &, | and ~ in place of `and`, `or` and `not`"
        )

    def __len__(self) -> int:
        if not self.shape or not isinstance(length := self.shape[0], int):
            raise ModelError(f"{self!r} has no fixed length")
        return length

    def __iter__(self) -> Iterator[Expr]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: Any) -> Expr:
        return expr.indexing.select(self, key)

    @property
    def at(self) -> Indexer:
        """`x.at[key].set(v)` and `x.at[key].add(v)` give `x` with other values in the elements `x[key]`."""
        return expr.updating.Indexer(self)

    __add__, __radd__ = _binary("+"), _binary("+", reflected=True)
    __sub__, __rsub__ = _binary("-"), _binary("-", reflected=True)
    __mul__, __rmul__ = _binary("*"), _binary("*", reflected=True)
    __truediv__, __rtruediv__ = _binary("/"), _binary("/", reflected=True)
    __floordiv__, __rfloordiv__ = _binary("//"), _binary("//", reflected=True)
    __mod__, __rmod__ = _binary("%"), _binary("%", reflected=True)
    __pow__, __rpow__ = _binary("**"), _binary("**", reflected=True)
    __matmul__, __rmatmul__ = _binary("@"), _binary("@", reflected=True)
    __and__, __rand__ = _binary("&"), _binary("&", reflected=True)
    __or__, __ror__ = _binary("|"), _binary("|", reflected=True)
    __xor__, __rxor__ = _binary("^"), _binary("^", reflected=True)
    __lshift__, __rlshift__ = _binary("<<"), _binary("<<", reflected=True)
    __rshift__, __rrshift__ = _binary(">>"), _binary(">>", reflected=True)
    __lt__, __gt__ = _binary("<"), _binary("<", reflected=True)
    __le__, __ge__ = _binary("<="), _binary("<=", reflected=True)
    __eq__ = _binary("==")  # type: ignore[assignment]
    __ne__ = _binary("!=")  # type: ignore[assignment]
    __hash__ = object.__hash__  # parameters are the keys of `updates`

    def __pos__(self) -> Expr:
        return self

    def __neg__(self) -> Expr:
        return expr.arithmetic.negative(self)

    def __invert__(self) -> Expr:
        return expr.arithmetic.invert(self)

    def __abs__(self) -> Expr:
        return expr.abs(self)

    def astype(self, dtype: DTypeLike) -> Expr:
        return expr.astype(self, dtype)

    def clip(self, min: Operand | None = None, max: Operand | None = None) -> Expr:
        return expr.clip(self, min, max)

    def reshape(self, *shape: Dim | Dims) -> Expr:
        sizes: Any = shape[0] if len(shape) == 1 else shape
        return expr.reshape(self, sizes)

    def transpose(self, *axes: int | Sequence[int]) -> Expr:
        order: Any = axes[0] if len(axes) == 1 else axes or None
        return expr.transpose(self, order)

    @property
    def T(self) -> Expr:
        return expr.transpose(self)

    def swapaxes(self, axis1: int, axis2: int) -> Expr:
        return expr.swapaxes(self, axis1, axis2)

    def squeeze(self, axis: Axes = None) -> Expr:
        return expr.squeeze(self, axis)

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Expr:
        return expr.flatten(self, start_dim, end_dim)

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Expr:
        return expr.sum(self, axis, keepdims)

    def prod(self, axis: Axes = None, keepdims: bool = False) -> Expr:
        return expr.prod(self, axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Expr:
        return expr.mean(self, axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Expr:
        return expr.max(self, axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> Expr:
        return expr.min(self, axis, keepdims)

    def any(self, axis: Axes = None, keepdims: bool = False) -> Expr:
        return expr.any(self, axis, keepdims)

    def all(self, axis: Axes = None, keepdims: bool = False) -> Expr:
        return expr.all(self, axis, keepdims)

    def argmax(self, axis: int | None = None, keepdims: bool = False) -> Expr:
        return expr.argmax(self, axis, keepdims)

    def argmin(self, axis: int | None = None, keepdims: bool = False) -> Expr:
        return expr.argmin(self, axis, keepdims)

    def cumsum(self, axis: int | None = None) -> Expr:
        return expr.cumsum(self, axis)
