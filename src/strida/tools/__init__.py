"""The jobs around the engine. Each function here is also a subcommand of `strida`."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from strida.tools.comparison import compare
    from strida.tools.exporting import export
    from strida.tools.inspection import inspect
    from strida.tools.profiling import profile
    from strida.tools.quantization import quantize
    from strida.tools.samples import make_inputs
    from strida.tools.timing import bench
else:
    _MODULES = {
        "bench": "timing",
        "compare": "comparison",
        "export": "exporting",
        "inspect": "inspection",
        "make_inputs": "samples",
        "profile": "profiling",
        "quantize": "quantization",
    }

    def __getattr__(name: str) -> object:
        """Imports a tool on first use, so that none pays for another's dependencies."""
        if name not in _MODULES:
            raise AttributeError(f"module 'strida.tools' has no attribute {name!r}")
        return getattr(importlib.import_module(f"strida.tools.{_MODULES[name]}"), name)


__all__ = ["bench", "compare", "export", "inspect", "make_inputs", "profile", "quantize"]
