"""Chooses, for each product, the shape of its tiles and into how many parts its depth is split."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from strida.backends.gpu.target import Target

_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)


class Tile(NamedTuple):
    """A group's share of the result, and the share of each of its workers: a thread, or for tensor cores a warp."""

    rows: int
    columns: int
    depth: int  # of one step
    worker_rows: int
    worker_columns: int
    stages: int = 1  # steps in shared memory at once; only tensor cores have several
    splits: int = 1  # of the depth, each with groups of its own; another kernel adds up their results

    @property
    def workers(self) -> int:
        return self.rows // self.worker_rows * (self.columns // self.worker_columns)


class Problem(NamedTuple):
    batch: int
    rows: int
    columns: int
    depth: int

    def groups(self, tile: Tile) -> int:
        return self.batch * math.ceil(self.rows / tile.rows) * math.ceil(self.columns / tile.columns) * tile.splits

    def steps(self, tile: Tile) -> int:
        return math.ceil(self.depth / (tile.depth * tile.splits))


_PLAIN = (
    Tile(16, 32, 32, 1, 4),
    Tile(32, 32, 32, 2, 4),
    Tile(64, 32, 32, 4, 4),
    Tile(64, 64, 16, 4, 4),
    Tile(128, 64, 16, 8, 4),
    Tile(128, 128, 8, 8, 8),
)
_FOR_TENSOR_CORES = (
    Tile(32, 32, 128, 16, 32, 4),
    Tile(32, 64, 64, 16, 32, 6),
    Tile(64, 32, 64, 16, 32, 6),
    Tile(64, 64, 64, 32, 32, 4),
    Tile(128, 32, 32, 32, 32, 4),
    Tile(128, 64, 32, 64, 32, 4),
    Tile(128, 128, 32, 64, 64, 4),
)


def candidates(target: Target, problem: Problem, tensor_cores: bool, itemsize: int) -> Iterator[Tile]:
    for tile in _FOR_TENSOR_CORES if tensor_cores else _PLAIN:
        if shared_bytes(tile, itemsize) <= target.shared_bytes and (tensor_cores or tile.workers <= target.threads):
            yield from (tile._replace(splits=n) for n in _SPLITS if n == 1 or problem.depth >= 2 * n * tile.depth)


def shared_bytes(tile: Tile, itemsize: int) -> int:
    return (tile.rows + tile.columns) * (tile.depth + 4 * (tile.stages == 1)) * tile.stages * itemsize


def choose(target: Target, problem: Problem, tensor_cores: bool, itemsize: int) -> Tile:
    tiles = candidates(target, problem, tensor_cores, itemsize)
    return min(tiles, key=lambda tile: _microseconds(target, problem, tile, tensor_cores))


def _microseconds(target: Target, problem: Problem, tile: Tile, tensor_cores: bool) -> float:
    turns, steps = math.ceil(problem.groups(tile) / target.processors), problem.steps(tile)
    fetching = (tile.rows + tile.columns) * tile.depth / (35e3 if tensor_cores else 15e3)
    multiplying = tile.rows * tile.columns * tile.depth / (2e6 if tensor_cores else 0.15e6)
    waiting = 0.0 if tensor_cores else 0.5
    adding = 2 + problem.batch * problem.rows * problem.columns * tile.splits * 8 / (target.processors * 15e3)
    return steps * (turns * (fetching + multiplying) + waiting) + (adding if tile.splits > 1 else 0)
