"""Memory, and the tensors in it, on any device."""

from __future__ import annotations

import math
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np

from strida.ir.dtypes import Array, DType


class Allocation:
    """One allocation. Its handle is an address, or whatever number its device knows it by."""

    def __init__(self, handle: int, size: int, owner: object = None) -> None:
        self.handle, self.size, self.owner = handle, size, owner


class Storage(Protocol):
    """A device, as far as memory goes."""

    description: str

    def take(self, size: int) -> Allocation:
        """It is given back when nothing refers to it."""

    def upload(self, handle: int, array: Array) -> None:
        """The array may change as soon as this returns."""

    def download(self, pairs: list[tuple[int, Array]]) -> None:
        """Waits for all earlier work, even if there are no pairs, and fills each array from the start of its block."""


def as_bytes(array: Array) -> Array:
    """As devices take and fill it."""
    return array.reshape(-1).view(np.uint8)


class DeviceArray:
    """A dense tensor in a GPU's memory. It passes from plan to plan as an array does."""

    flags = SimpleNamespace(num=0)  # an array's say whether it is dense and aligned, as this always is

    def __init__(self, device: Storage, handle: int, shape: tuple[int, ...], dtype: DType, owner: object) -> None:
        self.home, self.handle, self.shape, self.dtype, self.owner = device, handle, shape, dtype, owner

    def __repr__(self) -> str:
        return f"<{self.dtype} {list(self.shape)} on {self.home.description}>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """A copy in the host's memory."""
        array = np.empty(self.shape, self.dtype)
        if array.size:
            self.home.download([(self.handle, as_bytes(array))])
        return np.asarray(array, dtype)

    @property
    def is_aligned(self) -> bool:
        """For a GPU's widest access."""
        return True

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def tobytes(self) -> bytes:
        return np.asarray(self).tobytes()
