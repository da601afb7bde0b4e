"""Traces Dynamo's graph, which calls PyTorch's Python functions, down to ATen's operators."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast

from strida.formats.torch.aten import AtenGraph
from strida.formats.torch.fx import aten_graph, traced

_PRODUCT = re.compile(r"linear$|mm$|matmul|einsum|conv(?!ert)|attention|transformer|lstm|gru|rnn")
_HALVES = {"float16": "fp16", "bfloat16": "bf16"}


def in_aten(module: torch.fx.GraphModule) -> AtenGraph:
    fakes = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
    parts = [part for part in module.modules() if isinstance(part, torch.fx.GraphModule)]
    for part in parts:
        _apply_autocast(part)
    # It is the dispatcher that carries out `vmap` and its kin, so they can only be traced beneath it.
    modules = {getattr(node.target, "__module__", None) or "" for part in parts for node in part.graph.nodes}
    is_transformed = any("_functorch" in name for name in modules)

    def run(*args: Any) -> Any:
        """Dynamo wraps a float that may change in a tensor. Given its symbol, an operator can guard its value."""
        for arg, fake in zip(args, fakes, strict=True):
            if isinstance(symbol := getattr(fake, "item_memo", None), torch.SymFloat):
                arg.item_memo = symbol
        return module(*args)

    with torch.set_grad_enabled(torch.is_grad_enabled()):  # the graph may leave another mode behind
        return aten_graph(traced(run, fakes, not is_transformed), keep_fakes=True)


def precision_of(graph: AtenGraph) -> str:
    """16 bits if PyTorch would compute every product in them, as under autocast. They then reach the tensor cores."""
    types = set(_types_of_products(graph))
    return _HALVES.get(types.pop(), "fp32") if len(types) == 1 else "fp32"


def _types_of_products(graph: AtenGraph) -> Iterator[str]:
    for call in graph.calls:
        if _PRODUCT.search(call.op) and call.results and call.results[0]:
            yield call.results[0].dtype.name
        for inner in (x for x in call.args if isinstance(x, AtenGraph)):
            yield from _types_of_products(inner)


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
