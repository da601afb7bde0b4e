"""A step of Adam on all of a network's weights at batch 8, beside PyTorch: its time, its memory and the first step."""

from __future__ import annotations

import argparse
import multiprocessing
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

NETWORKS, BATCH, CLASSES, RATE = ("ResNet-18", "MobileViT", "MiniLM", "DINOv2"), 8, 10, 1e-4
LABELS = np.arange(BATCH) % CLASSES


def classifier(name: str) -> tuple[Any, Any]:
    import torch
    from pytorch import network

    class Mean(torch.nn.Module):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return x.mean((2, 3) if x.ndim == 4 else 1)

    body, example = network(name)
    shape, body = (BATCH, *example.shape[1:]), torch.nn.Sequential(body, Mean())
    x = torch.randn(shape) if example.is_floating_point() else torch.randint(5, 5000, shape)
    return torch.nn.Sequential(body, torch.nn.Linear(body(x).shape[1], CLASSES)).eval().requires_grad_(), x


def export(name: str, folder: Path) -> None:
    import onnx
    import torch

    model, x = classifier(name)
    torch.onnx.export(model, (x,), folder / "model.onnx", do_constant_folding=False, dynamo=False)
    names = {each.name for each in onnx.load(folder / "model.onnx").graph.initializer}
    np.savez(folder / "batch.npz", x=x.numpy(), names=sorted(names & dict(model.named_parameters()).keys()))


def ours(folder: Path, device: str, threads: int, precision: str) -> Callable[[], float]:
    import strida

    x, names = np.load(folder / "batch.npz").values()
    model = strida.load(folder / "model.onnx", device=device, threads=threads, precision=precision)
    trainer = strida.train.Trainer(model, optimizer=strida.train.Adam(RATE), trainable=names.tolist())
    return lambda: trainer.step(x, LABELS)


def theirs(name: str, device: str, threads: int, compiles: bool) -> Callable[[], float]:
    import torch

    torch.set_num_threads(threads)
    model, x = classifier(name)
    layout = torch.channels_last if x.ndim == 4 else torch.preserve_format
    model, x, y = model.to(device, memory_format=layout), x.to(memory_format=layout), torch.from_numpy(LABELS)
    optimizer = torch.optim.Adam(model.parameters(), RATE, fused=True)
    forward = torch.compile(model) if compiles else model

    def step() -> float:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(forward(x.to(device)), y.to(device))
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def work(pipe: Connection, make: Callable[..., Callable[[], float]], *arguments: object) -> None:
    """In a process of its own, so that its memory can be told."""
    started = time.perf_counter()
    losses, first = [(step := make(*arguments))()], time.perf_counter() - started
    pipe.send((first, losses + [step() for _ in range(4)]))
    while pipe.recv():
        times = [time.perf_counter()]
        while len(times) < 3 or times[-1] < times[0] + 0.5:
            step()
            times.append(time.perf_counter())
        pipe.send(statistics.median(np.diff(times)))
    pipe.send(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)


def race(name: str, folder: Path, args: argparse.Namespace) -> None:
    spawning = multiprocessing.get_context("spawn")
    (exporter := spawning.Process(target=export, args=(name, folder))).start()
    exporter.join()
    engines = {"Strida": (ours, folder, args.device, args.threads, args.precision)}
    engines["eager"] = theirs, name, args.device, args.threads, False
    if not args.no_compile:
        engines["torch.compile"] = theirs, name, args.device, args.threads, True
    pipes, starts = {}, {}
    for engine, job in engines.items():
        pipes[engine], far_end = spawning.Pipe()
        spawning.Process(target=work, args=(far_end, *job), daemon=True).start()
        far_end.close()
        starts[engine] = pipes[engine].recv()

    def ask(engine: str, goes_on: bool) -> float:
        time.sleep(0.1)  # for the other engines' threads to stop spinning
        pipes[engine].send(goes_on)
        return pipes[engine].recv()

    turns = [{engine: ask(engine, True) for engine in engines} for _ in range(args.rounds)]
    for engine, (first, losses) in starts.items():
        step = f"{statistics.median(turn[engine] for turn in turns) * 1e3:.4g} ms"
        rest = f"first after {first:.1f} s, {ask(engine, False):,} MB, losses {losses[0]:.4f} to {losses[-1]:.4f}"
        print(f"{name}, {engine}: {step}, {rest}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=NETWORKS)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--precision", default="fp32", help="Strida's")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes minutes")
    args = parser.parse_args()
    for name in args.networks:
        with tempfile.TemporaryDirectory() as folder:
            race(name, Path(folder), args)


if __name__ == "__main__":
    main()
