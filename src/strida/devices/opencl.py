"""OpenCL, through pyopencl."""

from __future__ import annotations

import functools
import struct
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import pyopencl as cl
from pyopencl.tools import ImmediateAllocator

from strida.codegen.gpu.kernel import DIALECTS
from strida.codegen.gpu.target import FEWEST_THREADS, Target
from strida.codegen.kernel.shader import Shader
from strida.devices.device import Binaries, Block, Dispatch, Loaded, OutOfMemory, TooManyThreads
from strida.devices.guarded import GuardedDevice, guarded
from strida.errors import DeviceError
from strida.ir.dtypes import Array

_OUT_OF_MEMORY = cl.status_code.OUT_OF_RESOURCES, cl.status_code.OUT_OF_HOST_MEMORY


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


class OpenClDevice(GuardedDevice):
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
    def allocate(self, size: int) -> Any:
        """At once. A plain buffer gets its memory on first use, when it is too late for the pool to make room."""
        return self.allocator(size)

    @guarded
    def upload(self, block: Block, array: Array) -> None:
        cl.enqueue_copy(self.queue, block.handle, array)

    @guarded
    def download(self, pairs: Sequence[tuple[Block, Array]]) -> None:
        for block, array in pairs:
            cl.enqueue_copy(self.queue, array, block.handle)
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
        for shader in shaders:
            if (most := self._most_threads_for(cl.Kernel(program, shader.name))) < shader.threads:
                raise TooManyThreads(
                    f"{shader.name} needs {shader.threads} threads, and {self.description} gives {most}"
                )
        return [Loaded(shader, program) for shader in shaders]

    def _built(self, program: cl.Program) -> cl.Program:
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            program.build(self.options, cache_dir=False)  # type: ignore[arg-type]
        return program

    def _most_threads_for(self, kernel: cl.Kernel) -> int:
        return kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self.device)

    @guarded
    def record(self, dispatches: Sequence[Dispatch]) -> Callable[[], None]:
        """Each dispatch gets a kernel object of its own, which holds its arguments."""
        launches = []
        for loaded, groups, blocks, integers in dispatches:
            kernel, threads = cl.Kernel(loaded.handle, loaded.shader.name), loaded.shader.threads
            arguments = [*(block.handle for block in blocks), *(struct.pack("i", n) for n in integers)]
            for number, argument in enumerate(arguments):
                kernel.set_arg(number, argument)
            launches.append((kernel, groups * threads, threads))
        return functools.partial(self._replay, launches)

    @guarded
    def _replay(self, launches: Sequence[tuple[cl.Kernel, int, int]]) -> None:
        for kernel, total, threads in launches:
            cl.enqueue_nd_range_kernel(self.queue, kernel, (total,), (threads,))
