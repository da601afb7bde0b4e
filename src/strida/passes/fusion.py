"""Groups primitives into kernels.

It works from the results backwards. Each buffer that must reach memory starts a cluster, which will be one kernel,
and a producer joins a cluster that is its only reader. A cluster iterates over one sequence of elements; every
region in it enumerates that same sequence, so reading through a view is just composing regions.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from strida import tuning
from strida.ir import primitives as p
from strida.ir.estimates import may_reach
from strida.ir.regions import Region, common_shape, compose
from strida.ir.sizes import Shape, Size, expected, product, total, varies_in_run
from strida.ir.tensor import COMPARISONS, Buffer, Map, Scope, Tensor
from strida.ir.term import Term
from strida.passes.formula import Formula
from strida.passes.rewrite import is_whole
from strida.passes.schedule import Anchor, Control, Group, Step

_SEVERAL_READERS = "several kernels read it, or one does through different views"
_NO_STRIDES = "no strides describe its reader's view of its operands"


@dataclass(eq=False)
class Read:
    """A cluster's use of a buffer. Once the buffer has joined the cluster, `operands` holds the buffer's own reads."""

    cluster: Cluster
    buffer: Buffer
    region: Region
    operands: list[Read] | None = None


@dataclass(eq=False)
class Cluster:
    target: Buffer
    write: Region
    scope: Scope | None
    position: int
    shape: Shape  # every region in the cluster can be reshaped to it
    inner: Size | None = None  # the length of the rows that it reduces
    anchor: Buffer | None = None
    reads: list[Read] = field(default_factory=list)  # the first is the value that it stores

    def is_only(self, buffer: Buffer) -> bool:
        """Whether the cluster has just been started, to store `buffer`."""
        return self.target is buffer and len(self.reads) == 1


class Fused(NamedTuple):
    steps: list[Step]
    results: list[Buffer]  # for each root, a dense buffer of its own that the steps write; a Measure stands for itself
    missed: dict[Buffer, str]  # why each other buffer had to reach memory


def fuse(roots: Sequence[Tensor], device: int = 0, most_buffers: int = tuning.FUSION_MOST_READS) -> Fused:
    """A formula stops growing once it loads from `most_buffers` buffers, which one last operation may exceed by two."""
    results: dict[Buffer, None] = {}
    for x in roots:
        computed = x.buffer.operands and x.buffer.pure and not x.buffer.constant
        own = isinstance(x.buffer, p.Measure) or (computed and is_whole(x) and x.buffer not in results)
        result = x.buffer if own else x.copy().buffer
        result.constant, results[result] = False, None  # even a constant has to be written to the caller's array
    fuser = _Fuser(list(results), most_buffers)
    return Fused(fuser.steps(device), list(results), {x: why for x, why in fuser.missed.items() if x not in results})


class _Fuser:
    def __init__(self, outputs: Sequence[Buffer], most_buffers: int) -> None:
        self.most_buffers = most_buffers
        self.readers: dict[Buffer, list[Read]] = defaultdict(list)
        self.in_memory = set(outputs)  # read by something that cannot fuse
        self.missed: dict[Buffer, str] = {}
        self.clusters: list[Cluster] = []
        self.order = [buffer for buffer in p.in_order(outputs) if buffer.operands and not buffer.constant]
        self.positions = {buffer: position for position, buffer in enumerate(self.order)}
        for buffer in reversed(self.order):
            self.visit(buffer)
        for buffer in reversed(self.order):
            if isinstance(buffer, Anchor) and not self.attach(buffer):
                self.alone(buffer)

    def visit(self, buffer: Buffer) -> None:
        match buffer:
            case Map() | p.Reduce():
                if not self.join(buffer):
                    self.store(buffer)
            case p.Raster():
                for source, target in zip(buffer.operands, buffer.targets, strict=True):
                    self.start(buffer, source, Tensor(buffer, target))
            case p.Write():
                self.start(buffer, buffer.operands[0], buffer.target)
            case p.Update():
                self.alone(buffer)
                self.start(buffer, buffer.operands[0], buffer.tensor)
                self.in_memory.update(x.buffer for x in buffer.operands[1:])
            case p.Scan() | p.Sort() | p.Suppress() | p.Forest():
                self.alone(buffer)
                self.in_memory.update(x.buffer for x in buffer.operands)
            case Anchor():  # it picks its epilogue once all the clusters are complete
                self.in_memory.update(x.buffer for x in buffer.operands)
            case p.Branch() | p.Measure():
                self.in_memory.add(buffer.operands[0].buffer)

    def store(self, buffer: Map | p.Reduce) -> None:
        """Gives the buffer a cluster of its own. Its readers so far will load it from memory."""
        self.readers[buffer] = list(self.start(buffer, buffer.tensor, buffer.tensor).reads)
        self.in_memory.discard(buffer)
        joined = self.join(buffer)
        assert joined, "a buffer always fits a cluster of its own"

    def start(self, owner: Buffer, source: Tensor, target: Tensor) -> Cluster:
        """A cluster that copies `source` to `target`."""
        regions = [source.region._replace(shape=target.shape), target.region]
        shape = common_shape(regions, (target.size,))
        shape = target.shape if shape is None else shape
        cluster = Cluster(target.buffer, target.region, owner.scope, self.positions[owner], shape)
        self.read(cluster, source.buffer, regions[0])
        self.clusters.append(cluster)
        return cluster

    def alone(self, buffer: Buffer) -> None:
        """A cluster that stores an anchor as it is."""
        shape = (product(buffer.shape[:-1]), *buffer.shape[-1:])
        cluster = Cluster(buffer, buffer.tensor.region, buffer.scope, self.positions[buffer], shape, anchor=buffer)
        self.read(cluster, buffer, buffer.tensor.region)
        self.clusters.append(cluster)

    def read(self, cluster: Cluster, buffer: Buffer, region: Region) -> Read:
        read = Read(cluster, buffer, region)
        cluster.reads.append(read)
        self.readers[buffer].append(read)
        return read

    def views(self, buffer: Buffer) -> list[list[Read]]:
        """The reads of `buffer`, with those together that see the same element at the same time."""
        views: dict[tuple[Cluster, Region], list[Read]] = defaultdict(list)
        for read in self.readers[buffer]:
            views[read.cluster, read.region.merged()].append(read)
        fusable = buffer not in self.in_memory and all(cluster.scope is buffer.scope for cluster, _ in views)
        return list(views.values()) if fusable else []

    def miss(self, buffer: Buffer, why: str) -> bool:
        """Notes why `buffer` stays apart from its readers, and gives False."""
        if buffer in self.in_memory:
            why = "its reader needs it in memory"
        elif any(read.cluster.scope is not buffer.scope for read in self.readers[buffer]):
            why = "it is read inside a branch or loop"
        self.missed[buffer] = why
        return False

    def is_full(self, cluster: Cluster) -> bool:
        if not self.most_buffers <= len(cluster.reads) <= tuning.FUSION_MOST_READS:
            return len(cluster.reads) > tuning.FUSION_MOST_READS
        loaded = {read.buffer for read in cluster.reads if read.operands is None}
        return sum(buffer.size != 1 or not buffer.constant for buffer in loaded) >= self.most_buffers

    def join(self, buffer: Map | p.Reduce) -> bool:
        """Moves the computation of `buffer` into the clusters that read it, if all of them can take it."""
        views = self.views(buffer)
        if not views or (len(views) > 1 and not _is_cheaper_again(buffer)):
            return self.miss(buffer, _SEVERAL_READERS)
        if isinstance(buffer, p.Reduce):
            return self.join_reduction(buffer, views[0]) or self.miss(buffer, "its reader does not go along its rows")
        shapes = {reads[0].cluster: reads[0].cluster.shape for reads in views}
        plans = []
        for reads in views:
            cluster, view = reads[0].cluster, reads[0].region
            if self.is_full(cluster):
                return self.miss(buffer, "its reader's kernel is full")
            if not (_is_cheaper_again(buffer) or _wastes_nothing(view, buffer)):
                return self.miss(buffer, "its reader would compute each element several times")
            own = cluster.is_only(buffer)
            regions = [x.region if own else compose(view, x.region) for x in buffer.operands]
            composed = [region for region in regions if region is not None]
            shape = common_shape(composed, shapes[cluster]) if len(composed) == len(regions) else None
            if shape is None and not own:
                return self.miss(buffer, _NO_STRIDES)
            shapes[cluster] = buffer.shape if shape is None else shape
            plans.append((reads, composed))
        for reads, composed in plans:
            reads[0].cluster.shape = shapes[reads[0].cluster]
            self.expand(reads, composed)
        return True

    def join_reduction(self, reduce: p.Reduce, reads: list[Read]) -> bool:
        """A cluster can reduce if it has one element for each row, or if it spreads the result back over the rows."""
        cluster, view, source = reads[0].cluster, reads[0].region, reduce.operands[0]
        length = product(source.shape[len(reduce.shape) :])
        if cluster.inner is None and view.is_whole(reduce.size):
            shape = common_shape([source.region], (*cluster.shape, length))
            if shape is None and not cluster.is_only(reduce):
                return False
            for read in cluster.reads:
                read.region = Region.of([*read.region.axes, (length, 0)], read.region.offset)
            cluster.write = Region.of([*cluster.write.axes, (length, 0)], cluster.write.offset)
        else:
            by_row = Region.of([(reduce.size, 1), (length, 0)])
            lone = reduce.size == 1 and may_reach(length, tuning.FUSION_HUGE_ROW + 1)
            if lone or cluster.inner not in (None, length) or view.merged() != by_row.merged():
                return False
            shape = common_shape([source.region, by_row], cluster.shape)
            if shape is None or self.is_full(cluster):
                return False
        cluster.shape, cluster.inner = source.shape if shape is None else shape, length
        self.expand(reads, [source.region])
        return True

    def expand(self, reads: list[Read], regions: Sequence[Region]) -> None:
        """Replaces reads of a buffer with reads of its operands, through `regions`."""
        cluster, buffer = reads[0].cluster, reads[0].buffer
        operands = [self.read(cluster, x.buffer, region) for x, region in zip(buffer.operands, regions, strict=True)]
        for read in reads:
            read.operands = operands
        if isinstance(buffer, Map) and buffer.op == "gather":
            self.in_memory.add(buffer.operands[0].buffer)
        place_is_known = not isinstance(cluster.target, p.Variable) and not varies_in_run(cluster.target.size)
        if cluster.reads[0] in reads and place_is_known and not varies_in_run(cluster.write.offset):
            cluster.position = self.positions[buffer]  # a part of a concat is written as soon as it can be

    def attach(self, anchor: Anchor) -> bool:
        """Makes the one cluster that reads `anchor` its epilogue, iterating in the anchor's order."""
        views = self.views(anchor)
        if len(views) != 1:
            return self.miss(anchor, _SEVERAL_READERS)
        if (cluster := views[0][0].cluster).anchor or cluster.inner is not None:
            return self.miss(anchor, "its reader already follows another product, or reduces")
        back = views[0][0].region.inverse(anchor.size)
        leaves = [read for read in cluster.reads if read.operands is None]
        moved = [back and compose(back, region) for region in (cluster.write, *(read.region for read in leaves))]
        regions = [region for region in moved if region is not None]
        columns = anchor.shape[-1]
        shape = common_shape(regions, (product(anchor.shape[:-1]), columns)) if len(regions) == len(moved) else None
        if shape is not None and columns == 1:
            shape = (*shape, 1)
        if shape is None or shape[-1] != columns:
            return self.miss(anchor, _NO_STRIDES)
        cluster.anchor, cluster.shape, cluster.write = anchor, shape if len(shape) > 1 else (1, *shape), regions[0]
        for read, region in zip(leaves, regions[1:], strict=True):
            read.region = region
        return True

    def steps(self, device: int) -> list[Step]:
        timeline: list[tuple[int, Scope | None, Step]] = [
            (d.position, d.scope, _finish(d, device)) for d in self.clusters[::-1]
        ]
        blocks: dict[Scope | None, list[Step]] = defaultdict(list)
        for buffer in self.order:
            if isinstance(buffer, p.Branch | p.Loop | p.Measure):
                control = Control(buffer, [blocks[scope] for scope in p.scopes_of(buffer)], device)
                timeline.append((self.positions[buffer], buffer.scope, control))
        for _, scope, step in sorted(timeline, key=lambda entry: entry[0]):
            blocks[scope].append(step)
        return blocks[None]


