"""From primitives to a GPU's kernels: optimise, select templates, fuse and generate. It needs no device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

from strida import passes
from strida.codegen.dataflow import describe_groups
from strida.codegen.gpu.kernel import Call, Kernel
from strida.codegen.gpu.passes.projections import merge_projections
from strida.codegen.gpu.passes.select import select
from strida.codegen.gpu.target import Target
from strida.codegen.gpu.templates import (
    attention,
    maps,
    ordering,
    products,
    reductions,
    stencil,
    tensor_attention,
    tensor_cores,
    tiles,
)
from strida.codegen.gpu.wgsl_kernel import WgslKernel
from strida.executable.run import StepInfo
from strida.ir.dtypes import DType
from strida.ir.primitives import Scan, Scatter, Sort
from strida.ir.tensor import IOTA, Buffer, Tensor, attributes
from strida.passes.attention import recognise
from strida.passes.fusion import fuse
from strida.passes.halves import store_halves
from strida.passes.rewrite import scalar_of
from strida.passes.schedule import Group, groups_in, storage_of

# By the type of the anchor. Each writes a kernel and says what kind it made.
_TEMPLATES: dict[type, Callable[[Kernel, Group], str]] = {
    type(None): lambda k, group: (reductions.reduction if group.inner else maps.elementwise_kernel)(k, group),
    products.Product: tiles.tiled_product,
    tensor_cores.TensorProduct: tensor_cores.tensor_product,
    stencil.Stencil: stencil.stencil,
    attention.BlockAttention: attention.attention,
    tensor_attention.TensorAttention: tensor_attention.tensor_attention,
    Scan: ordering.scan,
    Sort: ordering.sort,
    Scatter: ordering.scatter,
}
_RESERVED_BUFFERS = 10  # an anchor's operands, the result, the word for failures, and what fusion may overshoot by


class Draft:
    def __init__(self, outputs: Sequence[Tensor], target: Target, half: DType | None, poll: Callable[[], None]) -> None:
        for step in _rewrites(target, half):
            poll()
            outputs = step(outputs)
        self.steps, self.results = fuse(outputs, max(target.most_buffers - _RESERVED_BUFFERS, 2))
        self.calls: dict[Group, Call] = {}
        firsts: dict[object, Group] = {}
        for group in groups_in(self.steps):
            poll()
            first = firsts.setdefault(_structure(group), group)
            self.calls[group] = _generate(group, target) if first is group else _again(self.calls[first], first, group)

    def describe(self, device: str) -> list[StepInfo]:
        return describe_groups(
            {group: (call.shader.name, call.shader.text) for group, call in self.calls.items()}, device
        )


def _rewrites(target: Target, half: DType | None) -> Iterator[Callable[[Sequence[Tensor]], list[Tensor]]]:
    yield from passes.REWRITES
    yield functools.partial(recognise, fits=lambda op: attention.fits(op, target))
    yield merge_projections
    if half:
        yield functools.partial(store_halves, half=half)
    yield functools.partial(select, target=target, half=half)


def _generate(group: Group, target: Target) -> Call:
    k = WgslKernel(target) if target.language == "wgsl" else Kernel(target)
    return k.call(_TEMPLATES[type(group.anchor)](k, group))


def _structure(group: Group) -> object:
    """All that a template can see of a group. Repeated layers differ only in their buffers."""
    buffers = _buffers(group)
    views = [
        (x.dtype, x.region, x.buffer.constant, x.buffer is IOTA, scalar_of(x) if not x.rank else None)
        for x in group.tensors
    ]
    sharing = tuple(map(buffers.index, buffers))
    return group.anchor and attributes(group.anchor), repr((group.formula.terms, views)), group.inner, sharing


def _buffers(group: Group) -> list[Buffer]:
    return [storage_of(x.buffer) for x in group.tensors]


def _again(call: Call, first: Group, group: Group) -> Call:
    moved = dict(zip(_buffers(first), _buffers(group), strict=True))
    return call._replace(buffers=[buffer and moved[buffer] for buffer in call.buffers])
