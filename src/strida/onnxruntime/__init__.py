"""onnxruntime's Python interface, on Strida: `import strida.onnxruntime as ort`.

The public interface is the names in `__all__`. The modules of this package may change between releases.
"""

from strida.onnxruntime.binding import IOBinding
from strida.onnxruntime.descriptions import ModelMetadata, NodeArg
from strida.onnxruntime.environment import (
    VERSION,
    OrtAllocatorType,
    OrtArenaCfg,
    OrtMemoryInfo,
    OrtMemType,
    create_and_register_allocator,
    disable_telemetry_events,
    enable_telemetry_events,
    get_build_info,
    get_version_string,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_global_thread_pool_sizes,
    set_seed,
)
from strida.onnxruntime.installation import install, submodule
from strida.onnxruntime.options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from strida.onnxruntime.providers import get_all_providers, get_available_providers, get_device
from strida.onnxruntime.session import InferenceSession
from strida.onnxruntime.values import OrtValue

__version__ = VERSION
__getattr__ = submodule
SessionIOBinding = IOBinding

__all__ = [
    "ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel", "IOBinding", "InferenceSession", "ModelMetadata",
    "NodeArg", "OrtAllocatorType", "OrtArenaCfg", "OrtMemType", "OrtMemoryInfo", "OrtValue", "RunOptions",
    "SessionIOBinding", "SessionOptions", "create_and_register_allocator", "disable_telemetry_events",
    "enable_telemetry_events", "get_all_providers", "get_available_providers", "get_build_info", "get_device",
    "get_version_string", "install", "preload_dlls", "set_default_logger_severity", "set_default_logger_verbosity",
    "set_global_thread_pool_sizes", "set_seed",
]  # fmt: skip
