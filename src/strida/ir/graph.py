"""The model graph: ONNX operators in small dataclasses. Every format and `strida.expr` produce this."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from strida.ir.dtypes import Array, DType

OPSET = 23  # the ONNX version that translated and hand-built graphs speak

# Strida has three operators of its own. `While` has the graph attributes `cond` and `body`. Both take the
# node's inputs; `cond` gives one boolean and `body` the next values. Saving turns it into ONNX's Loop.
OWN_DOMAIN = "strida"
CALL_PYTHON = "CallPython"  # calls its attribute `function`, which gives what `results` declares; it cannot be saved
GRADIENT = "Gradient"  # of the sum of its first input, with respect to each other one; it is saved as ONNX's own
TRAINING = "ai.onnx.preview.training"
ML = "ai.onnx.ml"  # the domain of classical models

# The metadata entry that holds the file's own value for each input size that was opened, as a JSON object.
SIZE_HINTS_KEY = "strida.size_hints"


@dataclass(frozen=True)
class TensorInfo:
    """An input or output. An open size is its name; `None` stands for what the model does not declare."""

    name: str
    dtype: DType | None = None
    shape: tuple[int | str, ...] | None = None
    kind: Literal["tensor", "sequence", "optional tensor", "optional sequence", "map", "map sequence"] = "tensor"
    # Of a quantised tensor, whose elements stand for `(element - zero_point) * scale`.
    scale: float | None = None
    zero_point: int | None = None
    key_dtype: DType | None = None  # of a map, whose values are single elements of `dtype`


@dataclass
class Node:
    """One operator. An omitted input or output is the empty name.

    Attributes are ints, floats, strings, arrays, graphs, TensorInfos (for types) or lists of them.
    """

    op: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    domain: str = ""
    opset: int = OPSET

    @property
    def label(self) -> str:
        """How messages refer to this node."""
        return f'{self.op} "{self.known_as}"'

    @property
    def known_as(self) -> str:
        return self.name or next(iter(self.outputs), "")

    def subgraphs(self) -> list[Graph]:
        return [value for value in self.attributes.values() if isinstance(value, Graph)]

    def reads(self) -> list[str]:
        """Its inputs, and whatever its subgraphs capture from around it."""
        captured = [name for graph in self.subgraphs() for name in graph.captures()]
        return [name for name in self.inputs if name] + captured


@dataclass(eq=False)
class Graph:
    """Nodes in an order in which they can run. A subgraph may read the names of the graphs around it."""

    inputs: list[TensorInfo] = field(default_factory=list)
    outputs: list[TensorInfo] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    initializers: dict[str, Array] = field(default_factory=dict)
    name: str = "main"
    # Main graph only: after a run, each of these initializers takes the value of the tensor it maps to.
    state: dict[str, str] = field(default_factory=dict)
    rolls_back: bool = True  # a run that ends badly undoes its updates; a cache's owner just ignores those rows
    metadata: dict[str, str] = field(default_factory=dict)
    signatures: tuple[str, ...] = ()  # all the entry points of the file that this is one of

    def defined(self) -> set[str]:
        """The names that this graph itself gives a value."""
        made = {name for node in self.nodes for name in node.outputs if name}
        return made | {info.name for info in self.inputs} | set(self.initializers)

    def read(self) -> dict[str, None]:
        """The names that its nodes and outputs need, in order."""
        return dict.fromkeys([*(name for node in self.nodes for name in node.reads()), *(x.name for x in self.outputs)])

    def captures(self) -> list[str]:
        """The names that it reads from the graphs around it."""
        defined = self.defined()
        return [name for name in self.read() if name not in defined]

    def standard_opsets(self) -> set[int]:
        """The versions of ONNX's operators in use. Identity is the same in all, and Strida adds it to graphs of any."""
        return {node.opset for part in self.walk() for node in part.nodes if not node.domain and node.op != "Identity"}

    def walk(self) -> Iterator[Graph]:
        """This graph and all those nested in it, depth first."""
        yield self
        for node in self.nodes:
            for graph in node.subgraphs():
                yield from graph.walk()
