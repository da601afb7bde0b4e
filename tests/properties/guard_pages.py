"""Makes stray memory accesses crash, and reads of memory that nothing wrote give NaN."""

import ctypes
import math
import mmap
from contextlib import contextmanager
from unittest import mock

import numpy as np

from strida.runtime import program

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def guarded(shape, dtype=np.uint8):
    """An array with every bit set, which ends where a page that nobody may touch begins."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    end = mmap.PAGESIZE + size + -size % mmap.PAGESIZE
    block = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
    block[:] = 0xFF
    for page in (0, end):
        assert _protect(block.ctypes.data + page, mmap.PAGESIZE, 0) == 0
    return block[end - size : end].view(dtype).reshape(shape)


def _guarded_copy(array):
    copy = guarded(array.shape, array.dtype)
    copy[...] = array
    return copy


class _GuardedNumpy:
    empty = staticmethod(guarded)

    def __getattr__(self, name):
        return getattr(np, name)


def _exact_arena(asked):
    """Without the third that is asked for as room to spare."""
    array = guarded([(2 * asked + 2) // 3])
    return program.Memory(array, array.ctypes.data, array.size)


@contextmanager
def guard_pages():
    """Each launch on the CPU gets guarded inputs and outputs, and a new guarded arena."""
    bind = program.CpuProgram.bind

    def guarded_bind(self, values):
        launch = bind(self, values)

        def guarded_launch(arrays, run):
            self.machine.arenas.clear()
            return launch([_guarded_copy(array) for array in arrays], run)

        return guarded_launch

    with (
        mock.patch.object(program.CpuProgram, "bind", guarded_bind),
        mock.patch.object(program.Memory, "allocate", _exact_arena),
        mock.patch.object(program, "np", _GuardedNumpy()),
    ):
        yield
