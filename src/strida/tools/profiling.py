"""Times each kernel of a model."""

from __future__ import annotations

import json
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from strida.executable.steps import StepInfo
from strida.ir.sizes import evaluate
from strida.lazy import lazy
from strida.runtime.model import Model, session_of
from strida.tools.samples import make_inputs
from strida.tools.timing import check_runs


@dataclass(frozen=True)
class Step:
    """A kernel at one place in the model, or a host step. The costs are for one run, over all its calls."""

    kernel: str  # "host" for a node that runs in Python
    nodes: tuple[str, ...]  # that were fused into it
    shape: tuple[int, ...]
    feeders: tuple[int, ...]  # the steps whose results it reads, by position
    calls: int
    seconds: float
    flops: int
    bytes_moved: int  # each operand and the result, counted once

    @property
    def kind(self) -> str:
        """The kernel's name without the digest of its code."""
        return self.kernel.rsplit("_", 1)[0]

    @property
    def gflops_per_second(self) -> float:
        return self.flops / self.seconds / 1e9 if self.seconds else 0.0

    @property
    def gigabytes_per_second(self) -> float:
        return self.bytes_moved / self.seconds / 1e9 if self.seconds else 0.0


class Event(NamedTuple):
    """One call of a step or of a subgraph. Times are in seconds from the start of the run."""

    name: str
    step: int | None  # its position, or None for a subgraph
    start: float
    seconds: float
    live_bytes: int | None  # known for kernels only


@dataclass(frozen=True)
class Profile:
    steps: list[Step]  # in the order in which they first ran, each with its median time
    timeline: list[Event]  # of the run whose length was the median

    @lazy
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)

    def share_of(self, step: Step) -> float:
        return step.seconds / self.seconds if self.seconds else 0.0

    def hot_spots(self) -> list[tuple[int, Step]]:
        """The steps with their positions, the slowest first."""
        return sorted(enumerate(self.steps), key=lambda pair: -pair[1].seconds)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the timeline in Chrome's trace format, which Perfetto opens."""
        events: list[dict[str, Any]] = []
        for event in self.timeline:
            place = {"pid": 0, "tid": 0, "ts": event.start * 1e6}
            step = None if event.step is None else self.steps[event.step]
            details = {"kernel": step.kernel, "nodes": step.nodes, "shape": step.shape} if step else {}
            span = {"name": event.name, "cat": "step" if step else "call", "ph": "X", "dur": event.seconds * 1e6}
            events.append(place | span | {"args": details})
            if event.live_bytes is not None:
                events.append(place | {"name": "live memory", "ph": "C", "args": {"bytes": event.live_bytes}})
        Path(path).write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}), encoding="utf-8")

    def save_html(self, path: str | os.PathLike[str], title: str = "Profile") -> None:
        """Writes one page that needs no other file: hot spots, a roofline, memory over time and the fused graph."""
        from strida.tools.profile_page import page

        Path(path).write_text(page(self, title), encoding="utf-8", errors="replace")


class _Report(NamedTuple):
    """What the observer heard."""

    info: StepInfo
    sizes: Mapping[str, int]
    start: float
    seconds: float

    @property
    def place(self) -> object:
        """The same for every call of one step. A host step is described anew each time, so its node stands for it."""
        return self.info.origins if self.info.kernel == "host" else id(self.info)


def profile(model: Model, inputs: Mapping[str, Any] | None = None, *, runs: int = 10) -> Profile:
    """Runs one kernel at a time, each run from the model's present state. Missing inputs are made up."""
    check_runs(runs)
    feeds = make_inputs(model, inputs)
    _record(model, feeds)  # compiles, and warms the caches
    records = [_record(model, feeds) for _ in range(runs)]
    typical = sorted(records, key=lambda record: sum(report.seconds for report in record))[runs // 2]
    grouped = [_by_place(record) for record in records]
    calls = _by_place(typical)
    numbers = {place: number for number, place in enumerate(calls)}
    programs = session_of(model).compiled.programs(traced=True)
    feeders: dict[object, list[int]] = {
        id(info): [id(steps[n]) for n in info.feeders] for steps in (p.steps for p in programs) for info in steps
    }
    steps = []
    for place, reports in calls.items():
        seconds = statistics.median(sum(r.seconds for r in run[place]) for run in grouped if place in run)
        fed_by = tuple(numbers[feeder] for feeder in feeders.get(place, ()) if feeder in numbers)
        steps.append(replace(_summed(reports), seconds=seconds, feeders=fed_by))
    timeline = [_event(report, numbers.get(report.place)) for report in typical]
    return Profile(steps, sorted(timeline, key=lambda event: (event.start, -event.seconds)))


def _record(model: Model, feeds: Mapping[str, Any]) -> list[_Report]:
    reports: list[_Report] = []

    def observe(info: StepInfo, sizes: Mapping[str, int], started: float, seconds: float) -> None:
        # The counter of a compiled loop is not among the sizes, and counts as 0.
        reports.append(_Report(info, defaultdict(int, sizes), started - origin, seconds))

    twin = model.clone()
    session_of(twin).observer, origin = observe, time.perf_counter()
    twin.run(feeds)
    return reports


def _by_place(record: Sequence[_Report]) -> dict[object, list[_Report]]:
    places = defaultdict(list)
    for report in record:
        if report.info.kernel != "call":
            places[report.place].append(report)
    return places


def _summed(reports: Sequence[_Report]) -> Step:
    info = reports[0].info
    shape = tuple(evaluate(size, reports[0].sizes) for size in info.shape)
    flops = sum(evaluate(info.flops, report.sizes) for report in reports)
    moved = sum(evaluate(info.bytes_moved, report.sizes) for report in reports)
    return Step(info.kernel, info.origins, shape, (), len(reports), 0.0, flops, moved)


def _event(report: _Report, step: int | None) -> Event:
    info = report.info
    live = None if info.kernel in ("host", "call") else evaluate(info.live_bytes, report.sizes)
    return Event(next(iter(info.origins), info.kernel), step, report.start, report.seconds, live)
