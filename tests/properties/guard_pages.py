"""Makes stray memory accesses crash, and reads of memory that nothing wrote give NaN."""

import ctypes
import math
import mmap
import sys
from contextlib import contextmanager
from unittest import mock

import numpy as np

from strida.devices.cpu import Cpu
from strida.devices.memory import Allocation
from strida.runtime import execution, program, workspace


def forbid(address, size):
    place = ctypes.c_void_p(address), ctypes.c_size_t(size)
    if sys.platform == "win32":
        no_access = 1
        assert ctypes.CDLL("kernel32").VirtualProtect(*place, no_access, ctypes.byref(ctypes.c_uint32()))
    else:
        assert ctypes.CDLL(None).mprotect(*place, 0) == 0


def guarded(shape, dtype=np.uint8):
    """An array with every bit set, which ends where a page that nobody may touch begins."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    end = mmap.PAGESIZE + size + -size % mmap.PAGESIZE
    block = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
    block[:] = 0xFF
    for page in (0, end):
        forbid(block.ctypes.data + page, mmap.PAGESIZE)
    return block[end - size : end].view(dtype).reshape(shape)


def _guarded_copy(array):
    copy = guarded(array.shape, array.dtype)
    copy[...] = array
    return copy


class _GuardedNumpy:
    empty = staticmethod(guarded)

    def __getattr__(self, name):
        return getattr(np, name)


def _guarded_block(cpu, size):
    array = guarded([size])
    return Allocation(array.ctypes.data, size, array)


@contextmanager
def guard_pages():
    """Each launch on the CPU gets guarded inputs and outputs, and new guarded slots with no room to spare."""
    launch = program.Binding.__call__

    def guarded_launch(self, arrays, run, destinations):
        self.program.workspaces.idle.clear()
        arrays = [_guarded_copy(x) if isinstance(x, np.ndarray) else x for x in arrays]
        return launch(self, arrays, run, destinations)

    with (
        mock.patch.object(program.Binding, "__call__", guarded_launch),
        mock.patch.object(Cpu, "take", _guarded_block),
        mock.patch.object(workspace, "_spare", return_value=0),
        mock.patch.object(program, "np", _GuardedNumpy()),
        mock.patch.object(execution, "np", _GuardedNumpy()),
    ):
        yield
