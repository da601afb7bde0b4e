"""The Trainer that users hold."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic

import numpy as np
from rich.console import Console
from rich.progress import Progress

from strida.errors import InputError, StridaError
from strida.ir.dtypes import Array
from strida.ir.graph import Graph, TensorInfo
from strida.runtime.inputs import as_array
from strida.runtime.model import Model, remade
from strida.runtime.run import Event
from strida.runtime.state import State, Variables
from strida.train import checkpoints, forward, plans, weights
from strida.train.fitting import Batches, Data, Epoch, Evaluation
from strida.train.losses import LOSSES
from strida.train.optimizers import Adam, Optimizer, check_number
from strida.train.subjects import AnyModel, Subject, subject_of

_BATCH_SIZE = 16


class NotFinite(StridaError, ArithmeticError):
    """The loss was NaN or infinite, so the step changed nothing."""


class Trainer(Generic[AnyModel]):
    """Trains a copy of a model's weights, on the model's own device. The first step compiles.

    `loss` is a name, or a function from the outputs and the targets to an expression. `trainable` has names and
    patterns; by default it is all the `candidates`, or the adapters of a model that has some. `clip_norm` bounds the
    norm of all the gradients together, and `accumulate` batches make one update.
    """

    def __init__(
        self,
        model: AnyModel,
        loss: plans.Loss = "cross_entropy",
        optimizer: Optimizer | None = None,
        trainable: str | Iterable[str] | None = None,
        *,
        clip_norm: float | None = None,
        accumulate: int = 1,
        update_statistics: bool = False,
    ) -> None:
        if not callable(loss) and loss not in LOSSES:
            raise InputError(f"loss is a function of expressions or one of {', '.join(LOSSES)}, not {loss!r}")
        if not isinstance(optimizer := optimizer or Adam(), Optimizer):
            raise InputError(f"optimizer is an SGD, an Adam or an AdamW of strida.train, not {optimizer!r:.200}")
        if not isinstance(accumulate, int) or accumulate < 1:
            raise InputError(f"accumulate must be a whole number of at least 1, not {accumulate!r}")
        limit = None if clip_norm is None else check_number("clip_norm", clip_norm)
        self._subject: Subject[AnyModel] = subject_of(model)
        graph = self._subject.graph()
        names = weights.chosen(graph, trainable)
        self._recipe = plans.Recipe(self._subject, graph, names, loss, optimizer, limit, accumulate, update_statistics)
        self._variables = Variables(self._recipe.first_state())
        self._compiled: dict[object, Model] = {}
        self._position = checkpoints.Position()
        self._trained: tuple[int, AnyModel] | None = None  # and the batches that it has seen

    @property
    def trainable(self) -> list[str]:
        return list(self._recipe.trainable)

    @property
    def steps(self) -> int:
        """The batches that it has learnt from."""
        return int(State(self._variables)[plans.BATCHES])

    @property
    def model(self) -> AnyModel:
        """An ordinary model with the present weights. Later steps do not change it."""
        if self._trained is None or self._trained[0] != self.steps:
            graph, state = self._recipe.graph, self._state([*self._recipe.trainable, *self._recipe.statistics])
            new = {name: x.astype(graph.initializers[name].dtype, copy=False) for name, x in state.items()}
            self._trained = self.steps, self._subject.rebuilt(replace(graph, initializers=graph.initializers | new))
        return self._trained[1]

    def step(
        self, inputs: Any, targets: Any = None, timeout: float | None = None, *, stop: Event | None = None
    ) -> float:
        """Learns from one batch, and gives its loss from before that. One that fails or is stopped changes nothing."""
        results = self._run(self._recipe.step, inputs, targets, self._recipe.scalars(self.steps), timeout, stop)
        if not math.isfinite(loss := float(results[plans.LOSS])):
            raise NotFinite(f"the loss is {loss}, so the weights were left as they were; check the data and the rate")
        return loss

    def evaluate(self, data: Data, batch_size: int | None = None) -> Evaluation:
        """With the present weights, which it leaves as they are."""
        batches = Batches(data, self._batch_size(batch_size)).after(0)
        results = [self._run(self._recipe.evaluation, *batch, {}) for batch in batches]
        if not (results := [each for each in results if each[plans.COUNT]]):
            raise InputError("there is nothing to evaluate")

        def mean(name: str) -> float:
            return float(np.average([x[name] for x in results], weights=[x[plans.COUNT] for x in results]))

        return Evaluation(mean(plans.LOSS), mean(plans.ACCURACY) if plans.ACCURACY in results[0] else None)

    def fit(
        self,
        data: Data,
        epochs: int = 1,
        *,
        batch_size: int | None = None,
        validation: Data | None = None,
        seed: int = 0,
        checkpoint: str | os.PathLike[str] | None = None,
        progress: bool = True,
    ) -> list[Epoch]:
        """Goes through the data `epochs` times, the first from where an interrupted one ended.

        `data` is a tuple of all the inputs and all the targets, which it shuffles and cuts into batches, or else gives
        such a pair for each batch. `checkpoint` is written after each epoch.
        """
        if epochs > 1 and any(isinstance(each, Iterator) for each in (data, validation)):
            raise InputError("an iterator would be empty after the first epoch; pass a list or another iterable")
        history, console = [], Console(stderr=True, quiet=not progress, highlight=False)
        for _ in range(epochs):
            loss = self._epoch(Batches(data, self._batch_size(batch_size), [seed, self._position.epochs]), console)
            if checkpoint is not None:
                self.save(checkpoint)
            held_out = None if validation is None else self.evaluate(validation, batch_size)
            history.append(Epoch(self._position.epochs, loss, held_out))
            console.print(str(history[-1]))
        return history

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a checkpoint, atomically: the weights that change, the optimiser's moments and how far it is."""
        checkpoints.write(Path(path).expanduser(), self._state(self._variables.initial), self._position)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Goes on from a checkpoint of a trainer that was made in the same way."""
        expected = {name: self._recipe.as_in_model(name, x) for name, x in self._variables.initial.items()}
        state, position = checkpoints.read(Path(path).expanduser(), expected)
        State(self._variables).update({name: self._recipe.as_kept(name, x) for name, x in state.items()})
        self._position, self._trained = position, None

    def _state(self, names: Iterable[str]) -> dict[str, Array]:
        with self._variables.lock:
            values = self._variables.values
            return {
                name: np.array(self._recipe.as_in_model(name, np.asarray(values[name])), order="C") for name in names
            }

    def _epoch(self, batches: Batches, console: Console) -> float:
        number, start = self._position.epochs + 1, self._position.epoch_start
        self._position.epoch_start = start = self.steps if start is None else start
        losses: list[float] = []
        with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task(f"Epoch {number}", total=batches.count, completed=self.steps - start)
            for batch in batches.after(self.steps - start):
                losses.append(self.step(*batch))
                bar.update(task, advance=1, description=f"Epoch {number}: loss {losses[-1]:.4g}")
        if self.steps == start:
            raise InputError("there is nothing to learn from")
        self._position = checkpoints.Position(number)
        return sum(losses) / len(losses) if losses else math.nan

    def _batch_size(self, given: int | None) -> int:
        fixed = forward.fixed_batch(self._subject.inputs)
        return given if given is not None else fixed if fixed and fixed > 1 else _BATCH_SIZE

    def _run(
        self,
        build: Callable[[list[TensorInfo]], Graph],
        inputs: Any,
        targets: Any,
        scalars: Mapping[str, Array],
        timeout: float | None = None,
        stop: Event | None = None,
    ) -> dict[str, Array]:
        inputs, targets = self._subject.batch(inputs, targets)
        wanted: dict[str, Array] = plans.target_arrays(targets)
        infos: list[TensorInfo] = plans.target_infos(wanted, self._subject.inputs)
        if (key := (build.__name__, *infos)) not in self._compiled:
            self._compiled[key] = remade(self._subject.model, build(infos), self._variables)
        model = self._compiled[key]
        feeds = {**self._filled(inputs, wanted), **wanted, **scalars}
        unused = {*(info.name for info in self._subject.inputs), *wanted, *scalars} - {x.name for x in model.inputs}
        results = model.run({name: x for name, x in feeds.items() if name not in unused}, timeout, stop=stop)
        return {name: np.asarray(x) for name, x in results.items()}

    def _filled(self, inputs: Mapping[str, Any], targets: Mapping[str, Array]) -> Mapping[str, Any]:
        """A batch that is short for the model repeats its rows. The loss sees only as many as there are targets."""
        fixed = forward.fixed_batch(self._subject.inputs)
        if fixed is None or fixed == 1 or not targets:
            return inputs
        counts = {len(x) for x in (*inputs.values(), *targets.values())}
        if len(counts) > 1 or not 0 < min(counts) <= fixed:
            found = " and ".join(map(str, sorted(counts)))
            raise InputError(f"this model takes from 1 to {fixed} inputs at a time, with as many targets; got {found}")
        if counts == {fixed}:
            return inputs
        arrays: dict[str, Array] = {name: as_array(TensorInfo(name), x) for name, x in inputs.items()}
        return {name: arrays[name][np.arange(fixed) % min(counts)] for name in arrays}
