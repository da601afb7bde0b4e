"""Runs a translated graph on PyTorch's tensors, which it reads and gives without copying them."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from strida.api import Options
from strida.errors import UnsupportedError
from strida.formats.torch.fx import array_of
from strida.ir.graph import Graph
from strida.torch_backend.signature import Alias, Port, Signature, inverse
from strida.torch_backend.watching import make_watchable
from strida.torch_backend.weights import Binding


class CompiledGraph:
    def __init__(
        self, graph: Graph, signature: Signature, options: Options, frozen: bool, needs_gradient: Sequence[int]
    ) -> None:
        """`needs_gradient` has the results that autograd would have followed."""
        self.needs_gradient = [n for n in needs_gradient if isinstance(signature.results[n], Port)]
        self.graph, self.signature, self.options, self.frozen = graph, signature, options, frozen
        self.on_cuda = options.get("device") == "cuda"
        self.bindings: dict[tuple[int, ...], tuple[Binding, list[weakref.ref[torch.Tensor]]]] = {}

    def __call__(self, *args: Any) -> list[Any]:
        signature, outputs = self.signature, {}
        if self.graph.outputs:
            model, built_in = self._binding(args).model_for(args)
            feeds = {x.name: self._lent(args[n], x) for n, x in signature.inputs.items() if n not in built_in}
            outputs = model.run(feeds)
        for position, port in signature.updates.items():
            args[position].detach().copy_(_borrowed(outputs[port.name], port))
        results = [_borrowed(outputs[x.name], x) if isinstance(x, Port) else x for x in signature.results]
        for position in self.needs_gradient:
            results[position] = _InferenceOnly.apply(_ANCHOR, [results[position]])
        return [self._view(x, args, results) if isinstance(x, Alias) else x for x in results]

    def _binding(self, args: Sequence[Any]) -> Binding:
        """It is dropped with the first of its weights, so it neither keeps a module alive nor meets a reused id."""
        weights, bindings = [args[position] for position in self.signature.weights], self.bindings
        if (found := bindings.get(key := tuple(map(id, weights)))) is None:
            if not self.frozen:
                make_watchable(weights)
            ports = {position: self.signature.inputs[position] for position in self.signature.weights}
            references = [weakref.ref(x, lambda _: bindings.pop(key, None)) for x in weights]
            found = bindings[key] = Binding(self.graph, ports, self.options, self.frozen), references
        return found[0]

    def _lent(self, x: Any, port: Port) -> Any:
        if port.device is None:
            return np.asarray(x)
        x = x.detach().permute(port.order) if port.order else x.detach()
        x = torch.view_as_real(x.resolve_conj()) if port.is_complex else x
        return x.contiguous() if x.is_cuda and self.on_cuda else array_of(x)

    def _view(self, alias: Alias, args: Sequence[Any], results: Sequence[Any]) -> torch.Tensor:
        known = {symbol: args[position] for symbol, position in self.signature.symbols.items()}

        def number(formula: Any) -> int:
            return formula if isinstance(formula, int) else int(formula.xreplace(known))

        owner, (sizes, strides, offset) = (args if alias.of_argument else results)[alias.position], alias.geometry
        return owner.as_strided([*map(number, sizes)], [*map(number, strides)], owner.storage_offset() + number(offset))


def _borrowed(result: Any, port: Port) -> Any:
    if port.device is None:
        return np.asarray(result).item()
    if not isinstance(result, np.ndarray):
        tensor = torch.from_dlpack(result)
    elif result.dtype.isbuiltin == 1:
        tensor = torch.from_numpy(result)
    else:
        tensor = torch.from_numpy(result.view(f"i{result.itemsize}")).view(getattr(torch, result.dtype.name))
    tensor = tensor if tensor.device == port.device else tensor.to(port.device)
    tensor = torch.view_as_complex(tensor) if port.is_complex else tensor
    return tensor.permute(inverse(port.order)) if port.order else tensor


class _InferenceOnly(torch.autograd.Function):  # type: ignore[misc]
    """Makes `backward` fail, where it would otherwise leave the compiled part of a network untrained without a word."""

    @staticmethod
    def forward(context: Any, anchor: torch.Tensor, results: list[torch.Tensor]) -> torch.Tensor:
        return results[0].detach()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> None:
        raise UnsupportedError('backend="strida" is for inference; call the original module to take gradients')


with torch.inference_mode(False):
    _ANCHOR = torch.empty(0, requires_grad=True)
