"""If, While, Loop and Scan inside a plan. Where that cannot be, the host follows the flow instead."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from strida.errors import ModelError, StridaError, UnsupportedError
from strida.ir import flow, guards
from strida.ir.dtypes import INT64
from strida.ir.graph import OWN_DOMAIN, Graph, Node
from strida.ir.guards import NeedsValue
from strida.ir.ranks import ignores_rank
from strida.ir.sizes import Size, Sym
from strida.ir.tensor import Tensor, as_tensor, constant
from strida.ops.context import NeedsHost, current
from strida.ops.known import known_bool, known_size
from strida.ops.registry import operator


@contextmanager
def _or_on_host() -> Iterator[None]:
    """A subgraph that is never reached may be invalid, so an error here only sends the node to the host."""
    if not current().native_flow:
        raise NeedsHost("the run is traced")
    try:
        yield
    except (flow.ShapesChange, StridaError) as error:
        raise NeedsHost(str(error)) from None


def _unless_true(condition: Tensor | None) -> Tensor | None:
    return None if condition is None or (condition.is_constant and known_bool(condition)) else condition


def _known_now(condition: Tensor) -> bool | None:
    """The condition, unless it depends on data."""
    context = current()
    first, context.first = context.first, False
    try:
        return known_bool(condition)
    except NeedsValue:
        return None
    finally:
        context.first = first


def _settled(values: Sequence[Tensor], is_free: Callable[[int], bool]) -> list[Tensor]:
    """Makes a vector of each scalar whose rank does not matter, as another path may give one in its place."""
    return [x.reshape((1,)) if x.rank == 0 and is_free(number) else x for number, x in enumerate(values)]


@operator("If")
def if_(condition: Tensor, *, then_branch: Graph, else_branch: Graph, node: Node) -> tuple[Tensor, ...]:
    inline, graphs = current().inline, current().graphs

    def is_free(number: int) -> bool:
        return all(ignores_rank(name, graphs) for name in node.outputs[number : number + 1])

    def side(graph: Graph) -> Callable[[], list[Tensor]]:
        return lambda: _settled(inline(graph, []), is_free)

    with _or_on_host():
        # A condition on shapes or flags picks its branch now, which then fuses with what is around it.
        if (taken := _known_now(condition)) is None:
            return tuple(flow.branch(condition, side(then_branch), side(else_branch)))
        return tuple(inline(then_branch if taken else else_branch, []))


def _looped(
    body: Callable[[Size, list[Tensor]], flow.Trip], initial: Sequence[Tensor], trips: Size | None, going: Tensor | None
) -> tuple[list[Tensor], list[Tensor]]:
    """Some values get their shapes on the first trip: a tensor list starts empty, and a variable that the body sets may
    start as a stand-in of another rank. If that trip is sure to be made, it is peeled off.
    """

    def starts() -> bool:
        return (trips is None or guards.surely_at_most(1, trips)) and (going is None or bool(_known_now(going)))

    has_list = trips is None and any(x.is_empty for x in initial) and starts()
    try:
        return flow.loop(body, initial, trips, going, may_grow=not has_list)
    except flow.ShapesChange as error:
        if not (has_list or (isinstance(error, flow.RankChanges) and starts())):
            raise
    if (first := body(0, list(initial))).stacked:
        return flow.loop(body, initial, trips, going, may_grow=True)
    rest = None if trips is None else trips - 1
    return flow.loop(lambda n, values: body(n + 1, values), first.carried, rest, first.going, may_grow=True)


@operator("While", domain=OWN_DOMAIN)
def while_(*initial: Tensor, cond: Graph, body: Graph) -> tuple[Tensor, ...]:
    inline = current().inline

    def trip(counter: Size, carried: list[Tensor]) -> flow.Trip:
        updated = inline(body, carried)
        return flow.Trip(updated, going=inline(cond, updated)[0])

    with _or_on_host():
        return tuple(_looped(trip, initial, None, inline(cond, initial)[0])[0])


@operator("Loop")
def loop(
    limit: Tensor | None = None, going: Tensor | None = None, *initial: Tensor, body: Graph, node: Node
) -> tuple[Tensor, ...]:
    inline, graphs = current().inline, current().graphs
    trips = None if limit is None else guards.larger(known_size(limit), 0)
    stacks = len(body.outputs) > len(initial) + 1
    if stacks and going is not None and (starts := _known_now(going)) is not None:  # the trips may then be known too
        trips, going = trips if starts else 0, None

    def is_free(number: int) -> bool:
        inside = all(ignores_rank(info.name, [body, *graphs]) for info in body.inputs[2 + number : 3 + number])
        return inside and all(ignores_rank(name, graphs) for name in node.outputs[number : number + 1])

    def trip(counter: Size, carried: list[Tensor]) -> flow.Trip:
        header = [as_tensor(counter, INT64), constant(True)]
        # Some exporters declare the counter and the condition with the shape [1].
        header = [x.reshape((1,)) if info.shape == (1,) else x for x, info in zip(header, body.inputs, strict=False)]
        again, *results = inline(body, header + carried)
        return flow.Trip(_settled(results[: len(carried)], is_free), results[len(carried) :], _unless_true(again))

    with _or_on_host():
        carried, stacked = _looped(trip, _settled(initial, is_free), trips, _unless_true(going))
    return (*carried, *stacked)


class ScanLayout:
    """How many of a Scan's inputs are state, and the (axis, backwards) of each scanned input and output."""

    def __init__(self, node: Node) -> None:
        given, body = node.attributes, node.attributes["body"]
        self.batched = node.opset < 9  # the first version scans each item of a batch on its own
        if self.batched and node.inputs[0]:
            raise UnsupportedError(f"{node.label}: sequence_lens is not supported")
        self.states = len(body.inputs) - given["num_scan_inputs"]

        def sides(side: str, count: int) -> list[tuple[int, int]]:
            directions = given.get(f"scan_{side}_directions", given.get("directions") if side == "input" else None)
            return list(zip(given.get(f"scan_{side}_axes", [0] * count), directions or [0] * count, strict=True))

        self.inputs = sides("input", given["num_scan_inputs"])
        self.outputs = sides("output", len(body.outputs) - self.states)


