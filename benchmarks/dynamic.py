"""What changing shapes, control flow and small calls cost."""

from __future__ import annotations

import functools
import os
import statistics
import time
import timeit

import numpy as np
from engines import ENGINES, Runner
from models import decoding_step, noise, path_of, sentences

import strida
from strida import expr as E


def new_sizes() -> None:
    model = strida.load(path_of("minilm.onnx"), threads=1)
    oracle = ENGINES["onnxruntime"](path_of("minilm.onnx"), 1)
    model.run(sentences(2, 12))
    model.run(sentences(2, 32))
    for batch, length in [(2, 8), (3, 9), (4, 17), (2, 33), (3, 64), (4, 100), (2, 255), (4, 256)]:
        feeds = sentences(batch, length)
        result, first = model(**feeds), model.last_run
        again = statistics.median(timeit.repeat(lambda feeds=feeds: model.run(feeds), number=1, repeat=3))
        error = np.abs(result - oracle(feeds)[0]).max()
        print(
            f"MiniLM at {batch} x {length}: first {first.seconds * 1e3:.1f} ms, again {again * 1e3:.1f} ms, "
            f"{first.resize}, {first.kernels_compiled} kernels compiled, error {error:.0e}"
        )


def first_calls() -> None:
    """A large call on a model that was warmed by a tiny one, beside a model that has seen only the large one."""
    os.environ["STRIDA_CACHE_LIMIT"] = "0"  # or the two would share a plan
    cases = {
        "minilm.onnx": (sentences(1, 3), sentences(1, 256)),
        "ppocr_det.onnx": ({"x": noise(1, 3, 32, 32)}, {"x": noise(1, 3, 640, 640)}),
    }
    for name, (tiny, large) in cases.items():
        models = [strida.load(path_of(name), threads=1) for _ in range(2)]
        for model, first in zip(models, (tiny, large), strict=True):
            model.run(first)
        turns = [[timeit.timeit(functools.partial(m.run, large), number=1) for m in models] for _ in range(15)]
        after, best = map(min, zip(*turns, strict=True))
        print(f"{name} after a tiny first call: {after * 1e3:.1f} ms, {after / best:.2f}x its best")
    del os.environ["STRIDA_CACHE_LIMIT"]


def prepared() -> None:
    model, started = strida.load(path_of("minilm.onnx")), time.perf_counter()
    model.prepare(batch_size=range(1, 33), sequence_length=range(1, 513))
    seconds, replanned = time.perf_counter() - started, 0
    sizes = [(1, 1), (1, 512), (32, 1), (2, 2), *np.random.default_rng(0).integers(1, (9, 200), (20, 2)), (32, 64)]
    for batch, length in sizes:
        model.run(sentences(batch, length))
        replanned += model.last_run.resize == "replanned"
    print(f"MiniLM prepared in {seconds:.1f} s; {replanned} of {len(sizes)} calls in range then needed a plan")


def generate(run: Runner, tokens: int = 128) -> float:
    """Tokens a second, from an empty cache that grows at every step."""
    feeds, started = decoding_step(0), time.perf_counter()
    cache = [name for name in feeds if name.startswith("past")]
    for position in range(1, tokens + 1):
        logits, *present = run(feeds)
        feeds = dict(zip(cache, present, strict=True)) | {
            "input_ids": logits.argmax(-1),
            "attention_mask": np.ones((1, position + 1), "int64"),
            "position_ids": np.array([[position]]),
        }
    return tokens / (time.perf_counter() - started)


def decoding() -> None:
    for threads in (1, 2):
        model = strida.load(path_of("smollm2_135m_kv.onnx"), threads=threads)
        reports = []

        def ours(
            feeds: dict[str, object], model: strida.Model = model, reports: list[object] = reports
        ) -> list[object]:
            results = list(model.run(feeds).values())
            reports.append(model.last_run.resize)
            return results

        runners = ours, ENGINES["onnxruntime"](path_of("smollm2_135m_kv.onnx"), threads)
        for run in runners:
            generate(run, 3)
        rates = [
            statistics.mean(each) for each in zip(*([generate(run) for run in runners] for _ in range(2)), strict=True)
        ]
        print(
            f"SmolLM2, {threads} thread(s): {rates[0]:.1f} tokens/s, onnxruntime {rates[1]:.1f}; "
            f"{reports[3:].count('replanned')} plans after the third token"
        )


def small_calls() -> None:
    x = E.input("x", ())
    (last,) = E.while_loop(lambda v: v < 100_000, lambda v: (v + 1,), (x,))
    counting, adding, feeds = strida.build({"last": last}), strida.build({"y": x + 1}), {"x": np.zeros((), "float32")}
    print(f"100,000 trips of a scalar loop: {min(timeit.repeat(lambda: counting.run(feeds), number=1)) * 1e3:.1f} ms")
    print(f"One call of a one-node model: {min(timeit.repeat(lambda: adding.run(feeds), number=1000)) * 1e3:.1f} µs")


if __name__ == "__main__":
    small_calls()
    new_sizes()
    first_calls()
    prepared()
    decoding()
