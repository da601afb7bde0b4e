"""Replaces arithmetic that takes one 8-bit code to another with a table of its 256 results.

A quantised activation is such a chain: dequantise, sigmoid, quantise, dequantise, multiply and quantise again.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from strida import tuning
from strida.ir.dtypes import INT8, UINT8
from strida.ir.primitives import in_order
from strida.ir.tensor import Buffer, Map, Tensor, constant
from strida.passes.formula import steps_for
from strida.passes.rewrite import count_uses, rewrite, scalar_of


def tabulate(results: Sequence[Tensor], lookup_steps: int) -> list[Tensor]:
    """Each chain that takes more than `lookup_steps` becomes a gather whose offsets are uint8."""
    order, uses = in_order(x.buffer for x in results), count_uses(results)
    positions = {buffer: position for position, buffer in enumerate(order)}
    chains: dict[Buffer, list[Map]] = {}
    absorbed: set[Buffer] = set()
    for buffer in reversed(order):
        if isinstance(buffer, Map) and buffer.dtype in (INT8, UINT8) and buffer not in absorbed:
            chain = _chain(buffer, uses, positions)
            if sum(steps_for(member.op) for member in chain) > lookup_steps:
                chains[buffer] = chain
                absorbed.update(chain)
    return rewrite(results, lambda buffer: _looked_up(chains[buffer]) if buffer in chains else None)


def _chain(result: Map, uses: Counter[Buffer], positions: Mapping[Buffer, int]) -> list[Map]:
    """The most operations, from the last to the first, that compute `result` from one tensor of codes alone."""
    members: list[Map] = []
    length, reads = 0, Counter({result.tensor: uses[result]})
    while reads and len(members) < tuning.CPU_TABLE_CHAIN:
        x = max(reads, key=lambda x: positions[x.buffer])
        op, is_private = x.buffer, reads.pop(x) == uses[x.buffer]
        if not isinstance(op, Map) or op.op in ("gather", "check_index") or op.constant:
            break
        if x != op.tensor or op.scope is not result.scope:
            break
        members.append(op)
        reads.update(operand for operand in op.operands if scalar_of(operand) is None)
        if [x.dtype for x in reads] in ([INT8], [UINT8]):
            length = len(members)
        if not is_private:  # others need it too, so what lies before it is computed anyway
            break
    return members[:length]


def _looked_up(chain: Sequence[Map]) -> Tensor:
    every_code = constant(np.arange(256, dtype=UINT8))
    (codes,) = {x for op in chain for x in op.operands if scalar_of(x) is None} - {op.tensor for op in chain}
    tables = {codes: every_code.bitcast(codes.dtype)}
    for op in reversed(chain):
        operands = tuple(tables.get(x, x.view([(256, 0)])) for x in op.operands)
        tables[op.tensor] = replace(op, shape=(256,), operands=operands).tensor
    result = chain[0]
    table = tables[result.tensor].view([(size, 0) for size in result.shape])
    return Map(result.dtype, result.shape, (table, codes.bitcast(UINT8)), "gather").tensor
