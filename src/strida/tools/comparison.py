"""Runs a model in two ways, and finds the tensor at which the results part. Or holds two models together."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from strida.api import Options, load, model_of
from strida.errors import InputError
from strida.ir.dtypes import BOOL, STRING, Array, is_half, is_integer
from strida.ir.graph import Graph, TensorInfo
from strida.runtime.model import Model, session_of
from strida.tools.codes import dequantized, quantized
from strida.tools.progress import logger
from strida.tools.samples import make_inputs
from strida.tools.similarity import Similarity

_TOLERANCE, _HALF_TOLERANCE = 1e-3, 3e-2
_NOISE = 1e-6  # a difference this small counts for nothing, even in a tensor of zeros
_MASK = 1e30  # values beyond this stand for infinity, and say nothing about a tensor's scale


@dataclass(frozen=True)
class Difference:
    """`error` is the largest difference, as a share of the tensor's largest value.

    It is infinite if shapes, types, strings, booleans, wide integers, NaNs or infinities differ.
    """

    tensor: str
    error: float
    agrees: bool
    # Only between two models, and as in the report of `quantize`.
    centred_cosine: float | None = None
    top1_agreement: float | None = None


@dataclass(frozen=True)
class Divergence:
    """A tensor that differs although everything that its node reads agrees. Of two models, the first such output."""

    tensor: str
    error: float
    node: str
    kernels: dict[str, tuple[str, ...]]  # that compute the node, each with all the nodes fused into it


@dataclass(frozen=True)
class Comparison:
    tolerance: float
    outputs: list[Difference]  # and the new values of the state
    first: Divergence | None  # None if all agree


def compare(
    source: str | os.PathLike[str] | bytes,
    inputs: Mapping[str, Any] | None = None,
    *,
    other: str | os.PathLike[str] | bytes | None = None,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    device: str = "cpu",
    precision: str = "fp32",
    threads: int | None = None,
    against: str | None = None,
    against_precision: str = "fp32",
    tolerance: float | None = None,
) -> Comparison:
    """Holds one device and precision against another. Missing inputs are made up.

    `against` is the reference device unless given. With `other`, that model is the second side, by default on `device`.
    `shapes` is as in `load`, and holds for both.
    """
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise InputError(f"the tolerance must be a number from 0 up, not {tolerance}")
    model = load(source, shapes=shapes, device="reference")
    graph = session_of(model).compiled.graph
    if tolerance is None:
        halves = any(info.dtype is not None and is_half(info.dtype) for info in graph.inputs + graph.outputs)
        tolerance = _TOLERANCE if precision == against_precision == "fp32" and not halves else _HALF_TOLERANCE
    against = against or ("reference" if other is None else device)
    sides = [
        Options(device=device, precision=precision, threads=threads),
        Options(device=against, precision=against_precision, threads=threads),
    ]
    if other is not None:
        second = load(other, **sides[1])
        if shapes:
            pairs = _paired("input", model.inputs, second.inputs)
            second = load(other, shapes={b.name: shapes[a.name] for a, b in pairs if a.name in shapes}, **sides[1])
        return _compare_models(model_of(graph, sides[0]), second, inputs, tolerance)
    probe = _Probe(graph, make_inputs(model, inputs), sides, tolerance)
    results = probe.measure([*(info.name for info in graph.outputs), *graph.state.values()])
    wrong = [difference for difference in results.differences if not difference.agrees]
    return Comparison(tolerance, results.differences, _search(probe, wrong, results.model) if wrong else None)


def _compare_models(model: Model, other: Model, inputs: Mapping[str, Any] | None, tolerance: float) -> Comparison:
    """Where only one side is quantised, or each in its own way, both get and give the same real values."""
    given, outputs = _paired("input", model.inputs, other.inputs), _paired("output", model.outputs, other.outputs)
    feeds, translated = make_inputs(model, inputs), {}
    for ours, theirs in given:
        if (value := feeds.get(ours.name)) is not None:
            value = value if _alike(ours, theirs) else quantized(dequantized(value, ours), theirs)
            translated[theirs.name] = _laid_out(value, theirs.shape or ())
    got = model.run(feeds)
    try:
        want = other.run(translated)
    except InputError as error:
        raise InputError(f"the first model's inputs do not fit the second: {error}") from error
    differences = []
    for ours, theirs in outputs:
        new, similarity = got[ours.name], Similarity()
        old = _laid_out(want[theirs.name], getattr(new, "shape", ()))
        reals = dequantized(old, theirs), dequantized(new, ours)
        similarity.observe(*reals)
        gap = _error(new, old) if _alike(ours, theirs) else _error(*map(_widened, reversed(reals)))
        measures = similarity.centred_cosine, similarity.top1_agreement
        differences.append(Difference(ours.name, gap, gap <= tolerance, *measures))
    if (wrong := next((each for each in differences if not each.agrees), None)) is None:
        return Comparison(tolerance, differences, None)
    label = next((node.label for node in session_of(model).compiled.graph.nodes if wrong.tensor in node.outputs), "")
    return Comparison(tolerance, differences, Divergence(wrong.tensor, wrong.error, label, {}))


def _paired(role: str, ours: list[TensorInfo], theirs: list[TensorInfo]) -> list[tuple[TensorInfo, TensorInfo]]:
    """By name if one model has all the other's names, and otherwise by position, as converters rename them."""
    by_name = {info.name: info for info in theirs}
    shared = [(info, by_name[info.name]) for info in ours if info.name in by_name]
    if len(shared) == min(len(ours), len(theirs)):
        return shared
    if len(ours) != len(theirs):
        first, second = (", ".join(repr(info.name) for info in side) for side in (ours, theirs))
        raise InputError(f"the models' {role}s cannot be paired: the first has {first}, and the second {second}")
    rest = [[info for info in side if all(info.name != pair[0].name for pair in shared)] for side in (ours, theirs)]
    return shared + list(zip(*rest, strict=True))


