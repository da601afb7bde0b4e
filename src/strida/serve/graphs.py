"""Serves a model's tensors: batches of independent rows, or a clone for each sequence of a model with state."""

from __future__ import annotations

import logging
import time
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from strida.errors import InputError, ModelError, UnsupportedError
from strida.ir.dtypes import Array
from strida.runtime.inputs import describe, prepare
from strida.runtime.model import Model, session_of
from strida.serve.limits import Limits, Refusal
from strida.serve.service import Abandoned, Batcher, Job, Service
from strida.tools.samples import known_sizes

logger = logging.getLogger("strida.serve")

_SAMPLED_SIZES = (1, 2, 3, 4, 5, 7, 8, 16, 31, 32, 33, 64, 100, 128, 256, 512, 1000, 1024)


class Turn(NamedTuple):
    """A request's place in a sequence."""

    sequence: int | str
    starts: bool
    ends: bool


class Call(NamedTuple):
    inputs: dict[str, Array]
    turn: Turn | None


class GraphService(Service):
    def __init__(
        self, name: str, limits: Limits, model: Model, sizes: Mapping[str, Collection[int]], joins_rows: bool
    ) -> None:
        super().__init__(name, limits)
        self.model, self.joins_rows, self.has_state = model, joins_rows, len(model.state) > 0
        self.open_sizes = known_sizes(model, {}, {})
        self.sizes = {size: values for size, values in sizes.items() if size in self.open_sizes}
        self.sequences: dict[int | str, tuple[Model, float]] = {}  # with when each was last used, the oldest first
        self.batcher = Batcher(self._choose, self._run)
        if odd := [x for x in model.inputs + model.outputs if x.kind != "tensor"]:
            raise UnsupportedError(f"{name}: the protocol has only tensors, but {odd[0].name!r} is {describe(odd[0])}")
        firsts = {info.shape[0] if info.shape else None for info in model.inputs}
        if joins_rows and (self.has_state or not firsts or not all(isinstance(size, str) for size in firsts)):
            raise InputError(f"{name} can be batched only if it has no state and the first size of each input is open")

    def prepare(self) -> None:
        """For all the sizes that were given, and a spread of the others, whose plans nearly always cover the rest."""
        if any(info.shape is None or info.dtype is None for info in self.model.inputs):
            logger.warning("%s does not declare its inputs' types and shapes, so its first requests compile", self.name)
            return
        firsts = {info.shape[0] for info in self.model.inputs if info.shape and len(info.shape) > 1}
        usual = {size: [1, 2] if size in firsts else [value] for size, value in self.open_sizes.items()}
        inner = self.open_sizes.keys() - firsts - self.sizes.keys()
        spread = {x: _SAMPLED_SIZES for x in usual if (len(firsts) if x in firsts else len(inner)) == 1}
        try:
            self.model.prepare(**usual | {size: [max(values)] for size, values in self.sizes.items()})
        except InputError as error:  # real inputs may do where zeros of a made-up size do not
            logger.warning("%s could not be compiled ahead, so its first requests will: %s", self.name, error)
            return
        if all(plan.is_whole_graph for plan in session_of(self.model).compiled.first.prepared):
            self.model.prepare(**usual | spread | self.sizes)
        elif self.open_sizes:  # where each size needs a run of its own
            logger.warning("%s has host steps, so a request of an unusual size may compile", self.name)

    async def infer(self, inputs: dict[str, Array], turn: Turn | None) -> dict[str, Array]:
        if (turn is not None) != self.has_state:
            needs = "has state, so it needs a" if self.has_state else "has no state, so it takes no"
            raise InputError(f"{self.name} {needs} sequence_id")
        inputs = prepare(self.model.inputs, inputs)
        for info in self.model.inputs:
            for size, actual in zip(info.shape or (), inputs[info.name].shape, strict=False):
                if size in self.sizes and actual not in (allowed := self.sizes[str(size)]):
                    raise InputError(f"{size} is {actual}, and this server takes {min(allowed)} to {max(allowed)}")
        with self.admitted():
            (outputs,) = await self.batcher.results([Call(inputs, turn)])
        return dict(outputs)

    def _choose(self, jobs: list[Job[Call]]) -> list[Job[Call]]:
        if not self.joins_rows or not (form := _form(jobs[0].work)):
            return jobs[:1]
        firsts = (str((info.shape or ("",))[0]) for info in self.model.inputs)
        room, batch = (
            min([self.limits.rows, *(max(self.sizes[x]) for x in firsts if x in self.sizes)]),
            list[Job[Call]](),
        )
        for job in (job for job in jobs if _form(job.work) == form):
            if (room := room - _rows(job.work)) < 0 and batch:
                break
            batch.append(job)
        return batch

    def _run(self, calls: list[Call], stop: Abandoned) -> list[dict[str, Array]]:
        inputs, turn = calls[0]
        if turn:
            return [self._take_turn(inputs, turn, stop)]
        if len(calls) == 1:
            return [self.model.run(inputs, stop=stop)]
        outputs = self.model.run({x: np.concatenate([call.inputs[x] for call in calls]) for x in inputs}, stop=stop)
        *borders, total = np.cumsum(list(map(_rows, calls))).tolist()
        if any(y.shape[:1] != (total,) for y in outputs.values()):
            raise ModelError("an output has no row for each row of the inputs")
        parts = [np.split(y, borders) for y in outputs.values()]
        return [dict(zip(outputs, own, strict=True)) for own in zip(*parts, strict=True)]

    def _take_turn(self, inputs: dict[str, Array], turn: Turn, stop: Abandoned) -> dict[str, Array]:
        now, sequences = time.monotonic(), self.sequences
        while sequences and sequences[oldest := next(iter(sequences))][1] < now - self.limits.sequence_seconds:
            del sequences[oldest]
        if turn.sequence not in sequences and not turn.starts:
            raise InputError(f"the sequence {turn.sequence!r:.100} has not been started, or has ended or expired")
        if turn.sequence not in sequences and len(sequences) >= self.limits.sequences:
            raise Refusal(503, f"{self.name} already holds {len(sequences)} sequences", "overloaded")
        clone = self.model.clone() if turn.starts else sequences[turn.sequence][0]
        outputs = clone.run(inputs, stop=stop)
        sequences.pop(turn.sequence, None)
        if not turn.ends:
            sequences[turn.sequence] = clone, now
        return outputs


def _rows(call: Call) -> int:
    return len(next(iter(call.inputs.values())))


def _form(call: Call) -> list[object] | None:
    """What two calls must share to be joined. One whose inputs differ in their rows would shift those of the others."""
    arrays = call.inputs.values()
    return [(x.dtype, x.shape[1:]) for x in arrays] if len({len(x) for x in arrays}) == 1 else None
