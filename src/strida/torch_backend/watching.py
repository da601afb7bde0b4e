"""Notices writes to weights, without reading them in every call.

A tensor's version counter misses writes through `.data`. Copy-on-write does not: `_lazy_clone` marks a storage as
shared, and whatever next asks to write to it clears the mark. As the clone is dropped at once, nothing is ever copied.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence

import torch

from strida.system import private_file_mappings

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
            if not _mark(tensor):
                return None
            self.epoch += 1
            self._marked_in[storage] = self.epoch
        return self._marked_in[storage]


WATCHER = Watcher()


def _mark(tensor: torch.Tensor) -> bool:
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:  # the memory is not from one of PyTorch's plain allocators
        return False
    return True


def make_watchable(tensors: Sequence[torch.Tensor]) -> None:
    """Moves weights to plain memory, if they lie in a checkpoint's mapping or were once lent to NumPy.

    That is how `from_pretrained` leaves them. Only a storage that no other tensor holds is given up.
    """
    foreign = [x for x in tensors if x.is_cpu and not x.untyped_storage().resizable() and not x.is_shared()]
    mappings = private_file_mappings() if foreign else []
    for x in foreign:
        is_alone = torch._C._storage_Use_Count(x.untyped_storage()._cdata) == 2  # Python's object for it counts too
        if is_alone and (any(torch._C._data_address(x) in mapping for mapping in mappings) or _mark(x)):
            with torch.inference_mode(x.is_inference()):
                storage = x.untyped_storage().clone()
                x.data = x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())


def addresses(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Where the storages begin, and then the tensors' offsets in them. `data_ptr` would count as a write."""
    return [*map(torch._C._data_address, tensors), *map(torch.Tensor.storage_offset, tensors)]
