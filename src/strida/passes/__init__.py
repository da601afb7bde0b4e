"""Rewrites of the primitives, their fusion into kernels, and the plan of memory. None knows about a device."""

from strida.passes import contractions, quantized, simplify

# What pays on any device, in order. Dead code needs no rewrite: only what the results reach is ever visited.
REWRITES = (
    simplify.share_duplicates,
    quantized.use_integers,
    simplify.simplify,
    contractions.absorb,
)
