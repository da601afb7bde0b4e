"""What onnxruntime sets for the whole process. Only the seed bears on results; the rest is accepted and unused."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

from strida.runtime import segment

VERSION = "1.32.0"  # of the interface: the release of onnxruntime that the tests hold it against


def get_version_string() -> str:
    return VERSION


def get_build_info() -> str:
    return f"Strida, with the interface of onnxruntime {VERSION}"


def set_seed(seed: int) -> None:
    """Makes the random operators of later runs repeatable. Their numbers are not onnxruntime's."""
    segment.draw_seeds_from(seed)


def _accept(*arguments: object, **keywords: object) -> None:
    """Strida has no telemetry or logger of this kind, finds its own libraries, and always shares threads and memory."""


disable_telemetry_events = enable_telemetry_events = preload_dlls = _accept
set_default_logger_severity = set_default_logger_verbosity = _accept
set_global_thread_pool_sizes = create_and_register_allocator = _accept


class OrtAllocatorType(IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = CPU = -1
    DEFAULT = 0


@dataclass(frozen=True)
class OrtMemoryInfo:
    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType


class OrtArenaCfg:
    def __init__(self, *settings: int | Mapping[str, int]) -> None:
        self.settings = settings
