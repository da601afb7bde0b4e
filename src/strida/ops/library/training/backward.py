"""The backward pass over primitives, from a result to the buffers that are watched."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from strida.ir import flow
from strida.ir import primitives as p
from strida.ir.build import watched
from strida.ir.dtypes import is_float
from strida.ir.regions import Region
from strida.ir.sizes import Size
from strida.ir.tensor import Buffer, Map, Tensor, placed, restored
from strida.ops.context import current
from strida.ops.library.training import derivatives, products
from strida.ops.library.training.views import Part, through, total, zeros_for

_LONGEST_RECOMPUTED_CHAIN = 4


class Backward:
    """`seeds` give the gradients of some results. It goes back to the `sources`, and no further than any `outside`."""

    def __init__(self, seeds: Sequence[Part], sources: Collection[Buffer], outside: Collection[Buffer] = ()) -> None:
        self.order = p.in_order(part.view.buffer for part in seeds)
        self.active = {*sources, *outside}  # whatever depends on a source
        self.quantized: set[Buffer] = set()  # the sums of integer products among those
        self.readers: dict[Buffer, list[Buffer]] = defaultdict(list)
        for buffer in self.order:
            for x in buffer.operands:
                self.readers[x.buffer].append(buffer)
            is_lookup = isinstance(buffer, Map) and buffer.op == "gather"  # whose index passes no gradient on
            if any(x.buffer in self.active for x in buffer.operands[: 1 if is_lookup else None]):
                self.active.add(buffer)
                follows = any(x.buffer in self.quantized for x in buffer.operands)
                if not is_float(buffer.dtype) and (follows or isinstance(buffer, p.MatMul | p.Conv)):
                    self.quantized.add(buffer)
        self.parts: dict[Buffer, list[Part]] = defaultdict(list)
        self.totals: dict[Buffer, Tensor] = {}
        self.recomputed: dict[Buffer, Buffer] = {}
        self.failures: dict[str, None] = {}  # the nodes that have no gradient, each with the reason
        self.add(seeds)
        for buffer in reversed(self.order):
            if buffer in self.active and buffer not in outside:
                with placed(origin=f"the gradient of {buffer.origin}"):
                    self.visit(buffer)

    def is_wanted(self, x: Tensor) -> bool:
        return x.buffer in self.active and is_float(x.dtype)

    def add(self, parts: Iterable[Part]) -> None:
        for part in parts:
            if self.is_wanted(part.view) and not part.view.is_empty:
                self.parts[part.view.buffer].append(part)

    def gradient_of(self, x: Tensor) -> Tensor:
        """For a view that visits all of its buffer in order, but for a transposition."""
        if parts := self.parts.pop(x.buffer, None):
            self.totals[x.buffer] = total(x.buffer, parts)
        if x.buffer not in self.totals:
            return zeros_for(x.buffer).view([(size, 0) for size in x.shape])
        return _viewed(self.totals[x.buffer], x.region)

    def visit(self, op: Buffer) -> None:
        if isinstance(op, p.Branch | p.Loop):
            if any(x.buffer in self.totals for x in op.results):
                self.add(self.of_control(op))
        elif parts := self.parts.pop(op, None):
            self.totals[op] = g = total(op, parts)
            if why := self.obstacle(op):
                self.failures[f"{op.origin}, which {why}"] = None
            self.add(self.of_primitive(op, g))

    def obstacle(self, op: Buffer) -> str | None:
        """A comparison or an index has the gradient 0, and is meant to. In these, that would only mislead."""
        if not op.operands or (source := op.operands[0].buffer) not in self.active:
            return None
        if isinstance(op, p.Forest):
            return "is made of decision trees"
        if source in self.quantized or (isinstance(op, Map) and op.op == "dequantize"):
            return "reads quantised activations"
        return "works on the bits of numbers" if isinstance(op, Map) and op.op == "bitcast" else None

    def of_primitive(self, op: Buffer, g: Tensor) -> Iterable[Part]:
        if op.derivative:
            region, source, rule = op.derivative
            return [Part(source, rule(_viewed(g, region), Tensor(op, region)))]
        match op:
            case Map(op="gather", operands=(source, offsets)):
                return [Part(source, g, offsets)]
            case Map():
                return self.of_map(op, g)
            case p.Raster():
                return [Part(x, through(g, target)) for x, target in zip(op.operands, op.targets, strict=True)]
            case p.Reduce():
                return derivatives.of_reduce(op, g)
            case p.Scan():
                return derivatives.of_scan(op, g)
            case p.Update():
                return derivatives.of_update(op, g)
            case p.MatMul():
                return products.of_matmul(op, g, self.is_wanted)
            case p.Conv():
                return products.of_conv(op, g, self.is_wanted)
            case p.Pool():
                return products.of_pool(op, g)
        return []

    def of_map(self, op: Map, g: Tensor) -> Iterator[Part]:
        values = [self.recalled(x).widen() for x in (op.tensor, *op.operands)]
        for number, x in enumerate(op.operands):
            if not self.is_wanted(x):
                continue
            if op.op in ("max", "min"):
                is_shared = all(map(self.is_wanted, op.operands))
                yield Part(x, derivatives.of_extreme(g, values[0], values[1 + number], values[2 - number], is_shared))
            elif rule := derivatives.MAP_RULES[op.op][number]:
                yield Part(x, rule(g, *values).cast(zeros_for(x.buffer).dtype))

    def recalled(self, x: Tensor, steps: int = _LONGEST_RECOMPUTED_CHAIN) -> Tensor:
        """The inner steps of an activation such as `z * sigmoid(z)` are computed again, so that only z is stored."""
        op = x.buffer
        if op not in self.recomputed:
            varying = [each for each in op.operands if not each.buffer.constant]
            is_inner = isinstance(op, Map) and all(isinstance(reader, Map) for reader in self.readers[op])
            if not (steps and is_inner and len(varying) == 1 and varying[0] == varying[0].buffer.tensor):
                return x
            source = self.recalled(varying[0], steps - 1)
            if op.op in ("watch", "gather") or (source == varying[0] and len(self.readers[source.buffer]) < 2):  # type: ignore[attr-defined]
                return x
            again = replace(op, operands=tuple(source if each == varying[0] else each for each in op.operands))
            again.is_recomputed, self.recomputed[op] = True, again
        return Tensor(self.recomputed[op], x.region)

    def of_control(self, op: p.Branch | p.Loop) -> Iterable[Part]:
        """Its body is lowered once more and differentiated there, so the forward pass keeps nothing for it."""
        captured, draws = self.captured_by(op), current().draws
        given = [self.gradient_of(x) if x.buffer in self.totals else None for x in op.results]
        try:
            parts = (
                self.of_branch(op, given, captured) if isinstance(op, p.Branch) else self.of_loop(op, given, captured)
            )
        except flow.ShapesChange as error:
            self.failures[f"{op.origin}, where {error}"] = None
            return []
        if current().draws != draws:
            self.failures[f"{op.origin}, which draws random numbers in its body"] = None
        return parts

    def captured_by(self, op: Buffer) -> list[Buffer]:
        """What its body reads from around it, and needs a gradient for."""
        inside = set(p.scopes_of(op))
        captured: dict[Buffer, None] = {}
        for buffer in reversed(p.in_order([op])):
            if buffer.scope in inside:
                inside.update(p.scopes_of(buffer))
                captured |= {x.buffer: None for x in buffer.operands if self.is_wanted(x)}
        return [buffer for buffer in captured if buffer.scope not in inside]

    def of_body(self, results: Sequence[Tensor], given: Sequence[Tensor | None], sources: list[Buffer]) -> Backward:
        pairs = [(y, g) for y, g in zip(results, given, strict=True) if g is not None]
        # The size in which two branches differ is, in each, its own.
        seeds = [Part(y, g if g.shape == y.shape else through(g, Region.dense(y.shape))) for y, g in pairs]
        inner = Backward(seeds, (), {*self.active, *sources})
        self.failures |= inner.failures
        return inner

    def of_branch(self, op: p.ControlFlow, given: Sequence[Tensor | None], captured: list[Buffer]) -> list[Part]:
        def of_side(number: int) -> list[Tensor]:
            parts = self.of_body(op.recipe[number](), given, []).parts
            return [total(buffer, parts[buffer]) for buffer in captured]

        gradients = flow.branch(op.operands[0], lambda: of_side(0), lambda: of_side(1))
        return [Part(buffer.tensor, g) for buffer, g in zip(captured, gradients, strict=True)]

    def of_loop(self, op: p.ControlFlow, given: Sequence[Tensor | None], captured: list[Buffer]) -> list[Part]:
        """One loop records what each trip began with, and another then takes the trips in reverse."""
        body, initial, limit, going = op.recipe
        floats = [number for number, x in enumerate(initial) if is_float(x.dtype)]

        def record(counter: Size, carried: list[Tensor]) -> flow.Trip:
            made = body(counter, carried)
            return flow.Trip(made.carried, carried, made.going)

        tape = flow.loop(record, initial, limit, going)[1] if initial else []
        trips = (tape or op.results)[0].shape[0]

        def reverse(counter: Size, gradients: list[Tensor]) -> flow.Trip:
            trip, of_carried = trips - 1 - counter, dict(zip(floats, gradients, strict=False))
            carried = [watched(stack.select(0, trip)) for stack in tape]
            made = body(trip, carried)
            stacked = [None if g is None else g.select(0, trip) for g in given[len(initial) :]]
            seeds = [*map(of_carried.get, range(len(initial))), *stacked]
            inner = self.of_body([*made.carried, *made.stacked], seeds, [carried[n].buffer for n in floats])
            sums = zip(captured, gradients[len(floats) :], strict=True)
            earlier = [inner.gradient_of(carried[number]) for number in floats]
            return flow.Trip([*earlier, *(total(buffer, inner.parts[buffer], start) for buffer, start in sums)])

        last = [self.gradient_of(op.results[number]) for number in floats]
        gradients, _ = flow.loop(reverse, [*last, *map(zeros_for, captured)], trips)
        return list(map(Part, [*(initial[number] for number in floats), *(x.tensor for x in captured)], gradients))


def _viewed(x: Tensor, region: Region) -> Tensor:
    """`x` has a buffer's shape, and the region transposes that buffer."""
    order = region.memory_order()
    return restored(x.reshape(region.permuted(order).shape), order)
