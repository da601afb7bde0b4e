"""Weights that are made from a shape, such as sparse ones. The size of the file does not bound those."""

import math
from collections.abc import Sequence

from strida.errors import LimitError
from strida.ir.dtypes import DType
from strida.limits import PHYSICAL_MEMORY

_LARGEST = PHYSICAL_MEMORY // 4  # compiling makes copies


def check_fits_in_memory(name: str, shape: Sequence[int], dtype: DType) -> None:
    if math.prod(shape) * dtype.itemsize > _LARGEST:
        raise LimitError(f'"{name}" has the shape {list(shape)}, which is too large for memory')
