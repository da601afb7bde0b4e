"""The devices, and the Runtime that models share."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, SupportsIndex

from strida.errors import DeviceError, InputError, how_to_install
from strida.executable.run import Backend
from strida.runtime import cache
from strida.runtime.locks import Lock
from strida.runtime.placement import PlacedBackend

if TYPE_CHECKING:
    from strida.devices.device import Device

GPUS = ("cuda", "metal", "vulkan", "opencl")  # in the order in which "auto" tries them
DEVICES = ("cpu", "reference", "auto", *GPUS)
PRECISIONS = ("fp32", "fp16", "bf16")

_opening = Lock()


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def open_gpu(name: str) -> Device:
    """A process opens each at most once. If there is none, the DeviceError says what to install."""
    try:
        with _opening:
            device = _opened(name)
    except ImportError as error:
        raise DeviceError(f"the {name} back end is not installed ({error}); {how_to_install(name)}") from error
    device.check_process()
    return device


@functools.cache
def _opened(name: str) -> Device:
    if name == "cuda":
        from strida.devices.cuda import CudaDevice

        return CudaDevice()
    if name == "opencl":
        from strida.devices.opencl import OpenClDevice

        return OpenClDevice()
    from strida.devices.webgpu import WebGpuDevice

    return WebGpuDevice(name.capitalize())


def best_device() -> str:
    """A driver that only imitates a GPU on the processor is slower than Strida's own code for it."""
    for name in GPUS:
        with suppress(DeviceError):
            if not open_gpu(name).is_software:
                return name
    return "cpu"


class Runtime:
    """A device and its threads. Models that are loaded with the same Runtime share them."""

    def __init__(self, device: str = "cpu", threads: int | None = None) -> None:
        if device not in DEVICES:
            raise InputError(f"there is no device {device!r}; choose from {', '.join(DEVICES)}")
        if threads is not None and (not isinstance(threads, SupportsIndex) or threads < 1):
            raise InputError(f"threads must be a whole number from 1 up, not {threads!r}")
        self.device = best_device() if device == "auto" else device
        self.threads = int(threads or available_cores())
        if self.device in GPUS:
            open_gpu(self.device)
        if self.device != "reference":
            from strida.devices.thread_pool import Pool

            # More threads than cores could only take turns.
            self._pool = Pool.shared(min(self.threads, available_cores()))

    def __repr__(self) -> str:
        return f"Runtime(device={self.device!r}, threads={self.threads})"

    def _backend(self, precision: str, pins: Mapping[str, str] | None = None) -> Backend:
        """A back end for one model. It holds that model's packed weights."""
        if precision not in PRECISIONS:
            raise InputError(f"there is no precision {precision!r}; choose from {', '.join(PRECISIONS)}")
        if self.device == "reference":
            if pins:
                raise InputError("the reference device evaluates every node itself, so it takes no placement")
            from strida.runtime.reference import ReferenceBackend

            return ReferenceBackend()
        pins = dict(pins or {})
        backends = {name: self._backend_on(name, precision) for name in {"cpu", self.device, *pins.values()}}
        return backends["cpu"] if len(backends) == 1 else PlacedBackend(self.device, backends, pins)

    def _backend_on(self, name: str, precision: str) -> Backend:
        if name == "cpu":
            from strida.devices.cpu import CpuBackend

            return CpuBackend(self._pool, precision)
        from strida.devices.gpu_backend import CudaBackend, GpuBackend

        device = open_gpu(name)
        # PoCL has a cache of its own, and takes three times as long to compile when it is asked for a binary.
        binaries = cache.Binaries(device.description) if cache.limit() and not device.is_software else None
        return (CudaBackend if name == "cuda" else GpuBackend)(device, precision, binaries)
