"""The commands that write a model in another form: `convert`, `quantize` and `export`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Option

from strida import tools
from strida.api import load
from strida.cli import options, terminal
from strida.cli.arrays import InputReader
from strida.errors import InputError
from strida.ir.dtypes import Array
from strida.tools.units import amount

Destination = Annotated[Path, Option("--output", "-o", metavar="FILE.onnx", help="Where to write the model.")]


def convert(source: options.Source, output: Destination, as_json: options.Json = False) -> None:
    """Write any model as standard ONNX."""
    if output.exists() and Path(source).exists() and output.samefile(source):
        raise InputError(f"{output} is the model itself; write it to a new file")
    load(source, device="reference").save(output)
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
    size: options.Sizes = None,
    mean: options.Mean = None,
    std: options.Std = None,
    as_json: options.Json = False,
) -> None:
    """Make a model with 8- or 4-bit weights, or a full int8 one."""
    reader = InputReader(load(source, device="reference"), size, mean, std)
    typical, measured = _calls(reader, calibration), _calls(reader, samples)
    report = tools.quantize(source, output, bits=bits, calibration=typical, samples=measured)
    if as_json:
        terminal.print_json(report)
    else:
        terminal.say(report)


def export(
    source: options.Source,
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The folder for the files.")],
    target: Annotated[
        str | None, Option(metavar="TRIPLE", help="Such as aarch64-linux-gnu. By default this machine.")
    ] = None,
    cpu: Annotated[str | None, Option(help="Such as avx2 or neon-dot.")] = None,
    name: Annotated[str, Option(help="What the files and C symbols are called.")] = "model",
    size: Annotated[
        list[str] | None, Option(metavar="NAME=N,...", help="The open sizes of a typical call. Each use adds a plan.")
    ] = None,
    example: Annotated[
        list[Path] | None, Option(metavar="PATH", help="A file with a typical call's inputs. Each adds a plan.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Compile a model into files for a C program."""
    model = load(source, threads=1)
    sizes = [options.parse_sizes([item]) for item in size or ()]
    examples = _calls(InputReader(model, None, None, None), example) or ()
    made = tools.export(model, output, target=target, cpu=cpu, name=name, sizes=sizes, examples=examples)
    if as_json:
        terminal.print_json(made)
        return
    terminal.table(["File", ">Size"], ((path, amount(written)) for path, written in made.files.items()))
    terminal.say(f"\nFor {made.target} ({made.cpu})")
    for plan in made.plans:
        terminal.say(f"Plan: {plan}")


def _calls(reader: InputReader, paths: Sequence[Path] | None) -> list[dict[str, Array]] | None:
    """The inputs of one call from each file, and from each visible file in each folder."""
    if not paths:
        return None
    files = []
    for path in paths:
        inside = [file for file in sorted(path.glob("[!.]*")) if file.is_file()] if path.is_dir() else [path]
        if not inside:
            raise InputError(f"the folder {path} holds no files")
        files += inside
    return [reader.read([str(file)]) for file in files]
