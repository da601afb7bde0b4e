"""The options of a session and of a run. One that only tunes onnxruntime is kept, and has no effect."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from typing import Any

from strida.onnxruntime import errors
from strida.onnxruntime.values import OrtValue

# The entries that ask for more than tuning, each with the value that does so, and why Strida cannot honour it.
_REFUSED_ENTRIES = {
    ("session.load_model_format", "ORT"): "Strida reads the .onnx file that an .ort file was made from",
    ("session.save_model_format", "ORT"): "Strida writes only ONNX",
    ("ep.context_enable", "1"): "Strida keeps compiled code in its cache, not in a model's file",
}


class _Choice(IntEnum):
    __str__ = Enum.__str__  # the name, as onnxruntime prints it


class GraphOptimizationLevel(_Choice):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(_Choice):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(_Choice):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True, eq=False, kw_only=True)
class _Options:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"{type(self).__name__} has no entry with the key {key!r}")
        return self._entries[key]


@dataclass(slots=True, eq=False, kw_only=True)
class RunOptions(_Options):
    """Setting `terminate`, from any thread, stops the runs that were given these options."""

    terminate: bool = False
    only_execute_path_to_fetches: bool = False

    def is_set(self) -> bool:
        """Makes this the `stop` of `Model.run`."""
        return self.terminate

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return self._entry(key)

    def add_active_adapter(self, adapter: object) -> None:
        raise errors.NotImplemented("Strida has no LoRA adapters; feed their weights as the model's initializers")


@dataclass(slots=True, eq=False, kw_only=True)
class SessionOptions(_Options):
    intra_op_num_threads: int = 0
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    # These only tune.
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True

    _sizes_by_name: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _sizes_by_denotation: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _initializers: dict[str, OrtValue] = field(default_factory=dict, init=False, repr=False)
    _files: dict[str, bytes] = field(default_factory=dict, init=False, repr=False)
    _providers: list[tuple[str, Mapping[Any, Any]]] = field(default_factory=list, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        if reason := _REFUSED_ENTRIES.get((key, value)):
            raise errors.NotImplemented(f"{key}={value} cannot be honoured: {reason}")
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entry(key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes_by_name[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._sizes_by_denotation[denotation.lower()] = size

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """In place of the model's own. A session takes the content that `value` has when the session is made."""
        self._initializers[name] = value

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        self._initializers.update(zip(names, values, strict=True))

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._files[name] = bytes(memoryview(buffer).cast("B")[:length])

    def add_provider(self, name: str, options: Mapping[Any, Any]) -> None:
        self._providers.append((name, options))

    def has_providers(self) -> bool:
        return bool(self._providers)

    def register_custom_ops_library(self, path: str) -> None:
        raise errors.NotImplemented(
            f"{path} holds kernels for onnxruntime, which Strida cannot call; define the operators with "
            "InferenceSession(..., operators={'domain::Name': function})"
        )
