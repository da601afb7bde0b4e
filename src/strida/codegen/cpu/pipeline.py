"""From primitives to kernels and instructions: optimise, select templates, fuse, generate and assemble."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

from strida import passes
from strida.codegen.cpu.kernel import Call, Kernel
from strida.codegen.cpu.lookup import lookup_steps
from strida.codegen.cpu.passes.select import read_as_bfloat16, select
from strida.codegen.cpu.passes.strips import split_into_strips
from strida.codegen.cpu.passes.tables import tabulate
from strida.codegen.cpu.target import Target
from strida.codegen.cpu.templates import (
    amx,
    amx_attention,
    amx_gemm,
    attention,
    gemm,
    loops,
    ranking,
    sequential,
    stencil,
    winograd,
)
from strida.codegen.dataflow import describe_groups
from strida.codegen.kernel.llvm import Function, emit
from strida.executable.assembler import assemble
from strida.executable.format import Assembly
from strida.executable.run import StepInfo
from strida.ir.dtypes import Array
from strida.ir.primitives import Input, Scan, Scatter, Sort, Suppress
from strida.ir.tensor import IOTA, Buffer, Tensor, attributes
from strida.passes.attention import recognise
from strida.passes.fusion import fuse
from strida.passes.halves import store_halves
from strida.passes.memory import plan_arena
from strida.passes.schedule import Group, groups_in

# By the type of the anchor. Each writes a kernel and says what kind it made.
_TEMPLATES: dict[type, Callable[[Kernel, Group], str]] = {
    type(None): loops.loop_nest,
    gemm.Gemm: gemm.gemm,
    winograd.Winograd: winograd.winograd,
    stencil.Stencil: stencil.stencil,
    attention.TiledAttention: attention.attention,
    amx_gemm.AmxGemm: amx_gemm.gemm,
    amx_attention.AmxAttention: amx_attention.attention,
    Scan: sequential.scan,
    Sort: ranking.sort,
    Suppress: ranking.suppress,
    Scatter: sequential.scatter,
}


class Draft:
    """A program's kernels and the constants that they read. Nothing is loaded, so the target may be any processor."""

    def __init__(
        self,
        inputs: Sequence[Input],
        outputs: Sequence[Tensor],
        target: Target,
        poll: Callable[[], None],
        written: Callable[[Function], None] = lambda function: None,
    ) -> None:
        self.inputs = inputs
        for step in _rewrites(target):
            poll()
            outputs = step(outputs)
        self.steps, self.results = fuse(outputs)
        self.calls: dict[Group, Call] = {}
        firsts: dict[object, Group] = {}
        for group in groups_in(self.steps):
            poll()
            first = firsts.setdefault(_structure(group), group)
            self.calls[group] = _generate(group, target) if first is group else _again(self.calls[first], first, group)
            written(self.calls[group].function)
        self.functions = [call.function for call in self.calls.values()]
        tensors = (x for call in self.calls.values() for x in call.arguments if isinstance(x, Tensor))
        self.constants = list(dict.fromkeys(x.buffer for x in tensors if x.buffer.constant))

    def assemble(self, folded: Mapping[Buffer, tuple[str, Array]]) -> Assembly:
        """`folded` is what a ConstantStore made of `constants`."""
        arena = plan_arena(self.steps, set(self.results))
        return assemble(self.steps, self.calls, [*self.inputs, *self.results], arena, lambda buffer: folded[buffer][0])

    def describe(self) -> list[StepInfo]:
        return describe_groups({group: (x.function.name, x.function.text) for group, x in self.calls.items()}, "cpu")


def _rewrites(target: Target) -> Iterator[Callable[[Sequence[Tensor]], list[Tensor]]]:
    yield from (*passes.REWRITES, recognise, split_into_strips)
    if steps := lookup_steps(target):
        yield functools.partial(tabulate, lookup_steps=steps)
    if target.has_matrix_unit or target.multiplies_bfloat16:
        yield functools.partial(store_halves, half=amx.bfloat16(), read_by=lambda op: read_as_bfloat16(op, target))
    yield functools.partial(select, target=target)


def _generate(group: Group, target: Target) -> Call:
    k = Kernel(target)
    kind = _TEMPLATES[type(group.anchor)](k, group)
    return Call(emit(k, kind), k.arguments, k.task_count, k.most_parts, k.scratch_bytes, k.extra_work)


def _structure(group: Group) -> object:
    """All that a template can see of a group. Repeated layers differ only in where their tensors lie."""
    tensors = _tensors(group)
    places = list(map(_address, tensors))
    views = [
        (x.dtype, x.region if x.buffer is IOTA else x.region[:2], x.buffer.constant, places.index(_address(x)))
        for x in tensors
    ]
    return group.anchor and attributes(group.anchor), repr(group.formula.terms), group.inner, tuple(views)


def _tensors(group: Group) -> list[Tensor]:
    return [*group.tensors, group.anchor.tensor] if group.anchor else group.tensors


def _address(x: Tensor) -> object:
    return x.buffer, x.region.offset


def _again(call: Call, first: Group, group: Group) -> Call:
    moved = {_address(old): new for old, new in zip(_tensors(first), _tensors(group), strict=True)}
    return call._replace(arguments=[moved[_address(x)] if isinstance(x, Tensor) else x for x in call.arguments])
