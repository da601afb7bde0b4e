"""Rewrites of the primitives, their fusion into kernels, and the plan of memory. None knows about a device."""

from collections.abc import Sequence

from strida.ir.tensor import Tensor
from strida.passes import attention, contractions, quantized, simplify


def optimise(results: Sequence[Tensor]) -> list[Tensor]:
    """The rewrites that pay on any device. Dead code needs none: only what the results reach is ever visited."""
    for step in (
        simplify.share_duplicates,
        quantized.use_integers,
        simplify.simplify,
        contractions.absorb,
        attention.recognise,
    ):
        results = step(results)
    return list(results)
