"""On CUDA: what a warm process does before its first result, and what MiniLM costs at a length that it has not seen."""

from __future__ import annotations

import io
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from gpu import Encoder

import strida

_START = """
import sys, time
started = time.perf_counter()
import numpy as np, strida
model = strida.load(sys.argv[1], device="cuda", precision="fp16")
model(np.full((1, 40), 1000), np.ones((1, 40), "int64"))
compiler = [name for name in ("formats.onnx.reader", "ops", "passes") if f"strida.{name}" in sys.modules]
print(f"{time.perf_counter() - started:.2f} s, {model.last_run.kernels_compiled} kernels loaded, imported {compiler}")
"""


def export(path: Path) -> None:
    file, names = io.BytesIO(), ["ids", "mask"]
    example = torch.randint(1000, 30000, (2, 16)), torch.ones(2, 16, dtype=torch.int64)
    axes = {name: {0: "batch", 1: "length"} for name in names}
    torch.onnx.export(Encoder().eval(), example, file, dynamo=False, input_names=names, dynamic_axes=axes)
    path.write_bytes(file.getvalue())


def milliseconds(model: strida.Model, feeds: dict[str, object]) -> float:
    started = time.perf_counter()
    model.run(feeds)
    return (time.perf_counter() - started) * 1e3


def new_lengths(path: Path, precision: str, on_device: bool) -> None:
    def feeds_of(length: int) -> dict[str, object]:
        arrays = {"ids": np.full((1, length), 1000), "mask": np.ones((1, length), "int64")}
        return {name: torch.from_numpy(x).cuda() if on_device else x for name, x in arrays.items()}

    model = strida.load(path, device="cuda", precision=precision)
    for length in (3, 512):
        model.run(feeds_of(length))
    pairs, compiled = [], 0
    for length in np.random.default_rng(0).permutation(range(8, 512, 9)).tolist():
        feeds = feeds_of(length)
        first = milliseconds(model, feeds)
        compiled += model.last_run.kernels_compiled
        pairs.append((first, statistics.median(milliseconds(model, feeds) for _ in range(15))))
    first, again = map(statistics.median, zip(*pairs, strict=True))
    ratios = sorted(a / b for a, b in pairs)
    print(
        f"{precision}, {'device' if on_device else 'NumPy'} tensors: new {first:.3f} ms, repeated {again:.3f} ms, "
        f"ratio {statistics.median(ratios):.2f} (worst {ratios[-1]:.2f}), {compiled} kernels compiled"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        export(model_path := Path(folder) / "minilm.onnx")
        for state in ("cold", "warm"):
            print(state, end=": ", flush=True)
            subprocess.run([sys.executable, "-c", _START, model_path], check=True)
        for half_or_single in ("fp16", "fp32"):
            for stays in (False, True):
                new_lengths(model_path, half_or_single, stays)
