"""Builds the control flow that runs inside a plan: branches and loops whose shapes hold still."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import NamedTuple

from strida.ir.dtypes import BOOL
from strida.ir.guards import equal
from strida.ir.primitives import After, Branch, Loop, Slot, Write
from strida.ir.sizes import Size, Sym, symbol
from strida.ir.tensor import Buffer, Scope, Tensor, constant, empty, placed

_counters: ContextVar[tuple[Sym, ...]] = ContextVar("counters", default=())


class ShapesChange(Exception):
    """The shapes depend on the path taken, so the host has to follow it."""


class Trip(NamedTuple):
    """What one pass through a loop's body gives."""

    carried: Sequence[Tensor]
    stacked: Sequence[Tensor] = ()
    going: Tensor | None = None  # whether to go on; None means yes


def enclosing_counters() -> tuple[Sym, ...]:
    return _counters.get()


def branch(condition: Tensor, *sides: Callable[[], Sequence[Tensor]]) -> list[Tensor]:
    """The results of the first of two functions if `condition` is true, else of the second."""
    scopes = Scope(), Scope()
    slots: list[Slot] = []
    writes: list[Tensor] = []
    for scope, side in zip(scopes, sides, strict=True):
        with placed(scope=scope):
            results = side()
            slots = slots or [_slot_for(x) for x in results]
            for x, slot in zip(results, slots, strict=True):
                writes += _write(x, slot.tensor)
    control = Branch(BOOL, (), (condition.reshape(()).copy(), *writes), scopes)
    return [_after(control, slot) for slot in slots]


def loop(
    body: Callable[[Sym, list[Tensor]], Trip],
    initial: Sequence[Tensor],
    trips: Size | None,
    going: Tensor | None = None,
) -> tuple[list[Tensor], list[Tensor]]:
    """Calls `body(counter, carried)` up to `trips` times. Gives the last carried values and the stacked ones.

    The counter may pick a position (`Tensor.select`) or be used as a value, but no shape may depend on it.
    """
    counter, scope = symbol(f"#trip{len(_counters.get())}", 0, "counter"), Scope()
    slots = [_slot_for(x) for x in initial]
    writes = [write for x, slot in zip(initial, slots, strict=True) for write in _write(x, slot.tensor)]
    swaps: list[tuple[Slot, Slot]] = []
    stacks: list[Slot] = []
    flag = None
    token = _counters.set((*_counters.get(), counter))
    try:
        with placed(scope=scope):
            current = [_content(slot) for slot in slots]
            trip = body(counter, current)
            updates = [(s, new) for s, old, new in zip(slots, current, trip.carried, strict=True) if new != old]
            if going is not None or trip.going is not None:
                flag = Slot(BOOL, (), ())
                updates += [] if trip.going is None else [(flag, trip.going.reshape(()))]
            for slot, new in updates:
                swaps.append((slot, _slot_for(slot.tensor)))
                writes += _write(new, swaps[-1][1].tensor)
            for x in trip.stacked:
                if trips is None or flag is not None:
                    raise ShapesChange
                stacks.append(Slot(x.dtype, (trips, *x.shape), ()))
                writes += [] if equal(trips, 0) else _write(x, stacks[-1].tensor.select(0, counter))
    finally:
        _counters.reset(token)
    if flag is not None:
        writes += _write(constant(True) if going is None else going.reshape(()), flag.tensor)
    control = Loop(BOOL, (), tuple(writes), scope, counter, trips, flag, tuple(swaps), tuple(stacks))
    return [_after(control, slot) for slot in slots], [_after(control, slot) for slot in stacks]


def _slot_for(x: Tensor) -> Slot:
    return Slot(x.dtype, x.shape, ())


def _content(slot: Slot) -> Tensor:
    return empty(slot.shape, slot.dtype) if slot.tensor.is_empty else slot.tensor


def _write(x: Tensor, target: Tensor) -> list[Tensor]:
    if x.dtype != target.dtype or x.rank != target.rank or not all(map(equal, x.shape, target.shape)):
        raise ShapesChange
    return [] if x.is_empty else [Write(x.dtype, (), (x.broadcast(target.shape),), target).tensor]


def _after(control: Buffer, slot: Slot) -> Tensor:
    return _content(slot) if slot.tensor.is_empty else After(slot.dtype, slot.shape, (control.tensor,), slot).tensor
