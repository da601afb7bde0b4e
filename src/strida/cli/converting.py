"""The commands that write a model in another form: `convert`, `quantize` and `export`."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from strida import tools
from strida.cli import options, paths, terminal
from strida.cli.arrays import InputReader
from strida.errors import InputError
from strida.ir.dtypes import Array
from strida.tools.progress import counted, logger
from strida.tools.units import amount

Destination = Annotated[Path, Option("--output", "-o", metavar="FILE.onnx", help="Where to write the model.")]


def convert(
    source: options.Source, output: Destination, shape: options.Shapes = None, as_json: options.Json = False
) -> None:
    """Write any model as standard ONNX."""
    check_destination(source, output)
    if output.exists() and Path(source).exists() and output.samefile(source):
        raise InputError(f"{output} is the model itself; write it to a new file")
    options.load_model(source, shape).save(output)
    written = output.expanduser().stat().st_size
    if as_json:
        terminal.print_json({"path": output, "bytes": written})
    else:
        terminal.say(f"Wrote {output} ({amount(written)})")


def quantize(
    source: options.Source,
    output: Destination,
    bits: Annotated[int, Option(help="Of each weight: 8 or 4.")] = 8,
    calibration: Annotated[
        list[Path] | None,
        Option(metavar="PATH", help="A file with one call's inputs, or a folder of them. Makes a full int8 model."),
    ] = None,
    samples: Annotated[
        list[Path] | None, Option(metavar="PATH", help="Likewise, for measuring how the outputs change.")
    ] = None,
    exclude: Annotated[
        list[str] | None,
        Option(
            metavar="PATTERN", help="Leave in floats the layers with this name, operator or weight, as in '*head*'."
        ),
    ] = None,
    mixed: Annotated[bool, Option(help="With 4 bits, keep 8 for the layers that 4 would harm most.")] = True,
    shape: options.Shapes = None,
    size: options.Sizes = None,
    mean: options.Mean = None,
    std: options.Std = None,
    as_json: options.Json = False,
) -> None:
    """Make a model with 8- or 4-bit weights, or a full int8 one."""
    paths.check_order(source, [*(calibration or ()), *(samples or ())])
    check_destination(source, output)
    reader = InputReader(options.load_model(source, shape), size, mean, std)
    with terminal.progress_shown(), warnings.catch_warnings(action="ignore", category=UserWarning):
        typical, measured = _calls(reader, calibration), _calls(reader, samples)
        report = tools.quantize(
            source,
            output,
            bits=bits,
            calibration=typical,
            samples=measured,
            exclude=exclude or (),
            mixed=mixed,
            shapes=options.parse_shapes(shape),
        )
    if as_json:
        terminal.print_json(report)
    else:
        terminal.say(*report.lines())
    for warning in report.warnings:
        terminal.note(f"WARNING: {warning}")


def export(
    source: options.Source,
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The folder for the files.")],
    target: Annotated[
        str | None, Option(metavar="TRIPLE", help="Such as aarch64-linux-gnu or wasm32. By default this machine.")
    ] = None,
    cpu: Annotated[str | None, Option(help="Such as avx2 or neon-dot.")] = None,
    name: Annotated[str, Option(help="What the files and C symbols are called.")] = "model",
    shape: options.Shapes = None,
    size: Annotated[
        list[str] | None, Option(metavar="NAME=N,...", help="The open sizes of a typical call. Each use adds a plan.")
    ] = None,
    example: Annotated[
        list[Path] | None, Option(metavar="PATH", help="A file with a typical call's inputs. Each adds a plan.")
    ] = None,
    capacity: Annotated[
        int, Option(metavar="N", help="The most that a size can be if it depends on data and has no bound of its own.")
    ] = 1024,
    weights: Annotated[
        str | None, Option(help="fastest; small, as the model has them; or fp16. Small for wasm32 and Cortex-M.")
    ] = None,
    precision: options.AnyPrecision = None,
    as_json: options.Json = False,
) -> None:
    """Compile a model into files for a C or JavaScript program."""
    paths.check_order(source, example or ())
    paths.check_suffix(output, "a folder of files for a program")
    model = options.load_model(source, shape, "cpu", threads=1)
    sizes = [options.parse_sizes([item]) for item in size or ()]
    with terminal.progress_shown():
        examples = _calls(InputReader(model, None, None, None), example) or ()
        logger.info("Compiling")
        chosen: dict[str, Any] = {"target": target, "cpu": cpu, "weights": weights, "precision": precision}
        made = tools.export(model, output, name=name, sizes=sizes, examples=examples, capacity=capacity, **chosen)
    if as_json:
        terminal.print_json(made)
        return
    terminal.table(["File", ">Size"], ((path, amount(written)) for path, written in made.files.items()))
    terminal.say("", f"For {made.target} ({made.cpu})")
    for plan in made.plans:
        terminal.say(f"Plan: {plan}")
    for note in made.notes:
        terminal.note(f"Note: {note}")


def check_destination(source: str, output: Path) -> None:
    if "://" not in source and not Path(source).expanduser().exists() and output.is_file():
        raise InputError(f"{source} does not exist but {output} does; if they are swapped, put the new file after -o")
    paths.check_suffix(output, "an ONNX model, the only format that Strida writes", ".onnx")


def _calls(reader: InputReader, given: Sequence[Path] | None) -> list[dict[str, Array]] | None:
    """The inputs of one call from each file, and from each file in and below each folder."""
    files = [file for path in given or () for file in paths.input_files(path)]
    return [reader.read([str(file)]) for file in counted("Reading inputs", files)] or None
