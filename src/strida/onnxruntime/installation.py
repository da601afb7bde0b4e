"""Makes this package the one that `import onnxruntime` gives."""

from __future__ import annotations

import functools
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
    """The package's `__getattr__`. Programs reach the errors through `capi`, without importing it."""
    if name == "capi":
        return _stand_in(name)
    if sys.modules.get(_NAME) is sys.modules[_OWN] and name in _TOOLS:
        return importlib.import_module(f"{_NAME}.{name}")
    raise AttributeError(f"module {_OWN!r} has no attribute {name!r}")


@functools.cache
def _stand_in(name: str) -> ModuleType:
    module = ModuleType(f"{_NAME}.{name}")
    for source in map(importlib.import_module, _STAND_INS[name]):
        vars(module).update({key: getattr(source, key) for key in source.__all__})
    for parent, _, child in (each.rpartition(".") for each in _STAND_INS):
        if parent == name:
            setattr(module, child, _stand_in(f"{name}.{child}"))
    return module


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

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _stand_in(spec.name.partition(".")[2])

    def exec_module(self, module: ModuleType) -> None:
        """It is complete as it was made."""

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
