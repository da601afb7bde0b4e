"""Control flow on the host, for what a plan cannot hold, and for tracing."""

from __future__ import annotations

import itertools
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from strida.devices.memory import DeviceArray
from strida.errors import ModelError
from strida.ir.dtypes import FLOAT32, Array
from strida.ir.graph import Graph, Node, TensorInfo
from strida.ops.library.control import ScanLayout
from strida.runtime.run import Run

logger = logging.getLogger("strida.flow")

Call: TypeAlias = Callable[[str, Sequence[Any]], list[Any]]  # runs the subgraph in an attribute


class Tracer:
    """Logs calls of subgraphs, which are numbered depth first; the main graph is $0."""

    def __init__(self, main: Graph) -> None:
        self.numbers = {graph: number for number, graph in enumerate(main.walk())}
        self.stack = threading.local()

    @contextmanager
    def calling(self, graph: Graph, attribute: str) -> Iterator[None]:
        depth = getattr(self.stack, "depth", 0)
        number = self.numbers.setdefault(graph, len(self.numbers))
        logger.debug("%sCall to $%d (%s)", "  " * depth, number, attribute.removesuffix("_branch"))
        self.stack.depth = depth + 1
        try:
            yield
        finally:
            self.stack.depth = depth
        logger.debug("%sReturn from $%d", "  " * depth, number)


def on_host(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, DeviceArray) else value


def bytes_of(value: Any) -> int:
    """Of a tensor, an empty optional, or lists of them."""
    return sum(map(bytes_of, value)) if isinstance(value, list) else getattr(value, "nbytes", 0)


@contextmanager
def _holding(values: list[Any], run: Run) -> Iterator[None]:
    run.hold(size := bytes_of(values))
    yield
    run.held_bytes -= size


def _scalar(node: Node, array: Any) -> Any:
    if np.size(array) != 1:
        raise ModelError(f"{node.label}: expected a single value, not the shape {list(np.shape(array))}")
    return np.asarray(array).item()


def _stack(node: Node, parts: Sequence[Array], declared: TensorInfo) -> Array:
    if not parts:  # with no trips, only the declaration says what a trip would have given
        shape = [size if isinstance(size, int) else 0 for size in declared.shape or ()]
        return np.zeros((0, *shape), declared.dtype or FLOAT32)
    if len({part.shape for part in parts}) > 1:
        raise ModelError(f'{node.label}: the scan output "{declared.name}" changes its shape between trips')
    return np.stack(parts)


def _if(node: Node, inputs: list[Any], call: Call, run: Run) -> list[Any]:
    return call("then_branch" if _scalar(node, inputs[0]) else "else_branch", [])


def _while(node: Node, carried: list[Any], call: Call, run: Run) -> list[Any]:
    while _scalar(node, call("cond", carried)[0]):
        with _holding(carried, run):
            carried = call("body", carried)
    return carried


def _loop(node: Node, inputs: list[Any], call: Call, run: Run) -> list[Any]:
    limit, going, *carried = [*inputs, None, None][: max(2, len(inputs))]
    going = np.array(True) if going is None else going
    rows = []
    for trip in itertools.count() if limit is None else range(_scalar(node, limit)):
        if not _scalar(node, going):
            break
        with _holding(carried, run):
            going, *results = call("body", [np.array(trip, np.int64), going, *carried])
        carried, row = results[: len(carried)], results[len(carried) :]
        run.hold(bytes_of(row))
        rows += [row] if row else []
    run.reserve(bytes_of(rows))  # stacking copies them
    declared = node.attributes["body"].outputs[1 + len(carried) :]
    return carried + [_stack(node, [row[i] for row in rows], info) for i, info in enumerate(declared)]


def _scan(node: Node, inputs: list[Any], call: Call, run: Run) -> list[Any]:
    layout, inputs = ScanLayout(node), list(map(on_host, inputs))
    if layout.batched:
        results = [_scan_once(node, layout, [x[row] for x in inputs[1:]], call, run) for row in range(len(inputs[1]))]
        return [np.stack(parts) for parts in zip(*results, strict=True)]
    return _scan_once(node, layout, inputs, call, run)


def _scan_once(node: Node, layout: ScanLayout, inputs: list[Any], call: Call, run: Run) -> list[Any]:
    carried, rows = inputs[: layout.states], []
    scanned = zip(inputs[layout.states :], layout.inputs, strict=True)
    sequences = [np.moveaxis(x, axis, 0)[:: -1 if backwards else 1] for x, (axis, backwards) in scanned]
    if len({len(x) for x in sequences}) != 1:
        raise ModelError(f"{node.label}: the scanned inputs differ in length")
    for items in zip(*sequences, strict=True):
        with _holding(carried, run):
            results = call("body", [*carried, *(np.asarray(x, order="C") for x in items)])
        carried = results[: layout.states]
        rows.append(results[layout.states :])
        run.hold(bytes_of(rows[-1]))
    run.reserve(bytes_of(rows))
    declared = zip(node.attributes["body"].outputs[layout.states :], layout.outputs, strict=True)
    return carried + [
        np.moveaxis(_stack(node, [row[i] for row in rows], info)[:: -1 if backwards else 1], 0, axis)
        for i, (info, (axis, backwards)) in enumerate(declared)
    ]


STEPS: dict[str, Callable[[Node, list[Any], Call, Run], list[Any]]] = {
    "If": _if,
    "While": _while,
    "Loop": _loop,
    "Scan": _scan,
}
