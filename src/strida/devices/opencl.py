"""OpenCL, through pyopencl."""

from __future__ import annotations

import ctypes
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import pyopencl as cl
from pyopencl.tools import ImmediateAllocator

from strida.codegen.cpu.jit import Library
from strida.codegen.gpu.target import FEWEST_THREADS, Target
from strida.codegen.kernel.languages import DIALECTS
from strida.codegen.kernel.shader import Shader
from strida.devices import launchers
from strida.devices.gpu import Binaries, Loaded, OutOfMemory, Recordings, TooManyThreads
from strida.devices.guarded import GuardedGpu, guarded
from strida.errors import DeviceError
from strida.ir.dtypes import Array

_OUT_OF_MEMORY = cl.status_code.OUT_OF_RESOURCES, cl.status_code.OUT_OF_HOST_MEMORY
# From the loader that pyopencl itself is linked to, which need not be the system's.
_DRIVER_FUNCTIONS = tuple(
    ctypes.cast(ctypes.CDLL(cl._cl.__file__)[name], ctypes.c_void_p).value or 0
    for name in ("clSetKernelArg", "clEnqueueNDRangeKernel")
)


def _most_threads(device: cl.Device) -> int:
    return min(device.max_work_group_size, device.max_work_item_sizes[0])


def _best_device() -> cl.Device:
    """A GPU before anything else, and then the one with the most processors."""
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        raise DeviceError(f"no OpenCL driver was found ({error}); install the one from your GPU's maker") from error
    devices: list[cl.Device] = []
    for platform in platforms:
        with suppress(cl.Error):  # one broken driver should not hide the others
            devices += [
                x for x in platform.get_devices() if x.compiler_available and _most_threads(x) >= FEWEST_THREADS
            ]
    if not devices:
        raise DeviceError("no OpenCL driver offers a usable device; install the one from your GPU's maker")
    return max(devices, key=lambda device: (bool(device.type & cl.device_type.GPU), device.max_compute_units))


class OpenClDevice(GuardedGpu):
    def __init__(self) -> None:
        device = self.device = _best_device()
        is_software = bool(device.type & cl.device_type.CPU)
        target = Target(
            "opencl",
            processors=device.max_compute_units,
            shared_bytes=min(device.local_mem_size, 48 << 10),
            work_between_polls=10**8 if is_software else 10**9 * device.max_compute_units,
            threads=min(1 << _most_threads(device).bit_length() - 1, 256),
            most_buffers=device.max_parameter_size // 16,  # half of the room is left for integers
            has_int64=device.profile == "FULL_PROFILE" or "cles_khr_int64" in device.extensions,
            has_float64="cl_khr_fp64" in device.extensions,
            rounds_division=bool(device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT),
        )
        super().__init__(
            "opencl", target, f"{device.name.strip()} ({device.platform.name})", is_software, device.max_mem_alloc_size
        )
        self.options = ["-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * target.rounds_division]
        self.buffers: dict[int, Any] = {}  # by handle
        self._open()

    def translated(self, error: Exception) -> DeviceError | None:
        if not isinstance(error, cl.Error):
            return None
        if isinstance(error, cl.MemoryError) or getattr(error, "code", None) in _OUT_OF_MEMORY:
            return OutOfMemory(f"{self.description} is out of memory: {error}")
        return DeviceError(f"{self.description} failed: {error}")

    @guarded
    def _open(self) -> None:
        self.context = cl.Context([self.device])
        self.queue = cl.CommandQueue(self.context)
        self.allocator = ImmediateAllocator(self.queue)

    @guarded
    def allocate(self, size: int) -> int:
        """At once. A plain buffer gets its memory on first use, when it is too late for the pool to make room."""
        buffer = self.allocator(size)
        self.buffers[buffer.int_ptr] = buffer
        return int(buffer.int_ptr)

    def release(self, handle: int) -> None:
        del self.buffers[handle]

    @guarded
    def upload(self, handle: int, array: Array) -> None:
        cl.enqueue_copy(self.queue, self.buffers[handle], array)

    @guarded
    def download(self, pairs: list[tuple[int, Array]]) -> None:
        for handle, array in pairs:
            cl.enqueue_copy(self.queue, array, self.buffers[handle])
        self.queue.finish()

    @guarded
    def compile(self, shaders: Sequence[Shader], binaries: Binaries | None, poll: Callable[[], None]) -> list[Loaded]:
        """As one program, since starting the compiler takes longer than most kernels do."""
        key, program = f"{self.device.driver_version} {[shader.name for shader in shaders]}", None
        if binary := binaries and binaries.get(key):
            with suppress(cl.Error):  # a driver may refuse what it made before an update
                program = self._built(cl.Program(self.context, [self.device], [binary]))
        if program is None:
            source = DIALECTS["opencl"].prelude + "".join(shader.text for shader in shaders)
            program = self._built(cl.Program(self.context, source))
            if binaries:
                binaries.put(key, program.binaries[0])
        kernels = {shader: cl.Kernel(program, shader.name) for shader in shaders}
        for shader, kernel in kernels.items():
            if (most := self._most_threads_for(kernel)) < shader.threads:
                raise TooManyThreads(
                    f"{shader.name} needs {shader.threads} threads, and {self.description} gives {most}"
                )
        return [Loaded(shader, kernel, kernel.int_ptr) for shader, kernel in kernels.items()]

    def _built(self, program: cl.Program) -> cl.Program:
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            program.build(self.options, cache_dir=False)  # type: ignore[arg-type]
        return program

    def _most_threads_for(self, kernel: cl.Kernel) -> int:
        return kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self.device)

    def natives(self) -> list[Library]:
        return [launchers.loaded(launchers.opencl).library]

    @guarded
    def submit(self, commands: Array, recordings: Recordings) -> None:
        """The guard's lock also keeps two threads from setting one kernel's arguments at once."""
        launcher = launchers.loaded(launchers.opencl)
        if error := launcher.call(commands.ctypes.data, commands.size, self.queue.int_ptr, *_DRIVER_FUNCTIONS):
            kind = OutOfMemory if error in _OUT_OF_MEMORY else DeviceError
            raise kind(f"{self.description} failed to launch a kernel, with the error {error}")
