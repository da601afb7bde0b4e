"""CUDA, through the driver's own interface.

All work goes to the default stream of the first visible GPU's primary context, which other libraries also use
unless they are told otherwise.
"""

from __future__ import annotations

import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from cuda.bindings import driver

from strida.background import Jobs
from strida.codegen.gpu.target import Target
from strida.codegen.kernel.shader import Shader
from strida.devices import nvrtc
from strida.devices.device import Binaries, Block, Device, Dispatch, Loaded, OutOfMemory
from strida.errors import DeviceError
from strida.ir.dtypes import Array

_STREAM = driver.CUstream(0)


def _checked(answer: tuple[Any, ...]) -> Any:
    """The value that a call of the driver gave, if any."""
    if status := answer[0]:
        kind = OutOfMemory if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY else DeviceError
        raise kind(f"CUDA failed: {driver.cuGetErrorString(status)[1].decode()} ({status.name})")
    return answer[-1]


class CudaDevice(Device):
    def __init__(self) -> None:
        try:
            _checked(driver.cuInit(0))
        except RuntimeError as error:  # the library is loaded on first use
            raise DeviceError("NVIDIA's driver was not found; it comes from NVIDIA or with the system") from error
        device, self.compiler = _checked(driver.cuDeviceGet(0)), nvrtc.version()

        def attribute(name: str) -> int:
            which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(_checked(driver.cuDeviceGetAttribute(which, device)))

        processors = attribute("MULTIPROCESSOR_COUNT")
        target = Target(
            "cuda",
            processors=processors,
            shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            work_between_polls=10**10 * processors,
            capability=10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
        )
        name = _checked(driver.cuDeviceGetName(256, device)).partition(b"\0")[0].decode()
        nvrtc.check_supported(name, target.capability, _checked(driver.cuDriverGetVersion()))
        super().__init__("cuda", target, name, False, _checked(driver.cuDeviceTotalMem(device)))
        self.context = _checked(driver.cuDevicePrimaryCtxRetain(device))
        self.capturing = threading.Lock()
        self.capture_stream = self.call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING)

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls the driver in this device's context, and leaves the thread's own as it was."""
        driver.cuCtxPushCurrent(self.context)
        try:
            return _checked(function(*args))
        finally:
            driver.cuCtxPopCurrent()

    def free_with(self, owner: object, function: Callable[..., Any], handle: Any) -> None:
        def free() -> None:
            if os.getpid() == self.process:
                with suppress(DeviceError):  # a lost device frees nothing
                    self.call(driver.cuStreamSynchronize, _STREAM)  # a stopped run may have left work that uses it
                    self.call(function, handle)

        weakref.finalize(owner, free).atexit = False

    def allocate(self, size: int) -> int:
        return int(self.call(driver.cuMemAlloc, size))

    def release(self, handle: int) -> None:
        self.call(driver.cuMemFree, handle)

    def upload(self, block: Block, array: Array) -> None:
        self.call(driver.cuMemcpyHtoD, block.handle, array.ctypes.data, array.size)

    def download(self, pairs: Sequence[tuple[Block, Array]]) -> None:
        if not pairs:  # a copy waits by itself
            self.call(driver.cuStreamSynchronize, _STREAM)
        for block, array in pairs:
            self.read(block.handle, array)

    def read(self, address: int, array: Array) -> None:
        self.call(driver.cuMemcpyDtoH, array.ctypes.data, address, array.nbytes)

    def copy(self, target: int, source: int, size: int) -> None:
        self.call(driver.cuMemcpyDtoDAsync, target, source, size, _STREAM)

    def compile(self, shaders: Sequence[Shader], binaries: Binaries | None, poll: Callable[[], None]) -> list[Loaded]:
        def binary_of(shader: Shader) -> bytes:
            key = f"sm_{self.target.capability} {self.compiler} {shader.name}"
            if not (binary := binaries and binaries.get(key)):
                binary = nvrtc.compile_kernels(shader.text, self.target.capability)
                if binaries:
                    binaries.put(key, binary)
            return binary

        with Jobs[bytes](os.cpu_count() or 1) as jobs:
            for shader in shaders:
                jobs.add(functools.partial(binary_of, shader))
            return [self._loaded(*pair) for pair in zip(shaders, jobs.results(poll), strict=True)]

    def _loaded(self, shader: Shader, binary: bytes) -> Loaded:
        module = self.call(driver.cuModuleLoadData, binary)
        kernel = Loaded(shader, self.call(driver.cuModuleGetFunction, module, shader.name.encode()))
        self.free_with(kernel, driver.cuModuleUnload, module)
        dynamic = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self.call(driver.cuFuncSetAttribute, kernel.handle, dynamic, shader.shared_bytes)
        return kernel

    def record(self, dispatches: Sequence[Dispatch]) -> Callable[[], None]:
        return _Replay(self, dispatches)

    def launch(self, dispatches: Sequence[Dispatch], stream: Any) -> None:
        self.call(self._launch_all, dispatches, stream)

    def _launch_all(self, dispatches: Sequence[Dispatch], stream: Any) -> tuple[Any, ...]:
        overlap = driver.CUlaunchAttribute()
        overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        config = driver.CUlaunchConfig()
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.hStream, config.attrs, config.numAttrs = stream, [overlap], 0
        answer: tuple[Any, ...] = (0,)
        for kernel, groups, blocks, integers in dispatches:
            config.gridDimX, config.blockDimX = groups, kernel.shader.threads
            config.sharedMemBytes = kernel.shader.shared_bytes
            values = *[x.handle for x in blocks], *integers
            types = (ctypes.c_void_p,) * len(blocks) + (ctypes.c_int,) * len(integers)
            _checked(answer := driver.cuLaunchKernelEx(config, kernel.handle, (values, types), 0))
            config.numAttrs = int(self.target.overlaps_kernels)  # the first one follows a copy, not a kernel
        return answer


class _Replay:
    """The first call launches the kernels one by one, as sizes often change. The second captures them as a graph."""

    def __init__(self, device: CudaDevice, dispatches: Sequence[Dispatch]) -> None:
        self.device, self.dispatches = device, dispatches
        self.graph: Any = None
        self.is_new = True

    def __call__(self) -> None:
        if self.is_new:
            self.is_new = False
            self.device.launch(self.dispatches, _STREAM)
            return
        self.graph = self.graph or self.capture()
        self.device.call(driver.cuGraphLaunch, self.graph, _STREAM)

    def capture(self) -> Any:
        device, stream = self.device, self.device.capture_stream
        with device.capturing:
            # Relaxed, since the garbage collector may free memory at any moment.
            device.call(driver.cuStreamBeginCapture, stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                device.launch(self.dispatches, stream)
            finally:
                recorded = device.call(driver.cuStreamEndCapture, stream)
        try:
            graph = device.call(driver.cuGraphInstantiate, recorded, 0)
        finally:
            device.call(driver.cuGraphDestroy, recorded)
        device.free_with(self, driver.cuGraphExecDestroy, graph)
        return graph
