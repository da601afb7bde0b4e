"""Turns expressions into a model graph."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping

from strida.errors import InputError, ModelError
from strida.expr.expression import Expr, Operand
from strida.expr.promotion import as_expr, common_type
from strida.expr.steps import ARGUMENT, CONSTANT, INPUT, MODEL, PARAMETER, Block, Step, check_visible
from strida.ir.dtypes import Array
from strida.ir.graph import OWN_DOMAIN, Graph, Node, TensorInfo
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
    steps = _steps_behind([*results.values(), *state, *state.values()])
    assembler = _Assembler(Names(_chosen_names(steps, results)))
    for step in steps:
        assembler.add(step)
    main = assembler.graphs[None]
    for name, x in results.items():
        main.outputs.append(_info(name if name in x._names else assembler.copy(x, name, main), x))
    for parameter, x in state.items():
        name = assembler.first_name[parameter]
        main.state[name] = assembler.copy(x, assembler.names.fresh(f"{name}_next"), main)
    return main


def evaluate(x: Expr) -> Array:
    """In NumPy, since code that runs once would not repay compiling it."""
    if inputs := [step.outputs[0]._names[0] for step in _steps_behind([x]) if step.op == INPUT]:
        raise InputError(f"{x!r} depends on the input {inputs[0]!r}; pass it to strida.build and run that model")
    graph = graph_of({x.name or "#value": x}, {})
    session = Session(Compiled(graph, ReferenceBackend(), EntryPoint()), PHYSICAL_MEMORY)
    result: Array = session.run({}, Run(session.token, PHYSICAL_MEMORY))[graph.outputs[0].name]
    return result


def _new_value(parameter: Expr, value: Operand) -> Expr:
    if not isinstance(parameter, Expr) or parameter._step.op != PARAMETER:
        raise InputError(f"the keys of updates must be made by expr.parameter, and {parameter!r} is not")
    x = as_expr(value)
    shape = x._sketch.shape
    fits = shape is None or (
        len(shape) == parameter.ndim
        and all(a == b for a, b in zip(shape, parameter.shape, strict=True) if isinstance(a, int))
    )
    if not fits or common_type(parameter, value) != parameter.dtype:
        raise ModelError(f"{parameter!r} keeps its type and shape, but its new value is {x!r}")
    x = as_expr(value, parameter.dtype)
    return x if shape == parameter._sketch.shape else x.reshape(parameter.shape)  # checks open sizes in each run


def _steps_behind(roots: Iterable[Expr]) -> list[Step]:
    """In the order in which they were made. It does not recurse, as chains can be very deep."""
    pending = list(roots)
    for x in pending:
        check_visible(x, None)
    found: set[Step] = set()
    while pending:
        if (step := pending.pop()._step) not in found:
            found.add(step)
            pending += step.reads()
    return sorted(found, key=lambda step: step.serial)


def _chosen_names(steps: Iterable[Step], results: Mapping[str, Expr]) -> Iterable[str]:
    owners = dict(results)
    claims = [(name, x) for step in steps for x in step.outputs for name in x._names]
    for name, x in claims:
        if owners.setdefault(name, x) is not x:
            raise ModelError(f"the name {name!r} is used twice, for {x!r} and for {owners[name]!r}")
    return owners


def _info(name: str, x: Expr) -> TensorInfo:
    if (shape := x._sketch.shape) is None:
        return TensorInfo(name, x.dtype)
    return TensorInfo(name, x.dtype, tuple(size if isinstance(size, int) else str(size) for size in shape))


class _Assembler:
    """Adds each step to the graph of its block."""

    def __init__(self, names: Names) -> None:
        self.names = names
        self.graphs: dict[Block | None, Graph] = defaultdict(Graph)
        self.first_name: dict[Expr, str] = {}
        self.weights: dict[int, str] = {}  # by the identity of the array

    def name_of(self, x: Expr) -> str:
        return x.name or self.first_name[x]

    def copy(self, x: Expr, name: str, graph: Graph) -> str:
        graph.nodes.append(Node("Identity", [self.name_of(x)], [name]))
        return name

    def add(self, step: Step) -> None:
        graph = self.graphs[step.block]
        inputs = ["" if x is None else self.name_of(x) for x in step.inputs]
        outputs = [x._names[0] if x._names else self.names.fresh(step.op) for x in step.outputs]
        self.first_name.update(zip(step.outputs, outputs, strict=True))
        if step.op in (INPUT, ARGUMENT):
            graph.inputs += map(_info, outputs, step.outputs)
        elif step.op in (CONSTANT, PARAMETER):
            graph.initializers[outputs[0]] = step.attributes["value"]
        elif step.op == MODEL:
            results = self._inline(step.attributes["graph"], inputs, graph)
            graph.nodes += [Node("Identity", [old], [new]) for old, new in zip(results, outputs, strict=True)]
        else:
            given = step.attributes.items()
            attributes = {
                key: self._subgraph(key, value) if isinstance(value, Block) else value for key, value in given
            }
            graph.nodes.append(Node(step.op, inputs, outputs, attributes))
            if step.op == "While":
                graph.nodes[-1].domain, graph.nodes[-1].opset = OWN_DOMAIN, 1
        # Readers use the last name, so that no name is left on a node that nothing needs.
        for x in step.outputs:
            graph.nodes += [Node("Identity", [old], [new]) for old, new in itertools.pairwise(x._names)]

    def _subgraph(self, name: str, block: Block) -> Graph:
        graph = self.graphs[block]
        graph.name = name
        # ONNX wants each output to be a tensor of its own that the subgraph makes.
        graph.outputs = [_info(self.copy(x, self.names.fresh("result"), graph), x) for x in block.results]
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
