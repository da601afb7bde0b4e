"""The `strida` command."""

from __future__ import annotations

import io
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import strida
from strida.cli import chatting, converting, examining, running, serving, system, terminal, training

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

for command in (
    running.run,
    running.bench,
    chatting.chat,
    serving.serve,
    examining.inspect,
    examining.profile,
    examining.compare,
    converting.convert,
    converting.quantize,
    converting.export,
    training.train,
    system.devices,
    system.cache,
):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"strida {strida.__version__}")
        raise typer.Exit


@app.callback()
def _strida(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Runs, serves, examines, converts and trains ONNX, TFLite, Circle and .mnn models."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0 for success, 1 if `compare` or `inspect` finds a problem, and 2 for an error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as standard error has it
    try:
        app(arguments, prog_name="strida")
    except strida.StridaError as error:
        terminal.note(f"error: {error}")
        if "shapes=" in str(error):
            terminal.note("Here that is --shape INPUT=SIZES, as in --shape x=batch,224,224,3")
        raise SystemExit(2) from None
    except OSError as error:
        terminal.note(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
        raise SystemExit(2) from None
