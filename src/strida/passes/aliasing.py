"""Lets an Update write into its base, where nothing reads the base afterwards.

State may be such a base too. Its old elements are then saved first, so that a run which ends badly can put them back.
Large state that changes as a whole, as an optimiser's does, is instead overwritten last, once nothing can fail.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from strida import tuning
from strida.ir.primitives import Input, Loop, Update, Variable
from strida.ir.sizes import expected
from strida.ir.tensor import Buffer, Iota, Map, Tensor
from strida.passes.formula import Formula
from strida.passes.rewrite import is_whole
from strida.passes.schedule import Checkpoint, Commit, Control, Group, Step, Transfer, storage_of, walk


def update_in_place(
    steps: list[Step], results: Collection[Buffer], state: Mapping[Buffer, Input], rolls_back: bool
) -> None:
    """Changes `steps`. `state` gives, for each result that is new state, the input that holds the old."""
    on_state = {update for result, old in state.items() for update in _chain(result, old)}
    last = _overwriting(steps, state)
    steps[:] = [*(step for step in steps if step not in last), *last]
    _alias(steps, None, set(results), on_state)
    end = steps.index(next(iter(last))) if last else len(steps)
    saving = [each for step in steps[:end] for each in (*(_saving(step) if rolls_back else ()), step)]
    steps[:] = [*saving, Commit(), *steps[end:]] if last else saving
    for control in (step for step in walk(steps) if isinstance(step, Control)):
        loop = control.primitive if isinstance(control.primitive, Loop) else None
        for block in control.blocks:
            _alias(block, loop, set(), set())
            if loop:
                _drop_idle_swaps(block, loop)


def _overwriting(steps: list[Step], state: Mapping[Buffer, Input]) -> dict[Group, None]:
    """The kernels that can wait for all others, and then write each element of state where they have read it."""
    last = {step: None for step in steps if isinstance(step, Group) and _maps_state(step, state)}
    readers: dict[Buffer, list[Step]] = defaultdict(list)
    for step in steps if last else ():
        for buffer in _reads(step):
            readers[buffer].append(step)
    times = {step: time for time, step in enumerate(steps)}

    def can_wait(step: Group) -> bool:
        sees_new = any(reader in last and times[reader] > times[step] for reader in readers[state[step.write.buffer]])
        return not sees_new and all(reader in last for reader in readers[step.write.buffer])

    while misfits := [step for step in last if not can_wait(step)]:
        last = {step: None for step in last if step not in misfits}
    if sum(expected(step.write.size) * step.write.dtype.itemsize for step in last) < tuning.LEAST_OVERWRITTEN_BYTES:
        return {}
    for step in last:
        step.write.buffer.storage = state[step.write.buffer]
    return last


def _maps_state(step: Group, state: Mapping[Buffer, Input]) -> bool:
    new, old = step.write.buffer, state.get(step.write.buffer)
    if old is None or not isinstance(new, Map) or step.anchor or step.inner or new.size != old.size:
        return False
    reads = [x.region for x in step.formula.reads if x.buffer is old]
    is_safe = not any(term.op in ("gather", "check_index") for term in step.formula.terms)
    return is_safe and bool(reads) and all(region == step.write.region for region in reads)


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
