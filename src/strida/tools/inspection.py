"""Describes a model, even one that Strida cannot run, and the steps that it compiles to."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from strida import formats
from strida.errors import UnsupportedError
from strida.executable.steps import StepInfo
from strida.formats.files import ModelFile
from strida.ir.graph import Graph, Node, TensorInfo
from strida.ops.functions import is_supported
from strida.ops.registry import host_step_of, lowering_of
from strida.runtime.model import Model, session_of
from strida.tools.samples import make_inputs


@dataclass(frozen=True)
class OperatorUse:
    name: str  # with its domain, if that is not ONNX's own
    opset: int
    count: int
    support: str  # "compiled", "host" or "missing"


@dataclass(frozen=True)
class Summary:
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    state: list[TensorInfo]
    operators: list[OperatorUse]  # subgraphs included, the commonest first
    weight_bytes: int
    metadata: dict[str, str]
    problem: str | None  # what Strida lacks for this model
    signatures: tuple[str, ...] = ()  # the file's entry points


@dataclass(frozen=True)
class PlanStep:
    """One kernel. Its shape is in the layout that the compiler chose, with open sizes as formulas."""

    plan: int  # a PlanBreak divides a model into several plans
    kernel: str
    shape: tuple[int | str, ...]
    nodes: tuple[str, ...]
    source: str
    device: str = "cpu"


@dataclass(frozen=True)
class PlanBreak:
    node: str
    on_host: bool  # else it begins the next plan
    why: str


def inspect(source: str | os.PathLike[str] | bytes) -> Summary:
    """Reads a model without compiling it. Operators have their ONNX names, whatever the file's format."""
    try:
        graph = formats.read(ModelFile.open(source))
    except UnsupportedError as error:  # a format that needs translating has no graph without its operators
        return Summary([], [], [], [], 0, {}, str(error))
    state = [TensorInfo(name, x.dtype, x.shape) for name, x in graph.initializers.items() if name in graph.state]
    operators = _operators(graph)
    weight_bytes = sum(array.nbytes for part in graph.walk() for array in _arrays(part))
    missing = ", ".join(f"{use.name} (opset {use.opset})" for use in operators if use.support == "missing")
    problem = f"Strida lacks {missing}" if missing else None
    return Summary(
        graph.inputs, graph.outputs, state, operators, weight_bytes, graph.metadata, problem, graph.signatures
    )


def plan_of(model: Model, inputs: Mapping[str, Any] | None = None) -> list[PlanStep]:
    """Runs the model once, and lists everything that it has compiled."""
    model.clone().run(make_inputs(model, inputs))
    programs = session_of(model).compiled.programs()
    return [_plan_step(number, info) for number, program in enumerate(programs) for info in program.steps]


def breaks_of(model: Model) -> list[PlanBreak]:
    """Where the plans that the model has compiled so far end before their graphs do."""
    plans = session_of(model).compiled.usual_executor.plans()
    breaks = (PlanBreak(g.nodes[x.end].label, x.then_host, x.why_it_ends) for x, g in plans if x.end < len(g.nodes))
    return list(dict.fromkeys(breaks))


def _plan_step(plan: int, info: StepInfo) -> PlanStep:
    shape = tuple(size if isinstance(size, int) else str(size) for size in info.shape)
    return PlanStep(plan, info.kernel, shape, info.origins, info.source, info.device)


def _arrays(graph: Graph) -> list[Any]:
    """Some exporters keep the weights in Constant nodes."""
    attributes = (value for node in graph.nodes for value in node.attributes.values())
    return [*graph.initializers.values(), *(value for value in attributes if hasattr(value, "nbytes"))]


def _operators(graph: Graph) -> list[OperatorUse]:
    nodes = [node for part in graph.walk() for node in part.nodes]
    keys = [(f"{node.domain}.{node.op}" if node.domain else node.op, node.opset) for node in nodes]
    examples = dict(zip(keys, nodes, strict=True))
    return [OperatorUse(*key, count, _support(examples[key])) for key, count in Counter(keys).most_common()]


def _support(node: Node) -> str:
    if not is_supported(node):
        return "missing"
    return "host" if host_step_of(node) and not lowering_of(node) else "compiled"
