"""The limits past which a model gets a LimitError. Each sits well above what real models need."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from strida.errors import LimitError
from strida.system import available_memory

MAX_RANK = 32
MAX_NESTING = 32  # subgraphs within subgraphs
MAX_NODES = 1_000_000
MAX_REDUCED = 2**32  # elements in one result; a broadcast takes no memory, and a run cannot stop within a row
PHYSICAL_MEMORY = available_memory()  # the default `memory_limit`
_LARGEST_WEIGHT = PHYSICAL_MEMORY // 4  # compiling makes copies


def check_fits_in_memory(name: str, shape: Sequence[int], dtype: np.dtype[Any]) -> None:
    """For weights that are made from a shape, such as sparse ones. The size of the file does not bound those."""
    if math.prod(shape) * dtype.itemsize > _LARGEST_WEIGHT:
        raise LimitError(f'"{name}" has the shape {list(shape)}, which is too large for memory')
