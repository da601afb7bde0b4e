"""Pooling, and convolution whose groups fit in a vector, as depthwise ones do: a vector of channels at a time."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass

from strida import tuning
from strida.codegen.cpu.kernel import Kernel
from strida.codegen.cpu.templates.tile import dot, pinned
from strida.codegen.kernel import elementwise
from strida.codegen.kernel.ir import I32, U64, Index, Value
from strida.codegen.point import Epilogue
from strida.ir import guards
from strida.ir.build import identity_of
from strida.ir.estimates import ample
from strida.ir.primitives import Window
from strida.ir.sizes import Size, ceil_div
from strida.passes.schedule import Anchor, Group


@dataclass(eq=False, repr=False)
class Stencil(Anchor):
    """The operands are an image [N, H, W, C], one pixel of padding and, for "dot", weights [rows, columns, depth, C].

    Integer weights are int32 with the value in the low half, to suit pmaddwd.
    """

    op: str  # "dot", "add" or "max"
    window: Window

    @property
    def depth(self) -> int:
        """The channels in a group."""
        return guards.static(self.operands[2].shape[-2]) if self.op == "dot" else 1


def stencil(k: Kernel, group: Group) -> str:
    """A task is one row of the result. It goes along in runs of pixels, which share the input columns they load."""
    op = group.anchor
    assert isinstance(op, Stencil)
    image, padding = op.operands[:2]
    (height, width), (down, across), (row_gap, column_gap), (top, left) = op.window
    batch, rows, length, channels = op.shape
    run = _run_length(k, op)
    columns = sorted({pixel * across + tap * column_gap for pixel in range(run) for tap in range(width)})
    epilogue = Epilogue(k, group.formula, group.write)
    table = k.array(k.address(image).type, height * len(columns))
    strides, whole_runs = image.region.strides, isinstance(length, int) and length % run == 0

    for (item, row), first, last in k.tasks(batch, rows, ceil_div(length, run)):
        for start in k.range(first * run, last * run, run):
            origin = k.address(image) + k.offset([item], strides[:1])
            for tap in k.range(0, height):
                y = row * down + tap * row_gap - k.argument(top)
                limit = k.select(k.within(y, image.shape[1]), k.argument(image.shape[2], U64), 0)
                x, step, outside = start * across - k.argument(left), k.size(strides[2]), k.address(padding)
                line = origin + y * k.size(strides[1]) + x * step
                for number, column in enumerate(columns):
                    inside = (x + column).cast(U64) < limit
                    (table + tap * len(columns) + number).store(k.select(inside, line + column * step, outside))
            position = (item * k.size(rows) + row) * k.size(length) + start
            for channel, lanes in k.vectors(0, k.size(channels), channels, [k.target.lanes]):
                sums = _window_sums(k, op, table, columns, run, channel, lanes)
                at = epilogue.columns(channel, lanes)
                for pixel, total in enumerate(sums):
                    with nullcontext() if whole_runs else k.when(start + pixel < k.size(length)):
                        epilogue.row(at, position + pixel).finish(total.load())
    return "depthwise" if op.op == "dot" else "pool"


def _run_length(k: Kernel, op: Stencil) -> int:
    """As many pixels as there are registers for, preferring a number that divides the row."""
    (_, width), (_, across), (_, gap), _ = op.window
    length: Size = op.shape[2]

    def cost(run: int) -> float:
        columns = len({pixel * across + tap * gap for pixel in range(run) for tap in range(width)})
        runs = -(-length // run) if isinstance(length, int) else ample(length, tuning.AMPLE_PIXELS) / run + 0.5
        return runs * (run * width + columns + width + 4 + 4 * max(columns - tuning.STENCIL_MOST_COLUMNS, 0))

    return min(range(1, max(min(8, k.target.registers - 3 - width), 4) + 1), key=cost)


def _window_sums(
    k: Kernel, op: Stencil, table: Value, columns: list[int], run: int, channel: Index, lanes: int
) -> list[Value]:
    (height, width), (_, across), (_, gap), _ = op.window
    type = elementwise.value_type(op.dtype).wide(lanes)
    sums = [k.variable(identity_of("max" if op.op == "max" else "add", op.dtype), type) for _ in range(run)]
    for tap_row, member in ((row, member) for row in k.range(0, height) for member in range(op.depth)):
        weights = []
        if op.op == "dot":
            step = k.size(op.shape[-1])
            first = k.address(op.operands[2]) + (tap_row * (width * op.depth) + member) * step + channel
            weights = [(first + tap * op.depth * step).load(lanes) for tap in range(width)]
        for number, column in enumerate(columns):
            x = _spread((table + tap_row * len(columns) + number).load() + channel, lanes, op.depth, member)
            for pixel, total in enumerate(sums):
                tap, between = divmod(column - pixel * across, gap)
                if between or not 0 <= tap < width:
                    continue
                if op.op != "dot":
                    total.store(elementwise.combine(op.op, total.load(), x))
                elif type.kind == "f":
                    total.store(pinned(k.target, k.fma(x, weights[tap], total.load())))
                else:
                    total.store(pinned(k.target, dot(k.target, "pmaddwd", total.load(), x.cast(I32), weights[tap])))
    return sums


def _spread(channels: Value, lanes: int, depth: int, member: int) -> Value:
    """Loads a vector in which each lane has that member of its group."""
    if depth == lanes:
        return (channels + member).load().splat(lanes)
    x = channels.load(lanes)
    return x if depth == 1 else x.builder.shuffle(x, x, [lane - lane % depth + member for lane in range(lanes)])
