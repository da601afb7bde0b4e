"""The commands `run` and `bench`."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Option

from strida import tools
from strida.cli import options, paths, terminal, token_rates
from strida.cli.arrays import InputReader, flattened, save_arrays, storable
from strida.cli.label_files import Labels, parse_labels, read_labels
from strida.cli.labels import Guess, is_classifier, top_classes
from strida.errors import InputError
from strida.formats.sources import is_language_model
from strida.ir.dtypes import Array
from strida.runtime.model import Model, RunReport
from strida.tools.codes import dequantized
from strida.tools.progress import counted
from strida.tools.units import amount, duration, shape_text

_SHOWN = 8  # the elements of an output that are printed in full
_IN_JSON = 4096  # and that JSON holds; --output keeps any number


@dataclass(frozen=True)
class _Result:
    outputs: dict[str, Array]
    classes: list[list[Guess]] | None
    run: RunReport | None


def run(
    source: options.Source,
    inputs: options.Inputs = None,
    labels: Annotated[
        str | None, Option(metavar="FILE", help="Print the best classes, with these names. By default the model's.")
    ] = None,
    top: Annotated[int, Option(min=1, help="How many classes.")] = 5,
    output: Annotated[Path | None, Option("--output", "-o", metavar="FILE.npz", help="Save the outputs.")] = None,
    trace_flow: Annotated[bool, Option("--trace-flow", help="Log each call of a branch or loop body.")] = False,
    timeout: Annotated[float | None, Option(min=0, metavar="SECONDS", help="Stop a run that takes longer.")] = None,
    shape: options.Shapes = None,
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
    """Run a model and print its outputs: once, or for each of several pictures or a folder."""
    paths.check_order(source, [*(inputs or ()), labels])
    paths.check_suffix(output, "an .npz archive of all the outputs", ".npz")
    names = None if labels is None else read_labels(labels)
    model = options.load_model(source, shape, device, place, threads, precision)
    reader = InputReader(model, size, mean, std, seed)

    def call(arguments: Sequence[str] | None) -> _Result:
        feeds = reader.complete(arguments)
        model.reset_state()
        with terminal.showing("strida.flow", terminal.Notes()) if trace_flow else nullcontext():
            outputs = model.run(feeds, timeout)
        return _Result(flattened(outputs), _classify(model, outputs, names, top), model.last_run)

    if (calls := reader.calls(inputs or ())) is None:
        result = call(inputs)
        if output:
            save_arrays(output, result.outputs)
        if as_json:
            terminal.print_json(_in_json(result))
        else:
            _print_result(result)
        return
    listed, saved = [], dict[str, Array]()
    with terminal.progress_shown() if as_json else nullcontext():  # printed results show the progress themselves
        for file, arguments in counted("Running", calls.items()):
            result = call(arguments)
            if output:
                saved |= {f"{file}/{name}": array for name, array in result.outputs.items()}
            if as_json:
                listed.append({"file": file} | _in_json(result))
            else:
                terminal.say(file)
                _print_result(result)
                terminal.say()
    if output:
        save_arrays(output, saved)
    if as_json:
        terminal.print_json(listed)


def bench(
    source: options.Source,
    inputs: options.Inputs = None,
    runs: Annotated[int | None, Option(help="By default, as many as fit in two seconds.")] = None,
    prompt_tokens: Annotated[int | None, Option(min=1, help="For a language model; by default 512.")] = None,
    new_tokens: Annotated[int | None, Option(min=1, help="That a language model generates; by default 64.")] = None,
    sequences: Annotated[int | None, Option(min=1, help="That a language model generates together.")] = None,
    weights: options.Weights = None,
    context: options.Context = None,
    shape: options.Shapes = None,
    size: options.Sizes = None,
    seed: options.Seed = 0,
    mean: options.Mean = None,
    std: options.Std = None,
    device: options.Device = "cpu",
    place: options.Places = None,
    threads: options.Threads = None,
    precision: options.AnyPrecision = None,
    as_json: options.Json = False,
) -> None:
    """Time whole runs of a model, or a language model's tokens a second."""
    paths.check_order(source, inputs or ())
    if is_language_model(source) or any((prompt_tokens, new_tokens, sequences, weights, context)):
        if any((inputs, shape, size, mean, std, place)):
            raise InputError("a language model takes no inputs, --shape, --size, --mean, --std or --place")
        with terminal.progress_shown():
            language_model = options.load_language_model(source, weights, context, device, threads, precision)
            rates = token_rates.measure(language_model, prompt_tokens, new_tokens, sequences or 1, runs, seed)
        (terminal.print_json if as_json else _print_rates)(rates)
        return
    model = options.load_model(source, shape, device, place, threads, precision or "fp32")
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


def _print_rates(rates: token_rates.TokenRates) -> None:
    each = f" in each of {rates.sequences} sequences" if rates.sequences > 1 else ""
    terminal.say(f"Prompt      {rates.prompt_tokens_per_second:.1f} tokens/s over {rates.prompt_tokens} tokens")
    terminal.say(f"Generating  {rates.new_tokens_per_second:.1f} tokens/s over the next {rates.new_tokens}{each}")
    terminal.say(f"First run   {duration(rates.first)}")


def _classify(model: Model, outputs: Mapping[str, Any], labels: Labels | None, top: int) -> list[list[Guess]] | None:
    scores = flattened({info.name: dequantized(outputs[info.name], info) for info in model.outputs})
    if labels is not None:
        return top_classes(scores, labels, top)
    own = parse_labels(model.metadata.get("labels", ""))
    return top_classes(scores, own, top) if is_classifier(scores, own) else None


def _in_json(result: _Result) -> dict[str, Any]:
    return vars(result) | {"outputs": {name: _summary(array) for name, array in result.outputs.items()}}


def _print_result(result: _Result) -> None:
    if result.classes is not None:
        _print_classes(result.classes)
    else:
        rows = ((name, x.dtype, shape_text(x.shape), _preview(storable(x))) for name, x in result.outputs.items())
        terminal.table(["Output", "Type", "Shape", "Values"], rows)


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