_SCAN_LAYOUT = [f"scan_{side}_{part}" for side in ("input", "output") for part in ("axes", "directions")]


@operator("Scan", ignored=["num_scan_inputs", "directions", *_SCAN_LAYOUT])
def scan(*inputs: Tensor, body: Graph, node: Node) -> tuple[Tensor, ...]:
    layout, inline = ScanLayout(node), current().inline

    def run(inputs: Sequence[Tensor]) -> list[Tensor]:
        scanned = zip(inputs[layout.states :], layout.inputs, strict=True)
        sequences = [(x.flip(axis) if backwards else x).move_axis(axis, 0) for x, (axis, backwards) in scanned]
        length = sequences[0].shape[0]
        if not all(guards.match(x.shape[0], length) for x in sequences):
            raise ModelError("the scanned inputs differ in length")

        def trip(counter: Sym, carried: list[Tensor]) -> flow.Trip:
            results = inline(body, carried + [x.select(0, counter) for x in sequences])
            return flow.Trip(results[: layout.states], results[layout.states :])

        carried, stacked = flow.loop(trip, inputs[: layout.states], length, may_grow=True)
        outputs = zip(stacked, layout.outputs, strict=True)
        return carried + [(x.flip(0) if backwards else x).move_axis(0, axis) for x, (axis, backwards) in outputs]

    def item(counter: Sym, carried: list[Tensor]) -> flow.Trip:
        return flow.Trip([], run([x.select(0, counter) for x in inputs[1:]]))

    with _or_on_host():
        return tuple(flow.loop(item, [], inputs[1].shape[0])[1] if layout.batched else run(inputs))
