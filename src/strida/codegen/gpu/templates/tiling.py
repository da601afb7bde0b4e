"""Chooses, for each product, the shape of its tiles and into how many parts its depth is split."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from strida import tuning
from strida.codegen.gpu.target import Target
from strida.ir.estimates import ample
from strida.ir.sizes import Shape, Size, expected, product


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

    @property
    def results(self) -> int:
        return self.batch * self.rows * self.columns

    def groups(self, tile: Tile) -> int:
        return self.batch * math.ceil(self.rows / tile.rows) * math.ceil(self.columns / tile.columns) * tile.splits

    def steps(self, tile: Tile) -> int:
        return math.ceil(self.depth / (tile.depth * tile.splits))


class TileFamily(NamedTuple):
    tiles: tuple[Tile, ...]
    threads_per_worker: int
    costs: tuning.ProductCosts


PLAIN = TileFamily(tuple(Tile(*each) for each in tuning.GPU_PLAIN_TILES), 1, tuning.GPU_PLAIN_COSTS)
TENSOR_CORES = TileFamily(tuple(Tile(*each) for each in tuning.GPU_TENSOR_TILES), 32, tuning.GPU_TENSOR_COSTS)
_REGISTERS = 1 << 16  # of a processor


def candidates(target: Target, problem: Problem, tensor_cores: bool, itemsize: int) -> Iterator[Tile]:
    family = TENSOR_CORES if tensor_cores else PLAIN
    for tile in family.tiles:
        threads = tile.workers * family.threads_per_worker
        if _shared_bytes(tile, tile.stages, itemsize) <= target.shared_bytes and threads <= target.threads:
            splits = (n for n in tuning.GPU_DEPTH_SPLITS if n == 1 or problem.depth >= 2 * n * tile.depth)
            yield from (tile._replace(splits=n) for n in splits)


def microseconds(target: Target, problem: Problem, tile: Tile, family: TileFamily, itemsize: int) -> float:
    """Whichever is longer dominates: a processor's work, or the waits of the groups that it cannot overlap."""
    costs = family.costs
    turns, steps = math.ceil(problem.groups(tile) / target.processors), problem.steps(tile)
    edge, area = (tile.rows + tile.columns) * tile.depth, tile.rows * tile.columns
    work = steps * (costs.fetch * edge + costs.multiply * area * tile.depth) + costs.store * area
    waits = costs.start + steps * (costs.step + costs.serial_fetch * edge / tile.workers)
    registers = 1.3 * area + 50 * tile.workers * family.threads_per_worker
    by_memory = max(target.shared_bytes, 96 << 10) // _shared_bytes(tile, min(tile.stages, steps), itemsize)
    together = max(min(by_memory, _REGISTERS // registers), 1)
    sums = costs.partial_sum * problem.results * tile.splits / target.processors
    launch = tuning.GPU_OVERLAPPED_LAUNCH if target.overlaps_kernels else tuning.GPU_LAUNCH
    return math.hypot(turns * work, math.ceil(turns / together) * waits) + (launch + sums) * (tile.splits > 1)


def choose(target: Target, problem: Problem, tensor_cores: bool, itemsize: int) -> Tile:
    family = TENSOR_CORES if tensor_cores else PLAIN
    tiles = candidates(target, problem, tensor_cores, itemsize)
    return min(tiles, key=lambda tile: microseconds(target, problem, tile, family, itemsize))


def choose_all(
    target: Target, sizes: Shape, tensor_cores: bool, itemsize: int
) -> tuple[Tile, tuple[tuple[Size, Tile], ...]]:
    """The tile for typical calls, and up to two others, each with a size that is not negative where it is better.

    `sizes` are those of a Problem, but may be open. All the tiles split the depth alike.
    """
    batch, *matrices = sizes
    if all(isinstance(size, int) for size in sizes):
        return choose(target, Problem(*map(expected, sizes)), tensor_cores, itemsize), ()

    def scaled(size: Size, scale: float) -> int:
        return size if isinstance(size, int) else math.ceil(ample(size) * scale)

    def at(scale: float) -> Problem:
        only_batch = all(isinstance(size, int) for size in matrices)
        count = math.ceil(expected(batch) * scale) if only_batch else expected(batch)
        return Problem(count, *(scaled(size, scale) for size in matrices))

    problems, results = tuple(map(at, tuning.GPU_SCALES)), product(sizes[:3])
    spans = _best_spans(target, problems, 1 if isinstance(results, int) else 3, tensor_cores, itemsize)
    middle = next(n for n, (span, _) in enumerate(spans) if list(tuning.GPU_SCALES).index(1) in span)

    def border(first: int) -> int:
        return math.isqrt(problems[first - 1].results * problems[first].results)

    smaller = [(border(span.stop) - results, tile) for span, tile in spans[:middle]]
    larger = [(results - border(span.start), tile) for span, tile in spans[:middle:-1]]
    return spans[middle][1], (*smaller, *larger)


@functools.lru_cache(maxsize=1 << 10)
def _best_spans(
    target: Target, problems: tuple[Problem, ...], most: int, tensor_cores: bool, itemsize: int
) -> list[tuple[range, Tile]]:
    """Divides the problems, which grow, among at most `most` tiles, so that each is close to its own best time."""
    family = TENSOR_CORES if tensor_cores else PLAIN
    tiles = candidates(target, problems[-1], tensor_cores, itemsize)
    times = {tile: [microseconds(target, each, tile, family, itemsize) for each in problems] for tile in tiles}
    bests = zip(tuning.GPU_SCALES.values(), zip(*times.values(), strict=True), strict=True)
    weights = [weight / min(column) for weight, column in bests]

    @functools.cache
    def best(span: range, splits: int) -> tuple[float, Tile]:
        return min((sum(times[tile][n] * weights[n] for n in span), tile) for tile in times if tile.splits == splits)

    cuts = (each for count in range(most) for each in itertools.combinations(range(1, len(problems)), count))
    divisions = [list(itertools.starmap(range, itertools.pairwise((0, *each, len(problems))))) for each in cuts]
    spans, splits = min(
        itertools.product(divisions, sorted({tile.splits for tile in times})),
        key=lambda choice: sum(best(span, choice[1])[0] + tuning.GPU_ALTERNATIVE_GAIN for span in choice[0]),
    )
    return [(span, best(span, splits)[1]) for span in spans]


def _shared_bytes(tile: Tile, stages: int, itemsize: int) -> int:
    padding = 4 * tile.rows * (tile.stages == 1)
    return ((tile.rows + tile.columns) * tile.depth + padding) * stages * itemsize
