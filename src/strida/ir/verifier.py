"""Checks what every pass may assume of the primitives. A fault that it finds is Strida's, never the model's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from strida.ir import primitives as p
from strida.ir.dtypes import BOOL, INT64, is_integer
from strida.ir.printer import Printer
from strida.ir.sizes import Shape, hint, symbols_in, varies_in_run
from strida.ir.tensor import COMPARISONS, IOTA, Buffer, Map, Scope, Tensor


def verify(roots: Sequence[Tensor], stage: str) -> None:
    """Open sizes are checked at the values of the call that is being compiled."""
    order = p.in_order(x.buffer for x in roots)
    parents = {scope: buffer.scope for buffer in order for scope in p.scopes_of(buffer)}
    position = {buffer: place for place, buffer in enumerate(order)}
    for buffer in order:
        views = () if buffer.overhangs else buffer.operands
        faults = [*_view_faults(views), *_scope_faults(buffer, parents), *_type_faults(buffer)]
        faults += ["it depends on itself" for x in buffer.operands if position[x.buffer] >= position[buffer]]
        if faults:
            raise AssertionError(f"after {stage}, {Printer().call(buffer)} from {buffer.origin}: {faults[0]}")
    for fault in _view_faults(roots):
        raise AssertionError(f"after {stage}, among the results: {fault}")


def _view_faults(views: Sequence[Tensor]) -> Iterator[str]:
    for x in views:
        sizes = *x.shape, *x.region.strides, x.region.offset, x.buffer.size
        if x.buffer is IOTA or any(map(varies_in_run, sizes)) or 0 in map(hint, x.shape):
            continue
        reaches = [(hint(size) - 1) * hint(stride) for size, stride in x.region.axes]
        first = hint(x.region.offset) + sum(reach for reach in reaches if reach < 0)
        last = hint(x.region.offset) + sum(reach for reach in reaches if reach > 0)
        if first < 0 or last >= hint(x.buffer.size):
            yield f"a view reads the elements {first} to {last} of {hint(x.buffer.size)}"


def _scope_faults(buffer: Buffer, parents: dict[Scope, Scope | None]) -> Iterator[str]:
    if buffer.constant:
        if any(not x.buffer.constant for x in buffer.operands) or symbols_in(buffer.size):
            yield "it is a constant, but depends on the call"
        return
    visible = [*p.scopes_of(buffer), buffer.scope]
    while (scope := visible[-1]) is not None:
        if scope not in parents:
            yield "no branch or loop runs it"
            return
        visible.append(parents[scope])
    if any(not x.buffer.constant and x.buffer.scope not in visible for x in buffer.operands):
        yield "it reads a value from inside another branch or loop"


def _same(a: Shape, b: Shape) -> bool:
    pairs = zip(a, b, strict=False)
    return len(a) == len(b) and all(varies_in_run(m - n) or hint(m) == hint(n) for m, n in pairs)


def _type_faults(buffer: Buffer) -> Iterator[str]:
    operands, shape = buffer.operands, buffer.shape
    types = [x.dtype for x in operands]
    match buffer:
        case Map(op=op):
            fits = all(_same(x.shape, shape) for x in operands)
            if op in COMPARISONS:
                typed = types[0] == types[1] and buffer.dtype == BOOL
            elif op == "where":
                typed = types == [BOOL, buffer.dtype, buffer.dtype]
            elif op == "gather":
                typed = types[0] == buffer.dtype and is_integer(types[1])
            else:
                typed = op in ("cast", "bitcast", "dequantize") or set(types) == {buffer.dtype}
        case p.Reduce() | p.Scan():
            fits, typed = _same(operands[0].shape[: len(shape)], shape), types == [buffer.dtype]
        case p.MatMul():
            a, b = (x.shape for x in operands)
            fits, typed = _same((*a[:-1], b[-1]), shape) and _same((*a[:-2], a[-1]), b[:-1]), True
        case p.Raster(targets=targets):
            fits = all(_same(x.shape, target.shape) for x, target in zip(operands, targets, strict=True))
            typed = set(types) <= {buffer.dtype}
            yield from _view_faults([Tensor(buffer, target) for target in targets])
        case p.Update(target=target):
            fits = _same(operands[0].shape, shape) and all(_same(x.shape, target.shape) for x in operands[1:])
            typed = types == [buffer.dtype, INT64, buffer.dtype]
        case p.Write(target=written):
            fits, typed = _same(operands[0].shape, written.shape), types[0] == written.dtype
        case _:
            return
    if not fits:
        yield f"the shapes of its operands do not give {list(shape)}"
    if not typed:
        yield f"its operands are {', '.join(map(str, types))}, and it is {buffer.dtype}"
