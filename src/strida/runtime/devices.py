"""The devices, and the Runtime that models share."""

from __future__ import annotations

import os
from typing import SupportsIndex

from strida.backends.interface import Backend
from strida.errors import DeviceError, InputError

DEVICES = ("cpu", "reference", "auto", "cuda", "opencl", "vulkan", "metal")
PRECISIONS = ("fp32", "fp16", "bf16")


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Runtime:
    """A device and its threads. Models that are loaded with the same Runtime share them."""

    def __init__(self, device: str = "cpu", threads: int | None = None) -> None:
        if device not in DEVICES:
            raise InputError(f"there is no device {device!r}; choose from {', '.join(DEVICES)}")
        if threads is not None and (not isinstance(threads, SupportsIndex) or threads < 1):
            raise InputError(f"threads must be a whole number from 1 up, not {threads!r}")
        if device not in ("cpu", "reference", "auto"):
            raise DeviceError(f"this version of Strida has no {device} back end; use device='cpu'")
        self.device = "cpu" if device == "auto" else device
        self.threads = int(threads or available_cores())
        if self.device == "cpu":
            from strida.backends.cpu.pool import Pool

            # More threads than cores could only take turns.
            self._pool = Pool.shared(min(self.threads, available_cores()))

    def __repr__(self) -> str:
        return f"Runtime(device={self.device!r}, threads={self.threads})"

    def _backend(self, precision: str) -> Backend:
        """A back end for one model. It holds that model's packed weights."""
        if precision not in PRECISIONS:
            raise InputError(f"there is no precision {precision!r}; choose from {', '.join(PRECISIONS)}")
        if self.device == "reference":
            from strida.backends.reference import ReferenceBackend

            return ReferenceBackend()
        from strida.backends.cpu.backend import CpuBackend

        return CpuBackend(self._pool, precision)
