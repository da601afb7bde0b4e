"""Compiles a graph for the weights of one module, and again when they change."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch

from strida.api import Options, model_of
from strida.formats.fingerprint import as_file, digest_of_array
from strida.formats.torch.emitter import in_pairs
from strida.formats.torch.fx import array_of
from strida.ir.dtypes import Array
from strida.ir.graph import Graph
from strida.runtime.model import Model
from strida.torch_backend.signature import Port
from strida.torch_backend.watching import WATCHER, addresses, is_marked

_MOST_CHANGES = 2  # a weight that changes more often becomes an input, as compiling takes far longer than a run
_WORTH_A_WARNING = 1 << 24  # bytes that are compared in each call


class Weight:
    def __init__(self, port: Port) -> None:
        self.port, self.changes = port, -1
        self.array: Array = np.empty(0)
        self.address, self.digest = list[int](), ""
        self.generation: int | None = None
        self.copy: bytearray | None = None  # of one whose writes go unnoticed, to compare it with

    def refresh(self, tensor: torch.Tensor, frozen: bool) -> bool:
        """Whether a model that was made of `array` is out of date."""
        address = addresses([tensor])
        moved = address != self.address
        if not moved and self.generation is not None and self.generation == WATCHER.generation(tensor):
            return False
        if not moved and self.copy is not None and self.is_as_copied(tensor):
            return False
        array = self._content(tensor, moved)
        self.generation = WATCHER.generation(tensor)
        self.copy = bytearray(_bytes(array)) if self.generation is None and not frozen else None
        old, self.digest, self.address = self.digest, digest_of_array(array), address
        self.changes += self.digest != old
        if moved or self.digest != old:
            self.array = array
        return moved or self.digest != old

    def _content(self, tensor: torch.Tensor, moved: bool) -> Array:
        """On the CPU it is the tensor's own memory. Asking for that again would count as a write."""
        if tensor.is_cpu and not moved:
            return self.array
        return in_pairs(array_of(tensor).transpose(self.port.order or range(tensor.ndim)))

    def is_as_copied(self, tensor: torch.Tensor) -> bool:
        # Unlike bytes and memoryviews, a bytearray compares with any buffer by `memcmp`.
        return bool(operator.eq(self.copy, _bytes(self._content(tensor, False))))


def _bytes(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


class Binding:
    """The model for one set of tensors. Dynamo runs one graph for all modules of the same class."""

    def __init__(self, graph: Graph, ports: Mapping[int, Port], options: Options, frozen: bool) -> None:
        self.graph, self.options, self.frozen = graph, options, frozen
        self.weights = {position: Weight(port) for position, port in ports.items()}
        # The model, the arguments that are compiled into it, and how those were when they were last looked at.
        self.current: tuple[Model, frozenset[int]] | None = None
        self.seen: tuple[int, list[int]] = -1, []
        self.marked: list[int] = []
        self.compared: list[int] = []

    def model_for(self, args: tuple[torch.Tensor, ...]) -> tuple[Model, frozenset[int]]:
        if self.current and self.frozen:
            return self.current
        with WATCHER.lock:
            if not (self.current and self._is_unchanged(args)):
                self._refresh(args)
            assert self.current
            return self.current

    def _is_unchanged(self, args: tuple[torch.Tensor, ...]) -> bool:
        return (
            self.seen == (WATCHER.epoch, addresses([args[n] for n in self.weights]))
            and all(map(is_marked, [args[n] for n in self.marked]))
            and all(self.weights[n].is_as_copied(args[n]) for n in self.compared)
        )

    def _refresh(self, args: tuple[torch.Tensor, ...]) -> None:
        for position, weight in self.weights.items():
            if weight.refresh(args[position], self.frozen):
                self.current = None
        self.weights = {n: weight for n, weight in self.weights.items() if weight.changes <= _MOST_CHANGES}
        self.seen = WATCHER.epoch, addresses([args[n] for n in self.weights])
        self.marked = [n for n, weight in self.weights.items() if weight.generation is not None]
        self.compared = [n for n, weight in self.weights.items() if weight.copy is not None]
        if self.current is None:
            self.current = self._compiled(), frozenset(self.weights)

    def _compiled(self) -> Model:
        if (size := sum(self.weights[n].array.nbytes for n in self.compared)) > _WORTH_A_WARNING:
            warnings.warn(
                f"{size >> 20} MB of weights lie in memory that PyTorch shares with NumPy or a file, so each call "
                'reads them to see if they have changed. If they never do, compile with options={"frozen": True}',
                stacklevel=1,
            )
        named = {weight.port.name: weight for weight in self.weights.values()}
        graph = replace(
            self.graph,
            inputs=[info for info in self.graph.inputs if info.name not in named],
            initializers=self.graph.initializers | {name: weight.array for name, weight in named.items()},
        )
        return model_of(as_file(graph, {name: weight.digest for name, weight in named.items()}), self.options)
