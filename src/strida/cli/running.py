"""The commands `run` and `bench`."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Option

from strida import tools
from strida.cli import options, terminal
from strida.cli.arrays import InputReader, flattened, save_arrays, storable
from strida.cli.labels import Guess, read_labels, top_classes
from strida.ir.dtypes import Array
from strida.tools.units import amount, duration, shape_text

_SHOWN = 8  # the elements of an output that are printed in full
_IN_JSON = 4096  # and that JSON holds; --output keeps any number


def run(
    source: options.Source,
    inputs: options.Inputs = None,
    labels: Annotated[str | None, Option(metavar="FILE", help="Print the best classes, with these names.")] = None,
    top: Annotated[int, Option(min=1, help="How many classes.")] = 5,
    output: Annotated[Path | None, Option("--output", "-o", metavar="FILE.npz", help="Save the outputs.")] = None,
    trace_flow: Annotated[bool, Option("--trace-flow", help="Log each call of a branch or loop body.")] = False,
    timeout: Annotated[float | None, Option(min=0, metavar="SECONDS", help="Stop a run that takes longer.")] = None,
    size: options.Sizes = None,
    seed: options.Seed = 0,
    mean: options.Mean = None,
    std: options.Std = None,
    device: options.Device = "cpu",
    place: options.Places = None,
    threads: options.Threads = None,
    precision: options.Precision = "fp32",
    as_json: options.Json = False,
) -> None:
    """Run a model once, and print its outputs."""
    names = None if labels is None else read_labels(labels)
    model = options.load_model(source, device, place, threads, precision)
    feeds = InputReader(model, size, mean, std, seed).complete(inputs)
    with _flow_logged() if trace_flow else nullcontext():
        arrays = flattened(model.run(feeds, timeout))
    if output:
        save_arrays(output, arrays)
    classes = None if names is None else top_classes(arrays, names, top)
    if as_json:
        outputs = {name: _summary(array) for name, array in arrays.items()}
        terminal.print_json({"outputs": outputs, "classes": classes, "run": model.last_run})
    elif classes is not None:
        _print_classes(classes)
    else:
        rows = ((name, x.dtype, shape_text(x.shape), _preview(storable(x))) for name, x in arrays.items())
        terminal.table(["Output", "Type", "Shape", "Values"], rows)


def bench(
    source: options.Source,
    inputs: options.Inputs = None,
    runs: Annotated[int | None, Option(help="By default, as many as fit in two seconds.")] = None,
    size: options.Sizes = None,
    seed: options.Seed = 0,
    mean: options.Mean = None,
    std: options.Std = None,
    device: options.Device = "cpu",
    place: options.Places = None,
    threads: options.Threads = None,
    precision: options.Precision = "fp32",
    as_json: options.Json = False,
) -> None:
    """Time whole runs of a model."""
    model = options.load_model(source, device, place, threads, precision)
    timing = tools.bench(model, InputReader(model, size, mean, std, seed).complete(inputs), runs=runs)
    if as_json:
        terminal.print_json(timing)
        return
    spread = f"fastest {duration(timing.fastest)}, 90% within {duration(timing.p90)}"
    terminal.say(f"Median      {duration(timing.median)} over {timing.runs} runs ({spread})")
    terminal.say(f"First run   {duration(timing.first)}")
    terminal.say(f"Arithmetic  {timing.flops / 1e9:.3g} GFLOP, at {timing.flops / timing.median / 1e9:.1f} GFLOP/s")
    terminal.say(f"Memory      {amount(timing.memory_bytes)}, without the weights")
    terminal.say(f"Host steps  {timing.host_steps}")


@contextmanager
def _flow_logged() -> Iterator[None]:
    logger, handler = logging.getLogger("strida.flow"), logging.StreamHandler()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def _summary(array: Array) -> dict[str, Any]:
    values = storable(array) if array.size <= _IN_JSON else None
    return {"dtype": array.dtype, "shape": array.shape, "values": values}


def _preview(array: Array) -> str:
    items = array.ravel()[:_SHOWN].tolist()
    if array.size <= _SHOWN or array.dtype.kind not in "iubf":
        shown = ", ".join(f"{item:.6g}" if isinstance(item, float) else repr(item) for item in items)
        return shown + (", ..." if array.size > _SHOWN else "")
    with np.errstate(all="ignore"):
        return f"from {array.min():.6g} to {array.max():.6g}, mean {array.mean(dtype=np.float64):.6g}"


def _print_classes(classes: Sequence[Sequence[Guess]]) -> None:
    for item, guesses in enumerate(classes):
        if len(classes) > 1:
            terminal.say(f"Item {item}")
        terminal.table([">Score", ">Class", "Label"], ((f"{g.score:.4g}", g.index, g.label) for g in guesses))
