"""Strida compiles neural networks to native code for the machine it runs on.

The public interface is the names below, `strida.expr`, `strida.llm`, `strida.serve`, `strida.train`, `strida.tools`
and `strida.vision`. Every other module may change between releases.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from strida.api import build, load
from strida.errors import DeviceError, InputError, LimitError, ModelError, Stopped, StridaError, UnsupportedError
from strida.runtime.devices import Runtime
from strida.runtime.model import Model
from strida.version import VERSION

if TYPE_CHECKING:
    from strida import expr, llm, tools, train, vision
else:

    def __getattr__(name: str) -> ModuleType:
        """Imports these modules on first use, so that programs which only load models start sooner."""
        if name not in ("expr", "llm", "serve", "tools", "train", "vision"):
            raise AttributeError(f"module 'strida' has no attribute {name!r}")
        return importlib.import_module(f"strida.{name}")


__version__ = VERSION

__all__ = [
    "DeviceError",
    "InputError",
    "LimitError",
    "Model",
    "ModelError",
    "Runtime",
    "Stopped",
    "StridaError",
    "UnsupportedError",
    "build",
    "expr",
    "llm",
    "load",
    "tools",
    "train",
    "vision",
]
