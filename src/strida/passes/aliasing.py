"""Lets an Update write into its base, where nothing reads the base afterwards.

State may be such a base too. Its old elements are then saved first, so that a run which ends badly can put them back.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from strida.ir.primitives import Input, Loop, Update, Variable
from strida.ir.tensor import Buffer, Iota, Tensor
from strida.passes.formula import Formula
from strida.passes.rewrite import is_whole
from strida.passes.schedule import Checkpoint, Control, Group, Step, Transfer, storage_of, walk


def update_in_place(
    steps: list[Step], results: Collection[Buffer], state: Mapping[Buffer, Input], rolls_back: bool
) -> None:
    """Changes `steps`. `state` gives, for each result that is new state, the input that holds the old."""
    on_state = {update for result, old in state.items() for update in _chain(result, old)}
    _alias(steps, None, set(results), on_state)
    if rolls_back:
        steps[:] = [each for step in steps for each in (*_saving(step), step)]
    for control in (step for step in walk(steps) if isinstance(step, Control)):
        loop = control.primitive if isinstance(control.primitive, Loop) else None
        for block in control.blocks:
            _alias(block, loop, set(), set())
            if loop:
                _drop_idle_swaps(block, loop)


def _chain(result: Buffer, old: Input) -> list[Update]:
    """The Updates that lead from `old` to `result`, if nothing else does."""
    chain = []
    while isinstance(result, Update):
        chain.append(result)
        result = result.operands[0].buffer
    return chain if result is old else []


def _alias(block: list[Step], loop: Loop | None, results: set[Buffer], on_state: set[Update]) -> None:
    copies = {step.write.buffer: step for step in block if isinstance(step, Group) and _copied_by(step)}
    times = {step: float(time) for time, step in enumerate(block)}
    readers: dict[Buffer, list[Step]] = defaultdict(list)
    for step in block if copies else ():
        for buffer in _reads(step):
            readers[buffer].append(step)
    for step in block:
        if not isinstance(step, Group) or not isinstance(update := step.anchor, Update) or update not in copies:
            continue
        base = copies[update].formula.reads[0].buffer
        if base in results or not _may_overwrite(base, update, loop, results, on_state):
            continue
        # The update can wait for the last reader of its base, unless it is needed before that.
        last = max((times[reader] for reader in readers[base] if reader is not copies[update]), default=0)
        time = max(times[step], last + 0.5)
        if step not in readers[base] and all(times[reader] > time for reader in readers[update]):
            update.storage, times[step] = storage_of(base), time
            readers[base].remove(copies[update])
            del times[copies[update]]
    block[:] = sorted(times, key=times.__getitem__)


def _may_overwrite(
    base: Buffer, update: Update, loop: Loop | None, results: set[Buffer], on_state: set[Update]
) -> bool:
    storage = storage_of(base)
    if base.constant or isinstance(base, Iota):
        return False
    if isinstance(storage, Input):
        return update in on_state
    if isinstance(base, Variable):
        return loop is not None and any(base is old for old, _ in loop.swaps)
    return base.scope is update.scope and not (update in results and isinstance(storage, Variable))


def _copied_by(group: Group) -> Buffer | None:
    """The buffer of which it only makes a plain copy."""
    is_load = group.anchor is None and [term.op for term in group.formula.terms] == ["load"]
    return group.formula.reads[0].buffer if is_load and all(map(is_whole, group.tensors)) else None


def _reads(step: Step) -> Iterator[Buffer]:
    for each in walk([step]):
        if isinstance(each, Transfer):
            yield each.source
        elif isinstance(each, Control):
            yield from (x.buffer for x in each.scalars)
        elif isinstance(each, Group):  # an Update's base is read by the step that copies it
            yield from (x.buffer for x in each.tensors[isinstance(each.anchor, Update) : -1])


def _saving(step: Step) -> list[Step]:
    """Gathers the elements of state that the step will overwrite. Updates that collide all save the same value."""
    if not (
        isinstance(step, Group) and isinstance(update := step.anchor, Update) and isinstance(update.storage, Input)
    ):
        return []
    base, offsets, updates = update.operands
    saved, formula = Variable(update.dtype, updates.shape, ()).tensor, Formula()
    formula.read(Tensor(base.buffer, update.target), formula.read(offsets))
    undo = replace(update, operands=(base, offsets, saved), op=None, distinct=True)
    undo.storage = update.storage
    save = Group(None, formula, saved, 0, 0, step.origins, step.device)
    return [save, Checkpoint(replace(step, anchor=undo, write=Tensor(undo, step.write.region)))]


def _drop_idle_swaps(body: list[Step], loop: Loop) -> None:
    """A carried value that was updated in place is already where the next trip reads it."""
    current: dict[Buffer, Buffer] = {new: old for old, new in loop.swaps}
    for step in list(body):
        source = _copied_by(step) if isinstance(step, Group) else None
        if isinstance(step, Group) and source and current.get(step.write.buffer) is storage_of(source):
            body.remove(step)
            loop.swaps = tuple(pair for pair in loop.swaps if pair[1] is not step.write.buffer)
