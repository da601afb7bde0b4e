"""Traces Dynamo's graph, which calls PyTorch's Python functions, down to ATen's operators."""

from __future__ import annotations

from typing import Any

import torch
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast

from strida.formats.torch.aten import AtenGraph
from strida.formats.torch.fx import aten_graph, traced


def in_aten(module: torch.fx.GraphModule) -> AtenGraph:
    fakes = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
    for part in module.modules():
        if isinstance(part, torch.fx.GraphModule):
            _apply_autocast(part)

    def run(*args: Any) -> Any:
        """Dynamo wraps a float that may change in a tensor. Given its symbol, an operator can guard its value."""
        for arg, fake in zip(args, fakes, strict=True):
            if isinstance(symbol := getattr(fake, "item_memo", None), torch.SymFloat):
                arg.item_memo = symbol
        return module(*args)

    with torch.set_grad_enabled(torch.is_grad_enabled()):  # the graph may leave another mode behind
        return aten_graph(traced(run, fakes), keep_fakes=True)


def _apply_autocast(module: torch.fx.GraphModule) -> None:
    """The tracer would only record the switches, and later results would then have the wrong types."""
    for switch, replacement in ((_enter_autocast, _enter), (_exit_autocast, _exit)):
        for node in module.graph.find_nodes(op="call_function", target=switch):
            node.target = replacement
            module.recompile()


def _enter(*settings: Any) -> Any:
    with torch._C.DisableTorchFunction():
        return _enter_autocast(*settings)


def _exit(mode: Any) -> None:
    with torch._C.DisableTorchFunction():
        _exit_autocast(mode)
