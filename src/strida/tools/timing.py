"""Times whole runs of a model."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from strida.errors import InputError
from strida.runtime.model import Model
from strida.tools.samples import make_inputs

_SECONDS = 2.0
_LEAST_RUNS = 5
_WARM_UPS = 2


@dataclass(frozen=True)
class Timing:
    """Times are in seconds. The first run, which compiles, is no part of the others."""

    first: float
    median: float
    fastest: float
    p90: float
    runs: int
    flops: int
    memory_bytes: int
    host_steps: int


def bench(model: Model, inputs: Mapping[str, Any] | None = None, *, runs: int | None = None) -> Timing:
    """Runs `runs` times, or else for two seconds. Missing inputs are made up, and the model's state is left alone."""
    if runs is not None:
        check_runs(runs)
    model, feeds = model.clone(), make_inputs(model, inputs)

    def timed() -> float:
        started = time.perf_counter()
        model.run(feeds)
        return time.perf_counter() - started

    first, *_ = [timed() for _ in range(1 + _WARM_UPS)]
    deadline = time.perf_counter() + _SECONDS
    times = [timed() for _ in range(runs or _LEAST_RUNS)]
    while runs is None and time.perf_counter() < deadline:
        times.append(timed())
    times.sort()
    last = model.last_run
    assert last is not None
    median, p90 = statistics.median(times), times[len(times) * 9 // 10]
    return Timing(first, median, times[0], p90, len(times), last.flops, last.memory_bytes, last.host_steps)


def check_runs(runs: int) -> None:
    if runs < 1:
        raise InputError(f"runs must be 1 or more, not {runs}")
