"""Rewrites of the primitives, their fusion into kernels, and the plan of memory. None knows about a device."""

from collections.abc import Callable, Sequence

from strida.ir.tensor import Tensor
from strida.passes import contractions, hoisting, quantized, simplify

# What pays on any device, in order. Dead code needs no rewrite: only what the results reach is ever visited.
REWRITES: dict[str, Callable[[Sequence[Tensor]], list[Tensor]]] = {
    "share": simplify.share_duplicates,
    "integers": quantized.use_integers,
    "simplify": simplify.simplify,
    "absorb": contractions.absorb,
    "hoist": hoisting.hoist_invariants,
}
