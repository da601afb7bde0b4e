"""PyTorch's graphs of ATen operators, as plain data. A `.pt2` file and an FX graph both become this."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from strida.ir.dtypes import Array, DType

INLINE = "inline"  # the operator that runs a graph, its first argument, on its other arguments


@dataclass(frozen=True)
class Variable:
    """A tensor, or a Python number that is only known in the run, such as an open size."""

    name: str
    dtype: DType
    shape: tuple[int | str, ...] = ()  # an open size is the text of its formula
    formula: str | None = None  # only a number has one
    # As they were when the graph was traced. A size that depends on data has none, and a stand-in takes its place.
    traced_shape: tuple[int, ...] = ()
    traced_strides: tuple[int, ...] = ()
    traced_offset: int = 0
    traced_number: float = 0
    fake: Any = field(default=None, compare=False)  # Dynamo's own stand-in, on which guards can still be placed


@dataclass(frozen=True)
class Call:
    """Arguments are variables, graphs, dtypes, plain values, and lists of them. Devices and layouts are None."""

    op: str  # such as "aten.add", "higher_order.cond" or "_operator.mul"
    overload: str
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    results: tuple[Variable | None, ...]

    @property
    def target(self) -> str:
        return f"{self.op}.{self.overload}" if self.overload else self.op

    def variables(self) -> Iterator[Variable]:
        found: list[Variable] = []
        self.with_arguments(found.append)
        return iter(found)

    def with_arguments(self, convert: Callable[[Variable], Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments, with each variable converted."""

        def converted(x: Any) -> Any:
            if isinstance(x, list | tuple):
                return [converted(item) for item in x]
            return convert(x) if isinstance(x, Variable) else x

        return converted(self.args), {key: converted(x) for key, x in self.keywords.items()}


@dataclass
class AtenGraph:
    inputs: list[Variable | None]  # None where the argument was a constant
    calls: list[Call]
    outputs: list[Any]  # variables or plain values
    constants: dict[str, Array] = field(default_factory=dict)


@dataclass
class Program:
    """A graph, and what its inputs and outputs are to the module that it came from."""

    graph: AtenGraph
    weights: dict[str, tuple[str, Array]]  # by input: the module's name for it, and its content
    # An output of a functional graph may be the new value of an input. This maps its position to that input.
    writes: dict[int, str] = field(default_factory=dict)
    ranges: dict[str, tuple[int | None, int | None]] = field(default_factory=dict)  # of open sizes
    guards: list[str] = field(default_factory=list)  # what else tracing assumed about them, in Python
