"""OpenCL, through pyopencl."""

from __future__ import annotations

import struct
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyopencl as cl

from strida.backends.gpu.device import Binaries, Block, Device, Dispatch, Loaded, OutOfMemory
from strida.backends.gpu.kernel import DIALECTS
from strida.backends.gpu.target import Target
from strida.errors import DeviceError
from strida.ir.dtypes import Array
from strida.kernel.shader import Shader


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except cl.MemoryError as error:
        raise OutOfMemory(f"the OpenCL device is out of memory: {error}") from error
    except cl.Error as error:
        raise DeviceError(f"OpenCL failed: {error}") from error


def _best_device() -> Any:
    """A GPU before anything else, and then the one with the most processors."""
    devices: list[Any] = []
    try:
        devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except cl.Error as error:
        raise DeviceError(f"no OpenCL driver was found ({error}); install the one from your GPU's maker") from error
    if not devices:
        raise DeviceError("no OpenCL driver offers a device; install the one from your GPU's maker")
    return max(devices, key=lambda device: (bool(device.type & cl.device_type.GPU), device.max_compute_units))


class OpenClDevice(Device):
    def __init__(self) -> None:
        device = self.device = _best_device()
        is_software = bool(device.type & cl.device_type.CPU)
        target = Target(
            "opencl",
            processors=device.max_compute_units,
            shared_bytes=min(device.local_mem_size, 48 << 10),
            work_between_polls=10**8 if is_software else 10**9 * device.max_compute_units,
            threads=min(1 << device.max_work_group_size.bit_length() - 1, 256),
            most_buffers=device.max_parameter_size // 16,  # half of the room is left for integers
            has_int64=device.profile == "FULL_PROFILE" or "cles_khr_int64" in device.extensions,
            has_float64="cl_khr_fp64" in device.extensions,
        )
        super().__init__(
            "opencl", target, f"{device.name.strip()} ({device.platform.name})", is_software, device.max_mem_alloc_size
        )
        exact = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self.options = ["-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * bool(exact)]
        with _translated():
            self.context = cl.Context([device])
            self.queue = cl.CommandQueue(self.context)

    def allocate(self, size: int) -> Any:
        with _translated():
            return cl.Buffer(self.context, cl.mem_flags.READ_WRITE, size)

    def release(self, handle: Any) -> None:
        with _translated():
            handle.release()

    def upload(self, block: Block, array: Array) -> None:
        with _translated():
            cl.enqueue_copy(self.queue, block.handle, array)

    def download(self, pairs: Sequence[tuple[Block, Array]]) -> None:
        with _translated():
            for block, array in pairs:
                cl.enqueue_copy(self.queue, array, block.handle)
            self.queue.finish()

    def compile(self, shaders: Sequence[Shader], binaries: Binaries | None, poll: Callable[[], None]) -> list[Loaded]:
        """As one program, since starting the compiler takes longer than most kernels do."""
        key = f"{self.description} {self.device.driver_version} {[shader.name for shader in shaders]}"
        binary = binaries and binaries.get(key)
        source = DIALECTS["opencl"].prelude + "".join(shader.text for shader in shaders)
        with _translated(), warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            program = cl.Program(self.context, [self.device], [binary]) if binary else cl.Program(self.context, source)
            program = program.build(self.options, cache_dir=False)  # type: ignore[arg-type]
            if binaries and not binary:
                binaries.put(key, program.get_info(cl.program_info.BINARIES)[0])
        return [Loaded(shader, program) for shader in shaders]

    def record(self, dispatches: Sequence[Dispatch]) -> Callable[[], None]:
        """Each dispatch gets a kernel object of its own, which holds its arguments."""
        launches = []
        with _translated():
            for loaded, groups, blocks, integers in dispatches:
                kernel, threads = cl.Kernel(loaded.handle, loaded.shader.name), loaded.shader.threads
                for number, argument in enumerate(
                    [*(x.handle for x in blocks), *(struct.pack("i", n) for n in integers)]
                ):
                    kernel.set_arg(number, argument)
                launches.append((self.queue, kernel, (groups * threads,), (threads,)))

        def replay() -> None:
            with _translated():
                for launch in launches:
                    cl.enqueue_nd_range_kernel(*launch)

        return replay
