"""Notices writes to weights, without reading them in every call.

A tensor's version counter misses writes through `.data`. Copy-on-write does not: `_lazy_clone` marks a storage as
shared, and whatever next asks to write to it clears the mark. As the clone is dropped at once, nothing is ever copied.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence

import torch

is_marked = torch._C._is_cow_tensor


class Watcher:
    """Many graphs may read one storage. The first to find it written marks it again, so it tells the others."""

    def __init__(self) -> None:
        self.epoch = 0  # it counts the marks that were set
        self._marked_in: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self.lock = threading.RLock()

    def generation(self, tensor: torch.Tensor) -> int | None:
        """A number that is new if the tensor may have been written since the last call, or None if nobody can tell.

        The latter holds for memory that PyTorch shares with NumPy, a file or another process.
        """
        storage = tensor.untyped_storage()
        if not storage.resizable() or (storage.is_shared() and not tensor.is_cuda):
            return None
        if not is_marked(tensor) or storage not in self._marked_in:
            try:
                torch._lazy_clone(tensor.detach())
            except RuntimeError:  # the memory is not from one of PyTorch's plain allocators
                return None
            self.epoch += 1
            self._marked_in[storage] = self.epoch
        return self._marked_in[storage]


WATCHER = Watcher()


def addresses(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Where the storages begin, and then the tensors' offsets in them. `data_ptr` would count as a write."""
    return [*map(torch._C._data_address, tensors), *map(torch.Tensor.storage_offset, tensors)]
