"""Makes this package the one that `import onnxruntime` gives."""

from __future__ import annotations

import importlib
import sys
import warnings
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from strida.onnxruntime.environment import VERSION

if TYPE_CHECKING:
    from importlib.metadata import Distribution

_NAME, _OWN = "onnxruntime", "strida.onnxruntime"
_NATIVE = [_OWN, f"{_OWN}.errors"]

# The submodules that libraries import, each with the modules whose public names it has.
_STAND_INS = {
    "capi": [],
    "capi._pybind_state": _NATIVE,
    "capi.onnxruntime_pybind11_state": _NATIVE,
    "capi.onnxruntime_inference_collection": [_OWN],
    "transformers": [],
    "transformers.io_binding_helper": [f"{_OWN}.type_helper"],
}
# These only edit files, in plain Python. Where onnxruntime is installed they stay its own, and run models on Strida.
_TOOLS = ("backend", "datasets", "quantization", "tools", "transformers")


def install() -> None:
    """From now on, `import onnxruntime` in this process gives this package, whether or not onnxruntime is installed.

    Call it before importing the libraries that are to run on Strida.
    """
    package = sys.modules[_OWN]
    if sys.modules.get(_NAME) is package:
        return
    if sys.modules.get(_NAME):
        warnings.warn("onnxruntime was imported before install(); whatever imported it still runs on it", stacklevel=2)
    for name in [name for name in sys.modules if name.partition(".")[0] == _NAME]:
        del sys.modules[name]
    real = PathFinder.find_spec(_NAME)
    sys.meta_path.append(_Finder(list(real.submodule_search_locations or ()) if real else []))
    sys.modules[_NAME] = package


def submodule(name: str) -> ModuleType:
    """The package's `__getattr__`. Without it, `from onnxruntime import capi` would look under Strida's name."""
    if sys.modules.get(_NAME) is sys.modules[_OWN] and name in ("capi", *_TOOLS):
        return importlib.import_module(f"{_NAME}.{name}")
    raise AttributeError(f"module {_OWN!r} has no attribute {name!r}")


class _Finder:
    """Comes last in `sys.meta_path`, for what the other finders lack: submodules, and the distribution's metadata."""

    def __init__(self, real_folders: Sequence[str]) -> None:
        self.real_folders = real_folders

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, name = fullname.partition(".")
        if package != _NAME:
            return None
        if name in _TOOLS and (spec := PathFinder.find_spec(fullname, self.real_folders)):
            return spec
        loader: Any = self
        return ModuleSpec(fullname, loader, is_package=not _STAND_INS[name]) if name in _STAND_INS else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for source in map(importlib.import_module, _STAND_INS[module.__name__.partition(".")[2]]):
            vars(module).update({name: getattr(source, name) for name in source.__all__})

    def find_distributions(self, context: Any = None) -> Iterable[Distribution]:
        from importlib.metadata import Distribution  # slow to import, and whoever asks has done so

        files = {"METADATA": f"Metadata-Version: 2.1\nName: {_NAME}\nVersion: {VERSION}\n", "top_level.txt": _NAME}

        class StandIn(Distribution):
            def read_text(self, filename: str) -> str | None:
                return files.get(filename)

            def locate_file(self, path: Any) -> Any:
                return Path(__file__).parent.parent / path

        wanted = getattr(context, "name", None)
        return [StandIn()] if wanted == _NAME or (wanted is None and not self.real_folders) else []
