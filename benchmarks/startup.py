"""Seconds from the start of a process to its first result, and its peak memory, beside the format's own engine."""

from __future__ import annotations

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from engines import peers_for
from models import MODELS, path_of

import strida

_CHILD = """
import sys, numpy
from engines import ENGINES
engine, model, feeds = sys.argv[1:]
ENGINES[engine](model, 2)(dict(numpy.load(feeds)))
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")), flush=True)
"""


def start(engine: str, name: str, folder: Path) -> tuple[float, float]:
    """Seconds, and megabytes at the peak."""
    command = [sys.executable, "-c", _CHILD, engine, str(path_of(name)), str(folder / "feeds.npz")]
    environment = os.environ | {"STRIDA_CACHE": str(folder / "cache")}
    started = time.perf_counter()
    with subprocess.Popen(command, cwd=Path(__file__).parent, env=environment, stdout=subprocess.PIPE) as child:
        assert child.stdout
        kilobytes = int(child.stdout.readline())
        return time.perf_counter() - started, kilobytes / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    compileall.compile_dir(Path(strida.__file__).parent, quiet=1)  # as pip leaves an installed package
    print("| Model | Empty cache, s | Warm, s | Peer, s | Warm, MB | Peer, MB |\n|---|---|---|---|---|---|")
    for name in options.models:
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            np.savez(folder / "feeds.npz", **MODELS[name].feeds())
            cold, _ = start("Strida", name, folder)
            rounds = [
                (*start("Strida", name, folder), *start(peers_for(name)[0], name, folder))
                for _ in range(options.rounds)
            ]
        warm, memory, peer, peer_memory = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {name} | {cold:.1f} | {warm:.2f} | {peer:.2f} | {memory:.0f} | {peer_memory:.0f} |", flush=True)


if __name__ == "__main__":
    main()
