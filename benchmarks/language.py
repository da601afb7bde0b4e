"""Language models beside llama.cpp, on the same GGUF files: tokens a second, batches, start-up and memory.

Build llama.cpp for this processor first: CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-cache-dir llama-cpp-python
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

PROMPT, DEEP, STEPS, ROUNDS, SEQUENCES = 512, 2048, 32, 3, 8
CONTEXT = DEEP + 256
TOKENS = [100 + number * 7919 % 20_000 for number in range(DEEP + STEPS)]
JOBS = {"prompt": (0, PROMPT, PROMPT), "generating": (STEPS, STEPS, 1), "deep": (DEEP, STEPS, 1)}

Extend: TypeAlias = Callable[[int, list[int]], object]  # keeps so many tokens, and then appends these


def ours(file: str, threads: int) -> Extend:
    from strida import llm

    sequence = llm.load(file, context=CONTEXT, threads=threads).sequence()
    return lambda kept, tokens: (sequence.truncate(kept), sequence.extend(tokens))


def theirs(file: str, threads: int, flash: bool = True) -> Extend:
    from llama_cpp import Llama

    model = Llama(file, n_ctx=CONTEXT, n_threads=threads, n_threads_batch=threads, flash_attn=flash, verbose=False)

    def extend(kept: int, tokens: list[int]) -> None:
        model.n_tokens = kept
        model.eval(tokens)

    return extend


def rate(extend: Extend, depth: int, count: int, step: int) -> float:
    time.sleep(0.1)  # for the other engines' threads to stop spinning
    started = time.perf_counter()
    for first in range(depth, depth + count, step):
        extend(first, TOKENS[first : first + step])
    return count / (time.perf_counter() - started)


def speed(file: str, threads: int) -> None:
    """llama.cpp counts with the faster of its two kinds of attention."""
    engines = ours(file, threads), theirs(file, threads), theirs(file, threads, flash=False)
    for job, (depth, count, step) in JOBS.items():
        for extend in engines:
            extend(0, TOKENS[: depth or PROMPT])
            rate(extend, depth, step, step)
        turns = [[rate(extend, depth, count, step) for extend in engines] for _ in range(ROUNDS)]
        mine, *others = map(statistics.median, zip(*turns, strict=True))
        print(f"  {job}: {mine:.1f} tokens/s, llama.cpp {max(others):.1f}, {mine / max(others):.2f}x", flush=True)


def batches(file: str, threads: int) -> None:
    from strida import llm

    model = llm.load(file, threads=threads)

    def together(count: int) -> float:
        requests = [model.submit([token], max_tokens=STEPS, ignore_eos=True) for token in TOKENS[:count]]
        started = time.perf_counter()
        return sum(len(request.result().tokens) for request in requests) / (time.perf_counter() - started)

    turns = [(together(1), together(SEQUENCES)) for _ in range(1 + ROUNDS)][1:]
    one, many = map(statistics.median, zip(*turns, strict=True))
    print(f"  {SEQUENCES} sequences: {many:.1f} tokens/s, one {one:.1f}, {many / one:.2f}x", flush=True)


def first_token(engine: str, file: str, threads: int) -> None:
    """In a process of its own. It prints when that token came, and its peak memory once the context is filled."""
    if engine == "llama.cpp":
        (extend := theirs(file, threads))(0, TOKENS[:STEPS])
    else:
        from strida import llm

        model = llm.load(file, context=CONTEXT, threads=threads)
        model.generate([{"role": "user", "content": "Hello!"}], max_tokens=1)
        sequence = model.sequence()

        def extend(kept: int, tokens: list[int]) -> object:
            return sequence.extend(tokens)

    print(time.time())
    extend(0, TOKENS[:DEEP])
    extend(DEEP, TOKENS[-1:])
    print(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def start_up(file: str, threads: int) -> None:
    with tempfile.TemporaryDirectory() as cache:
        for name, engine in {"empty cache": "strida", "warm cache": "strida", "llama.cpp": "llama.cpp"}.items():
            code = f"import language; language.first_token({engine!r}, {file!r}, {threads})"
            environment, started = os.environ | {"STRIDA_CACHE": cache}, time.time()
            words = subprocess.check_output([sys.executable, "-c", code], env=environment, cwd=Path(__file__).parent)
            came, peak = map(float, words.split())
            print(f"  {name}: first token after {came - started:.2f} s, {peak / 1024:,.0f} MB at most", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (speed, batches, start_up)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=os.path.abspath)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    for file in args.files:
        print(Path(file).name, flush=True)
        for name in args.parts:
            parts[name](file, args.threads)


if __name__ == "__main__":
    main()
