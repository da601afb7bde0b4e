"""The graphs of a training step and of an evaluation, for one form of targets."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

import numpy as np

from strida import expr as E
from strida.errors import InputError, UnsupportedError
from strida.expr import Expr
from strida.expr.assembly import graph_of
from strida.expr.recording import borrowed
from strida.expr.trace import PARAMETER
from strida.ir.dtypes import FLOAT32, FLOAT64, INT32, Array, is_float
from strida.ir.graph import Graph, TensorInfo
from strida.runtime.inputs import as_array
from strida.train import forward
from strida.train.losses import LOSSES, Score
from strida.train.optimizers import Optimizer
from strida.train.subjects import Subject

Loss: TypeAlias = str | Callable[[Any, Any], Expr]
_Tensor = TypeVar("_Tensor", Array, Expr)

# The names of the plans' own tensors. They begin alike, so that none is one of a model's.
OWN = "strida.train/"
BATCHES, LOSS, COUNT, ACCURACY = (OWN + name for name in ("batches", "loss", "count", "accuracy"))
TARGETS = OWN + "targets"  # and for each of several, a slash and its name
BEGINS, ENDS = OWN + "begins", OWN + "ends"  # whether a batch is the first or the last of an update


@dataclass
class Recipe:
    subject: Subject[Any]
    graph: Graph
    trainable: list[str]
    loss: Loss
    optimizer: Optimizer
    clip_norm: float | None
    accumulate: int
    update_statistics: bool

    def __post_init__(self) -> None:
        self.statistics = forward.with_batch_statistics(self.graph)[1] if self.update_statistics else []
        self.trainable = [name for name in self.trainable if name not in self.statistics]
        # A convolution's weights are kept with their channels last, as its gradient and its kernels have them.
        kernels = {node.inputs[1] for node in self.graph.nodes if node.op == "Conv"}.intersection(self.trainable)
        self.channels_last = {f"{name}{suffix}" for name in kernels for suffix in self._suffixes()}
        if unknown := [x.name for x in self.subject.inputs if x.shape is None or x.dtype is None or x.kind != "tensor"]:
            raise UnsupportedError(f"training needs tensors of a declared type and shape, and {unknown[0]!r} is none")

    def _suffixes(self) -> list[str]:
        """Of the names of a weight and of the tensors beside it."""
        return ["", *(f"/{kind}" for kind in self.optimizer.moments), *["/sum"] * (self.accumulate > 1)]

    def as_kept(self, name: str, x: Array) -> Array:
        return np.moveaxis(x, 1, -1) if name in self.channels_last else x

    def as_in_model(self, name: str, x: _Tensor) -> _Tensor:
        return x.transpose(0, x.ndim - 1, *range(1, x.ndim - 1)) if name in self.channels_last else x

    def first_state(self) -> dict[str, Array]:
        """Weights are trained in at least 32 bits, whatever the model stores."""
        state = {BATCHES: np.zeros((), INT32)}
        for name in (*self.trainable, *self.statistics):
            stored = self.graph.initializers[name]
            state[name] = x = stored.astype(FLOAT64 if stored.dtype == FLOAT64 else FLOAT32, copy=False)
            suffixes = self._suffixes()[1:] if name in self.trainable else ()
            state |= {name + suffix: np.broadcast_to(np.zeros((), x.dtype), x.shape) for suffix in suffixes}
        return {name: self.as_kept(name, x) for name, x in state.items()}

    def scalars(self, batches: int) -> dict[str, Array]:
        """The step's inputs beside the batch, once it has seen so many."""
        updates, place = divmod(batches, self.accumulate)
        given = {OWN + name: np.array(x, FLOAT32) for name, x in self.optimizer.coefficients(updates).items()}
        turn = {BEGINS: np.array(place == 0), ENDS: np.array(place == self.accumulate - 1)}
        return given | turn if self.accumulate > 1 else given

    def evaluation(self, targets: list[TensorInfo]) -> Graph:
        weights = self._parameters([*self.trainable, *self.statistics])
        score, _ = self._score(weights, targets, learns=False)
        results = {LOSS: score.loss, COUNT: score.terms} | (
            {} if score.accuracy is None else {ACCURACY: score.accuracy}
        )
        return graph_of(results, {x: x for x in weights.values()})

    def step(self, targets: list[TensorInfo]) -> Graph:
        """Every change depends on the loss being finite."""
        state = self._parameters(list(self.first_state()))
        given = {name: E.input(name, (), x.dtype) for name, x in self.scalars(0).items()}
        score, statistics = self._score(
            {x: state[x] for x in (*self.trainable, *self.statistics)}, targets, learns=True
        )
        names = self.trainable[::-1]  # the order of the backward pass, which can then drop activations as it goes
        gradients = E.grad(score.loss, [state[name] for name in names])
        is_finite, updates = abs(score.loss) < np.inf, dict[Expr, Expr]()

        def change(old: Expr, new: Expr, happens: Expr) -> Expr:
            updates[old] = E.where(happens, new.astype(old.dtype), old)
            return updates[old]

        is_due = is_finite & given[ENDS] if self.accumulate > 1 else is_finite
        if self.accumulate > 1:
            sums = zip((state[f"{name}/sum"] for name in names), gradients, strict=True)
            gradients = [change(x, E.where(given[BEGINS], 0, x) + g / self.accumulate, is_finite) for x, g in sums]
        if self.clip_norm is not None:
            norm = E.sqrt(E.stack([(g * g).sum().astype(FLOAT32) for g in gradients]).sum())
            factor = E.minimum(self.clip_norm / (norm + 1e-6), 1)
            gradients = [g * factor for g in gradients]
        coefficients = {name.removeprefix(OWN): x for name, x in given.items()}
        for name, gradient in zip(names, gradients, strict=True):
            weight, old = state[name], [state[f"{name}/{kind}"] for kind in self.optimizer.moments]
            new = [
                change(*pair, is_due) for pair in zip(old, self.optimizer.advance(weight, gradient, old), strict=True)
            ]
            change(weight, self.optimizer.apply(weight, gradient, new, coefficients), is_due)
        for name, running in zip(self.statistics, statistics, strict=True):
            change(state[name], running, is_finite)
        change(state[BATCHES], state[BATCHES] + 1, is_finite)
        return graph_of({LOSS: score.loss}, updates)

    def _parameters(self, names: list[str]) -> dict[str, Expr]:
        first = self.first_state()
        return {name: borrowed(first[name], PARAMETER).named(name) for name in names}

    def _score(self, weights: Mapping[str, Expr], infos: list[TensorInfo], learns: bool) -> tuple[Score, list[Expr]]:
        """And the new statistics of the batch norms."""
        graph, fixed = self.graph, forward.fixed_batch(self.subject.inputs)
        if isinstance(self.loss, str):
            graph = forward.with_logits(graph, LOSSES[self.loss][1])
        names = [info.name for info in graph.outputs]
        graph = forward.with_batch_statistics(graph)[0] if learns and self.statistics else graph
        inputs = {x.name: _input(x, forward.BATCH if fixed == 1 else None) for x in self.subject.inputs}
        stored = {name: self.as_in_model(name, x).astype(graph.initializers[name].dtype) for name, x in weights.items()}
        results = forward.call(forward.with_norms_folded(graph), self.subject.arguments(inputs), stored)
        targets = {info.name.partition(f"{TARGETS}/")[2]: _input(info) for info in infos}
        outputs = {
            name: y.astype(FLOAT32) if is_float(y.dtype) and y.dtype != FLOAT64 else y
            for name, y in zip(names, results, strict=False)
        }
        if targets and fixed not in (None, 1):  # a short batch was filled up
            rows = next(iter(targets.values())).shape[0]
            outputs = {name: y[:rows] if y.shape[:1] == (fixed,) else y for name, y in outputs.items()}
        if isinstance(self.loss, str):
            if list(targets) != [""]:
                raise InputError(f"{self.loss} needs one array of targets")
            return LOSSES[self.loss][0](outputs[names[0]], targets[""]), results[len(names) :]
        loss = self.loss(outputs[names[0]] if len(names) == 1 else outputs, targets.get("", targets or None))
        if not isinstance(loss, Expr):
            raise InputError(f"the loss must return an expression of strida.expr, not a {type(loss).__name__}")
        first = next(iter((targets or inputs).values()))
        return Score(loss.mean(), E.ones(first.shape[:1]).sum()), results[len(names) :]


