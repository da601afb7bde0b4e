"""The commands about this machine: `devices` and `cache`."""

from typing import Annotated

from typer import Option

from strida.cli import options, terminal
from strida.errors import DeviceError
from strida.runtime.devices import GPUS, PRECISIONS, best_device, open_gpu
from strida.system import available_cores
from strida.tools.units import amount


def devices(
    everything: Annotated[bool, Option("--all", help="With --json, include the unavailable ones.")] = False,
    as_json: options.Json = False,
) -> None:
    """List the devices that models can run on, and what the others lack."""
    found, missing = [], []
    for name in ("cpu", "reference", *GPUS):
        try:
            found.append({"name": name, "precisions": PRECISIONS, "description": _describe(name)})
        except DeviceError as error:
            missing.append({"name": name, "precisions": (), "description": f"unavailable: {error}"})
    if as_json:
        terminal.print_json(found + missing if everything else found)
    else:
        rows = ((each["name"], ", ".join(each["precisions"]), each["description"]) for each in found + missing)
        terminal.table(["Device", "Precisions", "Description"], rows)
        terminal.say("", f"auto chooses {best_device()}")


def _describe(device: str) -> str:
    if device == "reference":
        return "NumPy, without optimisations, for checking results"
    if device in GPUS:
        gpu = open_gpu(device)
        caveat = ", which only imitates a GPU on the processor" if gpu.is_software else ""
        return gpu.description + caveat
    from strida.codegen.cpu.processors import native_target

    target = native_target()
    core = target.tuned_for or target.cpu
    return f"{core} ({target.triple}), {available_cores()} cores, {target.vector_bytes * 8}-bit vectors"


def cache(
    clear: Annotated[bool, Option("--clear", help="Delete everything in it.")] = False, as_json: options.Json = False
) -> None:
    """Show or clear the cache of compiled models."""
    from strida.runtime import cache as store

    if clear:
        store.clear()
    entries, size = store.usage()
    if as_json:
        terminal.print_json({"folder": store.folder(), "entries": entries, "bytes": size})
    else:
        terminal.say(f"{store.folder()}: {entries} entries, {amount(size)}")
