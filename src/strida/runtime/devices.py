"""The devices, and the Runtime that models share."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterable
from contextlib import suppress
from typing import SupportsIndex

from strida.devices.cpu import Cpu
from strida.devices.gpu import Gpu
from strida.devices.thread_pool import ThreadPool
from strida.errors import DeviceError, InputError, how_to_install
from strida.runtime import cache
from strida.runtime.backend import Backend, NativeBackend
from strida.runtime.locks import Lock
from strida.system import available_cores

GPUS = ("cuda", "metal", "vulkan", "opencl")  # in the order in which "auto" tries them
DEVICES = ("cpu", "reference", "auto", *GPUS)
PRECISIONS = ("fp32", "fp16", "bf16", "int8")

_opening = Lock()


def open_gpu(name: str) -> Gpu:
    """A process opens each at most once. If there is none, the DeviceError says what to install."""
    try:
        with _opening:
            device = _opened(name)
    except ImportError as error:
        raise DeviceError(f"the {name} back end is not installed ({error}); {how_to_install(name)}") from error
    device.check_process()
    return device


@functools.cache
def _opened(name: str) -> Gpu:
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

    def __repr__(self) -> str:
        return f"Runtime(device={self.device!r}, threads={self.threads})"


def check_precision(precision: str) -> None:
    if precision not in PRECISIONS:
        raise InputError(f"there is no precision {precision!r}; choose from {', '.join(PRECISIONS)}")


def backend_for(runtime: Runtime, precision: str = "fp32", pinned: Iterable[str] = ()) -> Backend:
    """A back end for one model, which may also use the devices that some of its nodes are `pinned` to."""
    check_precision(precision)
    if runtime.device == "reference":
        if pinned:
            raise InputError("the reference device evaluates every node itself, so it takes no placement")
        from strida.runtime.reference import ReferenceBackend

        return ReferenceBackend()
    # PoCL has a cache of its own, and takes three times as long to compile when it is asked for a binary.
    gpus = {
        gpu: cache.Binaries(gpu.description) if cache.limit() and not gpu.is_software else None
        for gpu in map(open_gpu, sorted({runtime.device, *pinned} - {"cpu"}))
    }
    pool = ThreadPool.shared(min(runtime.threads, available_cores()))  # more threads than cores could only take turns
    cpu = Cpu(pool, precision)
    if precision == "fp16" and not gpus and not cpu.target.multiplies_float16:
        warnings.warn("Strida has no fp16 arithmetic for this processor, so it computes in float32", stacklevel=4)
    return NativeBackend(cpu, gpus, runtime.device, precision)
