"""The commands about this machine: `devices` and `cache`."""

from typing import Annotated

from typer import Option

from strida.cli import options, terminal
from strida.errors import DeviceError, UnsupportedError
from strida.runtime.devices import DEVICES, PRECISIONS, Runtime, available_cores
from strida.tools.units import amount


def devices(as_json: options.Json = False) -> None:
    """List the devices that models can run on."""
    found = []
    for name in DEVICES:
        if name != "auto" and (precisions := [each for each in PRECISIONS if _offers(name, each)]):
            found.append({"name": name, "precisions": precisions, "description": _describe(name)})
    if as_json:
        terminal.print_json(found)
    else:
        rows = ((each["name"], ", ".join(each["precisions"]), each["description"]) for each in found)
        terminal.table(["Device", "Precisions", "Description"], rows)


def _offers(device: str, precision: str) -> bool:
    try:
        runtime = Runtime(device, threads=1)
    except DeviceError:
        return False
    try:
        runtime._backend(precision)
    except UnsupportedError:
        return False
    return True


def _describe(device: str) -> str:
    if device == "reference":
        return "NumPy, without optimisations, for checking results"
    from strida.backends.cpu.target import native_target

    target = native_target()
    return f"{target.cpu} ({target.triple}), {available_cores()} cores, {target.vector_bytes * 8}-bit vectors"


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
