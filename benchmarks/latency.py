"""Latency beside the peers. Engines take turns, so that a machine whose speed drifts treats them all alike."""

from __future__ import annotations

import argparse
import math
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
from engines import ENGINES, IN_BFLOAT16, Runner, peers_for
from models import MODELS, Feeds, path_of

_TURN = 0.2  # seconds, or one run if that is longer
_REST = 0.1  # for the previous engine's threads to stop spinning


def is_right(got: list[Any], want: list[Any], tolerance: float) -> bool:
    return all(
        a.shape == b.shape and np.abs(a.astype(float) - b).max() <= tolerance * max(np.abs(b.astype(float)).max(), 1e-3)
        for a, b in zip(got, want, strict=True)
    )


def turn(run: Runner, feeds: Feeds) -> float:
    time.sleep(_REST)
    times: list[float] = []
    while sum(times) < _TURN:
        started = time.perf_counter()
        run(feeds)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def race(name: str, threads: int, rounds: int, bfloat16: bool) -> dict[str, float]:
    """Median seconds for each engine that loads the model and gets it right."""
    feeds, runners, want = MODELS[name].feeds(), {}, None
    for engine in [*peers_for(name), "Strida"]:
        try:
            run = (ENGINES | (IN_BFLOAT16 if bfloat16 else {}))[engine](path_of(name), threads)
            got = run(feeds)
        except (ImportError, RuntimeError):  # the peer is not installed, or refuses the model
            continue
        want = want or got
        if is_right(got, want, 0.2 if "int8" in name else 2e-3 if engine == "Strida" and not bfloat16 else 0.05):
            runners[engine] = run
    turns = [{engine: turn(run, feeds) for engine, run in runners.items()} for _ in range(rounds)]
    return {engine: statistics.median(each[engine] for each in turns) for engine in runners}


def draw(ratios: dict[int, dict[str, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 5.5), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(ratios)
    for number, (threads, row) in enumerate(ratios.items()):
        axes.barh(np.arange(len(row)) + number * height, list(row.values()), height, label=f"{threads} thread(s)")
    axes.set_yticks(np.arange(len(row)) + 0.4 - height / 2, list(row))
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel("the fastest peer's time over Strida's")
    axes.invert_yaxis()
    axes.legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--bf16", action="store_true", help="for the engines that offer it")
    parser.add_argument("--chart", type=Path, help="a picture to write")
    options = parser.parse_args()
    print(f"| Model | Threads | {' | '.join(ENGINES)} | Ratio |\n|{'---|' * (len(ENGINES) + 3)}")
    ratios: dict[int, dict[str, float]] = {threads: {} for threads in options.threads}
    for name in options.models:
        for threads, row in ratios.items():
            times = race(name, threads, options.rounds, options.bf16)
            cells = [f"{times[engine] * 1e3:.4g}" if engine in times else "" for engine in ENGINES]
            ours = times.pop("Strida", math.inf)
            row[name] = min(times.values()) / ours
            print(f"| {name} | {threads} | {' | '.join(cells)} | {row[name]:.2f} |", flush=True)
    every = [ratio for row in ratios.values() for ratio in row.values()]
    print(f"\nIn ms. Geometric mean {math.prod(every) ** (1 / len(every)):.2f}, worst {min(every):.2f}.")
    if options.chart:
        draw(ratios, options.chart)


if __name__ == "__main__":
    main()
