"""The table of operators, and how a node's inputs and attributes reach an operator's function."""

from __future__ import annotations

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from strida.errors import ModelError, UnsupportedError
from strida.ir.dtypes import FLOAT32, is_half
from strida.ir.graph import Node
from strida.ir.tensor import Tensor
from strida.lazy import lazy

Function = TypeVar("Function", bound=Callable[..., Any])

MICROSOFT = "com.microsoft"


@dataclass(frozen=True)
class Operator:
    """Inputs arrive by position, an omitted one as None. Attributes arrive by name, so one parameter serves what
    an old opset gave as an attribute and a new one as an input. A parameter called `node` gets the node.
    """

    function: Callable[..., Any]
    widen: bool = False
    random: bool = False
    ignored: tuple[str, ...] = ()

    @lazy
    def parameters(self) -> frozenset[str]:
        return frozenset(inspect.signature(self.function).parameters)

    def misuse(self, node: Node) -> str | None:
        """Why the node's inputs and attributes do not fit the function, if they do not."""
        keywords = [key for key in (*node.attributes, "node") if key in self.parameters]
        try:
            inspect.signature(self.function).bind(*filter(None, node.inputs), **dict.fromkeys(keywords))
        except TypeError as error:
            return str(error)
        return None

    def __call__(self, node: Node, inputs: Sequence[Any]) -> list[Any]:
        """One result for each of the node's outputs, up to the last that it uses."""
        keywords = {key: value for key, value in node.attributes.items() if key not in self.ignored}
        if unknown := sorted(keywords.keys() - self.parameters):
            raise UnsupportedError(f"the attribute {', '.join(unknown)} is not supported")
        if "node" in self.parameters:
            keywords["node"] = node
        inputs = list(inputs)
        while inputs and not node.inputs[len(inputs) - 1]:
            inputs.pop()
        half = inputs[0].dtype if self.widen and is_half(inputs[0].dtype) else None
        if self.widen:
            inputs = [None if x is None else x.widen() for x in inputs]
        result = self.function(*inputs, **keywords)
        results = list(result) if isinstance(result, tuple) else [result]
        if any(node.outputs[len(results) :]):
            raise ModelError(f"it has {len(node.outputs)} outputs, but gives only {len(results)}")
        if half is not None:
            results = [x.cast(half) if isinstance(x, Tensor) and x.dtype == FLOAT32 else x for x in results]
        return results


_lowerings: dict[tuple[str, str], Operator] = {}
_host_steps: dict[tuple[str, str], Operator] = {}


def operator(
    *names: str, domain: str = "", widen: bool = False, random: bool = False, ignored: Sequence[str] = ()
) -> Callable[[Function], Function]:
    """Registers a function from tensors to a tensor, or to a tuple of them.

    `widen` computes on halves in float32 and rounds once at the end. `random` keeps the result from being folded.
    `ignored` lists attributes that do not affect the result; any other unknown attribute is an error.
    """
    return _registrar(_lowerings, names, domain, widen=widen, random=random, ignored=tuple(ignored))


def host_operator(*names: str, domain: str = "", ignored: Sequence[str] = ()) -> Callable[[Function], Function]:
    """Registers a function on NumPy arrays, lists of them (sequences) and None (an empty optional).

    It runs between two plans and counts as a host step. An operator that also has a lowering comes here only when
    an input is not a numeric tensor or the lowering raises NeedsHost. It must not change its inputs.
    """
    return _registrar(_host_steps, names, domain, ignored=tuple(ignored))


def _registrar(
    table: dict[tuple[str, str], Operator], names: Sequence[str], domain: str, **options: Any
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        for name in names:
            assert (domain, name) not in table, f"{name} is defined twice"
            table[domain, name] = Operator(function, **options)
        return function

    return register


@functools.cache
def tables() -> tuple[dict[tuple[str, str], Operator], dict[tuple[str, str], Operator]]:
    """The lowerings and the host steps by (domain, name). Importing an operator's module is what registers it."""
    library = importlib.import_module("strida.ops.library")
    for module in pkgutil.walk_packages(library.__path__, f"{library.__name__}."):
        importlib.import_module(module.name)
    return _lowerings, _host_steps


def lowering_of(node: Node) -> Operator | None:
    return tables()[0].get((node.domain, node.op))


def host_step_of(node: Node) -> Operator | None:
    return tables()[1].get((node.domain, node.op))
