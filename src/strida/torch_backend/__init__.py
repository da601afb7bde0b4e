"""What `torch.compile(module, backend="strida")` calls. PyTorch finds it through an entry point."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from strida.api import Options
from strida.errors import InputError
from strida.torch_backend.calling import CompiledGraph
from strida.torch_backend.signature import translated
from strida.torch_backend.tracing import in_aten, precision_of

__all__ = ["compile_graph"]

_OPTIONS = ("threads", "precision", "memory_limit", "placement", "runtime", "device", "frozen")


def compile_graph(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """`options` are those of `strida.load`, and `frozen`. `mode` only tunes PyTorch's own back end."""
    given: Any = dict(options or {})
    if unknown := given.keys() - _OPTIONS:
        raise InputError(f"the strida back end has no option {min(unknown)!r}; it has {', '.join(_OPTIONS)}")
    frozen = bool(given.pop("frozen", False))
    graph, signature = translated(aten := in_aten(module), example_inputs)
    defaults = Options(device="cuda" if signature.uses_cuda else "cpu", threads=torch.get_num_threads())
    if given.get("device", defaults["device"]) == "cuda" and "runtime" not in given:
        defaults["precision"] = precision_of(aten)
    results = [getattr(x, "meta", {}).get("example_value") for x in module.graph.output_node().args[0]]
    followed = [position for position, x in enumerate(results) if getattr(x, "requires_grad", False)]
    compiled = CompiledGraph(graph, signature, given if "runtime" in given else defaults | given, frozen, followed)
    switches = [node for node in module.graph.nodes if node.target is torch._C._set_grad_enabled]
    if not switches:
        return compiled

    def switching(*args: Any) -> Any:
        """A graph break inside `no_grad` makes the graph before it switch the mode for the code after it."""
        results = compiled(*args)
        torch._C._set_grad_enabled(*switches[-1].args)
        return results

    return switching
