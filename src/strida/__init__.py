"""Strida compiles neural networks to native code for the machine it runs on.

The public interface is the names below and `strida.expr`. Every other module may change between releases.
"""

from strida.api import load
from strida.errors import DeviceError, InputError, LimitError, ModelError, Stopped, StridaError, UnsupportedError
from strida.runtime.devices import Runtime
from strida.runtime.model import Model

__version__ = "0.1.0"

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
    "load",
]
