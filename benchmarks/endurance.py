"""What a process that lives for long relies on, at full size: threads, flat memory, and more threads than cores."""

from __future__ import annotations

import argparse
import gc
import os
import statistics
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import strida
from strida import expr as E

_RNG = np.random.default_rng(0)
_WEIGHTS = [_RNG.standard_normal((64, 64), np.float32) / 8 for _ in range(4)]


def encoder(**options: Any) -> strida.Model:
    x = E.input("x", ("batch", "length", 64))
    queries, keys, values = (x @ weights for weights in _WEIGHTS[:3])
    mixed = E.softmax(queries @ keys.transpose(0, 2, 1) / 8) @ values
    return strida.build({"y": E.tanh((x + mixed) @ _WEIGHTS[3])}, **options)


def sentence(batch: int, length: int) -> Any:
    return _RNG.standard_normal((batch, length, 64), np.float32)


def megabytes() -> float:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def many_threads(device: str) -> None:
    inputs = [sentence(batch, length) for batch in (1, 2, 5) for length in (1, 3, 17, 64, 200)]
    wanted, model = list(map(encoder(device=device, threads=1), inputs)), encoder(device=device)
    picks = _RNG.integers(len(inputs), size=10_000)
    with ThreadPoolExecutor(8) as pool:
        errors = list(pool.map(lambda pick: float(abs(model(inputs[pick]) - wanted[pick]).max()), picks))
    print(f"8 threads, {len(errors):,} calls: the largest difference from one thread is {max(errors):.1e}")


def changing_shapes(device: str) -> None:
    model, marks = encoder(device=device), []
    for runs in (1000, 10_000):
        for _ in range(runs):
            model(sentence(_RNG.integers(1, 20), _RNG.integers(1, 120)))
        marks.append(megabytes())
    print(f"10,000 runs of changing shapes: {marks[0]:.0f} MB before, {marks[1]:.0f} MB after")


def loads(device: str) -> None:
    marks = []
    for count in (20, 200):
        for _ in range(count):
            encoder(device=device)(sentence(2, 200))
        marks.append(f"{megabytes():.0f} MB and {threading.active_count()} thread(s)")
    print(f"200 loads and releases: {marks[0]} before, {marks[1]} after")


def too_many_threads(device: str) -> None:
    cores, x = strida.Runtime().threads, sentence(8, 200)
    models = [encoder(device=device, threads=threads) for threads in (cores, 4 * cores)]

    def seconds(model: Any) -> float:
        model(x)
        return float(model.last_run.seconds)

    usual, crowded = map(statistics.median, zip(*(map(seconds, models) for _ in range(200)), strict=True))
    print(f"four times more threads than cores: {crowded / usual:.2f} times as long")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    for check in many_threads, changing_shapes, loads, too_many_threads:
        check(parser.parse_args().device)
