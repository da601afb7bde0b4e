"""Decision trees, all at once."""

from __future__ import annotations

import numpy as np

from strida.ir.dtypes import Array
from strida.ir.primitives import Forest


def leaves_reached(keys: Array, nodes: Array, roots: Array) -> Array:
    """[trees, rows, groups]. See `strida.ir.primitives.Forest`."""
    table, rows = nodes.ravel(), np.arange(len(keys))[:, None]
    places = np.broadcast_to(roots.T[:, None], (roots.shape[1], len(keys), len(roots)))
    while not (marks := table[places + Forest.LEAF]).all():
        is_above = keys[rows, table[places + Forest.COLUMN]] > table[places + Forest.BOUND]
        places = table[places + Forest.CHILD] + is_above
    return np.asarray(marks // 2)