def _input(info: TensorInfo, batch: str | None = None) -> Expr:
    info = replace(info, shape=(batch, *info.shape[1:])) if batch and info.shape else info
    return E.input(info.name, info.shape or (), np.dtype(info.dtype))


def target_arrays(targets: Any) -> dict[str, Array]:
    """By the names of the plans' inputs."""
    several = {f"{TARGETS}/{name}": x for name, x in targets.items()} if isinstance(targets, Mapping) else None
    given = {} if targets is None else several or {TARGETS: targets}
    arrays = {name: as_array(TensorInfo(name), x, "array of") for name, x in given.items()}
    if wrong := [x.dtype for x in arrays.values() if x.dtype.kind not in "biu" and not is_float(x.dtype)]:
        raise InputError(f"targets are numbers, such as those of classes, and not {wrong[0]}")
    return arrays


def target_infos(arrays: Mapping[str, Array], inputs: list[TensorInfo]) -> list[TensorInfo]:
    """Beyond the first axis their sizes are open only if the model has such sizes itself."""
    is_open = any(isinstance(size, str) for info in inputs for size in (info.shape or ())[1:])

    def shape(name: str, x: Array) -> tuple[int | str, ...]:
        return tuple(f"{name}_{axis}" if is_open or not axis else size for axis, size in enumerate(x.shape))

    return [TensorInfo(name, x.dtype, shape(name, x)) for name, x in arrays.items()]
