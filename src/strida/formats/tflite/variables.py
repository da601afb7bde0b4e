"""What lasts from run to run. It is worked out for the whole file, so that all signatures agree on their state."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from strida.formats.tflite.model import Model, Operator, Subgraph, Tensor
from strida.ir.dtypes import Array
from strida.ir.graph_builder import GraphBuilder, Names


def handle_key(options: Any) -> tuple[bytes, bytes]:
    """What tells the variable of a VAR_HANDLE from the others."""
    return options.Container() or b"", options.SharedName() or b""


class Variables:
    """`names` has the name of each variable: by its handle's key, its tensor, or the subgraph that CALL_ONCE runs.

    Those in use become initializers of `main`, whose other names keep clear of them.
    """

    def __init__(self, model: Model, name: str) -> None:
        self.model = model
        self.names = _names(model)
        self.main = GraphBuilder(name, Names(self.names.values()))
        self.initial = self.main.graph.initializers
        self._read: set[str] = set()
        self._samples: dict[str, Tensor] = {}  # the first tensor that goes into or comes out of each variable
        self._writers: dict[str, set[int]] = {}  # the entry points that assign it
        self._constants: dict[str, Array] = {}  # what CALL_ONCE first gives it
        for entry in model.entries:
            self._survey(entry, entry, {}, set())

    def _survey(self, entry: int, index: int, handles: dict[Tensor, str], seen: set[Hashable]) -> None:
        """Notes the uses of variables in the subgraph `index`, whose inputs include `handles`."""
        if (call := (index, *handles.values())) in seen:
            return
        seen.add(call)
        for operator in self.model.subgraphs[index].operators:
            match operator:
                case Operator("VAR_HANDLE", _, [handle]):
                    handles[handle] = self.names[handle_key(operator.options)]
                case Operator("READ_VARIABLE", [Tensor() as handle], [value]) if handle in handles:
                    self._samples.setdefault(handles[handle], value)
                case Operator("ASSIGN_VARIABLE", [Tensor() as handle, Tensor() as value]) if handle in handles:
                    self._samples.setdefault(handles[handle], value)
                    self._writers.setdefault(handles[handle], set()).add(entry)
                case Operator("CALL_ONCE") if (constants := self.constants_of(operator.callees[0])) is not None:
                    self._constants = constants | self._constants
                case _:
                    given = operator.inputs[operator.name == "IF" :]  # its first input is the condition
                    for callee in operator.callees:
                        passed = zip(self.model.subgraphs[callee].inputs, given, strict=False)
                        self._survey(entry, callee, {own: handles[x] for own, x in passed if x in handles}, seen)
                    if operator.name == "WHILE":
                        carried = zip(operator.outputs, given, strict=False)
                        handles |= {result: handles[x] for result, x in carried if x in handles}

    def constants_of(self, index: int) -> dict[str, Array] | None:
        """What the subgraph gives the variables, if all that it does is assign constants."""
        handles, constants = {}, {}
        for step in self.model.subgraphs[index].operators:
            match step.name, step.inputs:
                case "VAR_HANDLE", _:
                    handles[step.outputs[0]] = self.names[handle_key(step.options)]
                case "ASSIGN_VARIABLE", [Tensor() as handle, Tensor(data=np.ndarray() as data)] if handle in handles:
                    constants[handles[handle]] = data
                case (("HASHTABLE" | "HASHTABLE_IMPORT"), _):
                    pass  # a table is a constant wherever it is read
                case _:
                    return None
        return constants

    def use(self, variable: str, like: Tensor) -> None:
        """Makes the variable's initializer. One that the file gives no value starts as zeros."""
        self._read.add(variable)
        if variable not in self.initial:
            like = self._samples.get(variable, like)
            like.check_fits_in_memory()
            given = like.data if like.is_variable else self._constants.get(variable)
            self.initial[variable] = np.full(like.default_shape, like.zero) if given is None else given

    def assigned_elsewhere(self, entry: int) -> list[str]:
        """The variables in use that another entry point may change."""
        return [name for name, writers in self._writers.items() if name in self._read and writers - {entry}]


def _names(model: Model) -> dict[Hashable, str]:
    entries = [model.subgraphs[index] for index in model.entries]
    taken = {tensor.name for subgraph in entries for tensor in subgraph.tensors if not tensor.is_variable}
    taken |= {tensor.name for subgraph in entries for tensor in subgraph.inputs + subgraph.outputs}
    taken |= {alias for signature in model.signatures.values() for alias in (*signature.inputs, *signature.outputs)}
    stems = {key: stem for subgraph in model.subgraphs for key, stem in _stems(subgraph)}
    names = Names(taken)
    return {key: names.fresh(stem or "variable") for key, stem in stems.items()}


def _stems(subgraph: Subgraph) -> Iterator[tuple[Hashable, str]]:
    yield from ((tensor, tensor.name) for tensor in subgraph.tensors if tensor.is_variable)
    for operator in subgraph.operators:
        if operator.name == "VAR_HANDLE":
            key = handle_key(operator.options)
            yield key, key[1].decode(errors="replace")
        elif operator.name == "CALL_ONCE":
            yield operator.callees[0], "uninitialized"