def _is_cheaper_again(buffer: Buffer) -> bool:
    """Whether each reader should compute it anew: wider values, or a comparison of every row with every column."""
    if isinstance(buffer, Map) and buffer.op in COMPARISONS:
        return all(1 != x.unbroadcast().size != buffer.size for x in buffer.operands)
    converts = isinstance(buffer, Map) and buffer.op in ("cast", "dequantize")
    return converts and buffer.operands[0].dtype.itemsize < buffer.dtype.itemsize


def _wastes_nothing(view: Region, buffer: Buffer) -> bool:
    """Whether computing `buffer` on the fly through `view` costs about as much as computing it once."""
    axes = view.merged().axes
    if axes and axes[-1][1] == 0:  # it is hoisted out of the innermost loop
        repeats = axes.pop()[0]
        if may_reach(repeats, tuning.FUSION_LONG_ROW) and isinstance(buffer, Map) and buffer.dtype.kind != "f":
            return True
    visited = product(size for size, _ in axes)
    return all(stride != 0 for _, stride in axes) and expected(visited) <= expected(buffer.size)


def _finish(cluster: Cluster, device: int) -> Group:
    """Writes the cluster's tree of reads as a formula, with every region in the cluster's final shape."""
    shape, formula = cluster.shape or (1,), Formula()
    members: dict[Buffer, None] = {cluster.anchor: None} if cluster.anchor else {}
    done: dict[object, int] = {}

    def arranged(buffer: Buffer, region: Region) -> Tensor:
        reshaped = region.reshaped(shape)
        assert reshaped is not None, "a cluster's shape refines all its regions"
        return Tensor(buffer, reshaped)

    def express(read: Read) -> int:
        buffer, operands = read.buffer, read.operands
        key = (buffer, read.region.merged()) if operands is None else id(operands)
        if key in done:
            return done[key]
        if operands is None:
            anchored = buffer is cluster.anchor
            done[key] = (
                formula.add(Term("anchor", buffer.dtype)) if anchored else formula.read(arranged(buffer, read.region))
            )
            return done[key]
        assert isinstance(buffer, Map | p.Reduce)
        if buffer.op == "gather":
            done[key] = formula.read(arranged(operands[0].buffer, operands[0].region), express(operands[1]))
        elif isinstance(buffer, p.Reduce):
            done[key] = formula.add(Term("reduce", buffer.dtype, (express(operands[0]),), buffer.op))
        else:
            detail = buffer.origin if buffer.op == "check_index" else None
            done[key] = formula.add(Term(buffer.op, buffer.dtype, tuple(map(express, operands)), detail))
        members[buffer] = None
        return done[key]

    express(cluster.reads[0])
    inner = next((n for n in range(1, len(shape) + 1) if product(shape[-n:]) == cluster.inner), 0)
    assert bool(inner) == (cluster.inner is not None), "a row is a whole number of axes"
    origins = list(dict.fromkeys(buffer.origin for buffer in members or [cluster.target] if buffer.origin))
    flops = total(buffer.flops for buffer in members)
    return Group(cluster.anchor, formula, arranged(cluster.target, cluster.write), inner, flops, origins, device)
