"""Compiles ahead of the calls, for ranges of sizes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, SupportsIndex

import numpy as np

from strida.errors import InputError, ModelError
from strida.ir.dtypes import STRING, Array
from strida.ir.graph import TensorInfo
from strida.ir.lowered import Conditions, Lowered, Pattern, as_integers
from strida.runtime.inputs import as_array, describe, nearest
from strida.runtime.plan import SEED_INPUT
from strida.runtime.run import Run
from strida.runtime.session import Session

_MOST_CALLS = 1 << 24


def prepare(session: Session, given: Mapping[str, Any], sizes: Mapping[str, int | Iterable[int]]) -> None:
    """Takes the first call that no plan covers yet, and then strikes out all that its plan does.

    Sizes that the model refuses are struck out too, by the guards that led to the error.
    """
    compiled = session.compiled
    infos = {info.name: info for info in compiled.inputs}
    for name in given.keys() - infos.keys():
        raise InputError(f"the model has no input {name!r}{nearest(name, infos)}")
    fixed = {name: as_array(infos[name], value) for name, value in given.items()} | session.variables.values
    made_up = [info for info in compiled.inputs if info.name not in given]
    grid = _grid(made_up, sizes)
    shapes = {info.name: [grid.get(size, size) for size in info.shape or ()] for info in made_up}
    uncovered, refusals, planned = np.ones(np.broadcast_shapes(*(x.shape for x in grid.values())), bool), [], False
    run = Run(session.token, session.memory_limit)
    while uncovered.any():
        at = np.unravel_index(uncovered.argmax(), uncovered.shape)
        values = {SEED_INPUT: np.array(0)} | fixed
        for info in made_up:
            shape = [np.broadcast_to(size, uncovered.shape)[at] for size in shapes[info.name]]
            values[info.name] = np.full(shape, "", STRING) if info.dtype == STRING else np.zeros(shape, info.dtype)
        try:
            conditions, planned = _plan_for(session, values, run), True
        except (InputError, ModelError) as error:
            refusals.append(error)
            conditions = _refused_like(session, values, run)
        parameters: list[Any] = []
        for pattern in conditions.patterns:
            parameters += shapes.get(pattern.name, values[pattern.name].shape)
            parameters += [] if pattern.elements is None else as_integers(values[pattern.name])
        uncovered &= np.logical_not(conditions.hold(parameters)[0])
        uncovered[at] = False
    if refusals and not planned:
        raise InputError(f"the model takes none of these sizes: {refusals[0]}") from refusals[0]


def _plan_for(session: Session, values: dict[str, Any], run: Run) -> Conditions:
    compiled = session.compiled
    plan = compiled.bind_first(dict(values), run).plan
    if plan not in compiled.first.prepared:
        compiled.first.prepared.append(plan)
    if plan.is_whole_graph:
        return plan.conditions
    # The later plans see only what the earlier ones computed, so only a run finds them, and each size needs its own.
    with suppress(InputError):  # zeros need not be valid data
        session.clone().run({info.name: values[info.name] for info in compiled.inputs}, run)
    return Conditions(
        [Pattern(name, x.dtype, x.shape) for name, x in values.items() if name in compiled.executor.hints], []
    )


def _refused_like(session: Session, values: dict[str, Any], run: Run) -> Conditions:
    planner = session.compiled.executor.planner(values)
    with suppress(InputError, ModelError), planner.lowering(0, run, cautious=False):
        pass
    return Lowered(planner.patterns, planner.guards, [], []).conditions


def _grid(infos: list[TensorInfo], sizes: Mapping[str, int | Iterable[int]]) -> dict[Any, Array]:
    """The values of each open size, along an axis of its own."""
    for info in infos:
        if info.kind != "tensor" or info.shape is None or info.dtype is None:
            raise InputError(f"the input {info.name!r} is {describe(info)}, so prepare needs an example of it")
    names = list(dict.fromkeys(size for info in infos for size in info.shape or () if isinstance(size, str)))
    if set(names) != set(sizes):
        wrong = f"has no open size {min(extra)!r}" if (extra := set(sizes) - set(names)) else "needs all its open sizes"
        raise InputError(f"the model {wrong}; prepare takes {', '.join(map(repr, names)) or 'none'}")
    ranges = [_numbers(name, sizes[name]) for name in names]
    if math.prod(map(len, ranges)) > _MOST_CALLS:
        raise InputError(f"prepare looks at no more than {_MOST_CALLS:,} combinations of sizes; use ranges with steps")
    return dict(zip(names, np.ix_(*ranges), strict=True))


def _numbers(name: str, given: int | Iterable[int]) -> list[int]:
    numbers = list(given) if isinstance(given, Iterable) else [given]
    if not numbers or not all(isinstance(n, SupportsIndex) and n >= 0 for n in numbers):
        raise InputError(f"{name} must be a size, or a range or list of sizes, not {given!r}")
    return numbers
