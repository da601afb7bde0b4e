"""Turns expressions into a model graph."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping

from strida.errors import InputError, ModelError
from strida.expr.expression import Expr, Operand
from strida.expr.promotion import as_expr, common_type
from strida.expr.trace import ARGUMENT, CONSTANT, INPUT, MODEL, PARAMETER, TracedBlock, TracedOp, check_visible
from strida.ir.dtypes import Array
from strida.ir.graph import OWN_DOMAIN, Graph, Node
from strida.ir.graph_builder import Names
from strida.ir.rename import inline
from strida.limits import PHYSICAL_MEMORY
from strida.runtime.compiled import Compiled, EntryPoint
from strida.runtime.reference import ReferenceBackend
from strida.runtime.run import Run
from strida.runtime.session import Session


def graph_of(outputs: Mapping[str, Operand], updates: Mapping[Expr, Operand]) -> Graph:
    if not isinstance(outputs, Mapping) or not all(isinstance(name, str) and name for name in outputs):
        raise InputError('build takes a dict from names to expressions, such as {"y": y}')
    if not outputs and not updates:
        raise InputError("a model needs at least one output or update")
    results = {name: as_expr(value) for name, value in outputs.items()}
    state = {parameter: _new_value(parameter, value) for parameter, value in updates.items()}
    trace = _trace_behind([*results.values(), *state, *state.values()])
    assembler = _Assembler(Names(_chosen_names(trace, results)))
    for traced in trace:
        assembler.add(traced)
    main = assembler.graphs[None]
    for name, x in results.items():
        main.outputs.append(x._abstract.info(name if name in x._names else assembler.copy(x, name, main)))
    for parameter, x in state.items():
        name = assembler.first_name[parameter]
        main.state[name] = assembler.copy(x, assembler.names.fresh(f"{name}_next"), main)
    return main


def evaluate(x: Expr) -> Array:
    """In NumPy, since code that runs once would not repay compiling it."""
    if inputs := [traced.outputs[0]._names[0] for traced in _trace_behind([x]) if traced.op == INPUT]:
        raise InputError(f"{x!r} depends on the input {inputs[0]!r}; pass it to strida.build and run that model")
    graph = graph_of({x.name or "#value": x}, {})
    session = Session(Compiled(graph, ReferenceBackend(), EntryPoint()), PHYSICAL_MEMORY)
    result: Array = session.run({}, Run(session.token, PHYSICAL_MEMORY))[graph.outputs[0].name]
    return result


def _new_value(parameter: Expr, value: Operand) -> Expr:
    if not isinstance(parameter, Expr) or parameter._traced.op != PARAMETER:
        raise InputError(f"the keys of updates must be made by expr.parameter, and {parameter!r} is not")
    x = as_expr(value)
    shape = x._abstract.shape
    fits = shape is None or (
        len(shape) == parameter.ndim
        and all(a == b for a, b in zip(shape, parameter.shape, strict=True) if isinstance(a, int))
    )
    if not fits or common_type(parameter, value) != parameter.dtype:
        raise ModelError(f"{parameter!r} keeps its type and shape, but its new value is {x!r}")
    x = as_expr(value, parameter.dtype)
    return x if shape == parameter._abstract.shape else x.reshape(parameter.shape)  # checks open sizes in each run


def _trace_behind(roots: Iterable[Expr]) -> list[TracedOp]:
    """In the order in which they were made. It does not recurse, as chains can be very deep."""
    pending = list(roots)
    for x in pending:
        check_visible(x, None)
    found: set[TracedOp] = set()
    while pending:
        if (traced := pending.pop()._traced) not in found:
            found.add(traced)
            pending += traced.reads()
    return sorted(found, key=lambda traced: traced.serial)


def _chosen_names(trace: Iterable[TracedOp], results: Mapping[str, Expr]) -> Iterable[str]:
    owners = dict(results)
    claims = [(name, x) for traced in trace for x in traced.outputs for name in x._names]
    for name, x in claims:
        if owners.setdefault(name, x) is not x:
            raise ModelError(f"the name {name!r} is used twice, for {x!r} and for {owners[name]!r}")
    return owners


class _Assembler:
    """Adds each operator to the graph of its block."""

    def __init__(self, names: Names) -> None:
        self.names = names
        self.graphs: dict[TracedBlock | None, Graph] = defaultdict(Graph)
        self.first_name: dict[Expr, str] = {}
        self.weights: dict[int, str] = {}  # by the identity of the array

    def name_of(self, x: Expr) -> str:
        return x.name or self.first_name[x]

    def copy(self, x: Expr, name: str, graph: Graph) -> str:
        graph.nodes.append(Node("Identity", [self.name_of(x)], [name]))
        return name

    def add(self, traced: TracedOp) -> None:
        graph = self.graphs[traced.block]
        inputs = ["" if x is None else self.name_of(x) for x in traced.inputs]
        outputs = [x._names[0] if x._names else self.names.fresh(traced.op) for x in traced.outputs]
        self.first_name.update(zip(traced.outputs, outputs, strict=True))
        if traced.op in (INPUT, ARGUMENT):
            graph.inputs += [x._abstract.info(name) for name, x in zip(outputs, traced.outputs, strict=True)]
        elif traced.op in (CONSTANT, PARAMETER):
            graph.initializers[outputs[0]] = traced.attributes["value"]
        elif traced.op == MODEL:
            results = self._inline(traced.attributes["graph"], inputs, graph)
            graph.nodes += [Node("Identity", [old], [new]) for old, new in zip(results, outputs, strict=True)]
        else:
            given = traced.attributes.items()
            attributes = {
                key: self._subgraph(key, value) if isinstance(value, TracedBlock) else value for key, value in given
            }
            graph.nodes.append(Node(traced.op, inputs, outputs, attributes, "", traced.domain, traced.opset))
            if traced.op == "While":
                graph.nodes[-1].domain, graph.nodes[-1].opset = OWN_DOMAIN, 1
        # Readers use the last name, so that no name is left on a node that nothing needs.
        for x in traced.outputs:
            graph.nodes += [Node("Identity", [old], [new]) for old, new in itertools.pairwise(x._names)]

    def _subgraph(self, name: str, block: TracedBlock) -> Graph:
        graph = self.graphs[block]
        graph.name = name
        # ONNX wants each output to be a tensor of its own that the subgraph makes.
        graph.outputs = [x._abstract.info(self.copy(x, self.names.fresh("result"), graph)) for x in block.results]
        return graph

    def _inline(self, model: Graph, arguments: list[str], graph: Graph) -> list[str]:
        """A model that is called twice stores its weights once."""
        main, copy = self.graphs[None], Graph()
        results = inline(model, arguments, copy, self.names)
        for name, array in copy.initializers.items():
            if name in copy.state or self.weights.setdefault(id(array), name) == name:
                main.initializers[name] = array
            else:
                graph.nodes.append(Node("Identity", [self.weights[id(array)]], [name]))
        graph.nodes += copy.nodes
        main.state |= copy.state
        return results