def _laid_out(value: Any, shape: Sequence[int | str]) -> Any:
    """With its channels moved to the other end if only then it has this shape, as between ONNX and TFLite."""
    if not isinstance(value, np.ndarray) or not value.ndim == len(shape) == 4:
        return value
    for moved in value, np.moveaxis(value, 1, 3), np.moveaxis(value, 3, 1):
        if all(isinstance(size, str) or size == actual for size, actual in zip(shape, moved.shape, strict=True)):
            return moved
    return value


def _alike(first: TensorInfo, second: TensorInfo) -> bool:
    return (first.dtype, first.scale, first.zero_point) == (second.dtype, second.scale, second.zero_point)


def _widened(value: Any) -> Any:
    """So that a model may be held against its copy in another type."""
    if not isinstance(value, np.ndarray) or value.dtype in (STRING, BOOL):
        return value
    return value.astype(np.int64 if is_integer(value.dtype) else np.float64)


@dataclass
class _Results:
    differences: list[Difference]
    model: Model  # of the side under test


@dataclass
class _Probe:
    """Its models are made from the graph, not the file, so they neither come from the cache nor fill it."""

    graph: Graph
    feeds: Mapping[str, Any]
    sides: Sequence[Options]
    tolerance: float

    def measure(self, names: Sequence[str]) -> _Results:
        models = [model_of(self.graph, side | Options(outputs=names)) for side in self.sides]
        got, want = (model.run(self.feeds) for model in models)
        errors = {name: _error(got[name], want[name]) for name in want}
        return _Results([Difference(name, e, e <= self.tolerance) for name, e in errors.items()], models[0])


def _search(probe: _Probe, wrong: Sequence[Difference], model: Model) -> Divergence:
    """Bisects among the tensors that a wrong one depends on.

    Fetching a tensor keeps its node from being fused with later ones, which could hide the fault. So each probe
    fetches a single tensor, and everything before that is compiled as it is in the whole model.
    """
    makers = {name: node for node in probe.graph.nodes for name in node.outputs if name}
    order = {name: position for position, name in enumerate(makers)}

    def sources(name: str) -> list[str]:
        return [read for read in makers[name].reads() if read in makers] if name in makers else []

    def ancestors(name: str) -> set[str]:
        found, pending = set(), sources(name)
        while pending:
            if (read := pending.pop()) not in found:
                found.add(read)
                pending += sources(read)
        return found

    culprit = min(wrong, key=lambda difference: order.get(difference.tensor, -1))
    tested: set[str] = set()
    presumed: set[str] = set()  # to be right, because something made from them is
    while True:
        suspects = sorted(ancestors(culprit.tensor) - presumed - tested, key=order.__getitem__)
        # A node such as Relu can mask an error, so the culprit's own inputs are never just presumed right.
        suspects = suspects or [name for name in sources(culprit.tensor) if name not in tested]
        if not suspects:
            break
        name = suspects[len(suspects) // 2]
        tested.add(name)
        logger.info("Searching among %d tensors", len(suspects))
        results = probe.measure([name])
        if results.differences[0].agrees:
            presumed |= ancestors(name)
        else:
            culprit, model = results.differences[0], results.model
    label = makers[culprit.tensor].label if culprit.tensor in makers else ""
    steps = (step for program in session_of(model).compiled.programs() for step in program.steps)
    kernels = {step.kernel: step.origins for step in steps if label in step.origins}
    return Divergence(culprit.tensor, culprit.error, label, kernels)


def _error(got: Any, want: Any) -> float:
    if isinstance(got, dict) and isinstance(want, dict) and got.keys() == want.keys():
        got, want = (np.array([side[key] for key in want]) for side in (got, want))
        return _error(*(side.astype(STRING) if side.dtype.kind == "U" else side for side in (got, want)))
    if isinstance(got, list) and isinstance(want, list) and len(got) == len(want):
        return max(map(_error, got, want), default=0.0)
    if not (isinstance(got, np.ndarray) and isinstance(want, np.ndarray)):
        return 0.0 if got is want is None else math.inf
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return math.inf
    if want.dtype in (STRING, BOOL) or (is_integer(want.dtype) and want.itemsize > 1):
        return 0.0 if np.array_equal(got, want) else math.inf
    # Quantised values may round either way.
    return _relative_error(got.astype(np.float64), want.astype(np.float64), 1 if is_integer(want.dtype) else _NOISE)


def _relative_error(got: Array, want: Array, noise: float) -> float:
    finite = np.isfinite(got) & np.isfinite(want)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return math.inf
    gaps, sizes = np.abs(got[finite] - want[finite]), np.abs(want[finite])
    scale = sizes[sizes < _MASK].max(initial=noise)
    return float((gaps / np.maximum(sizes, scale))[gaps > noise].max(initial=0.0))
