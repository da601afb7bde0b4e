"""What a step of the decoder is told about sampling, and what it gives for each sequence."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from strida.ir.dtypes import Array

SEED_BITS = 24  # as many as a float32 holds


class Draw(NamedTuple):
    """How a GPU is to propose the next token. By default it takes the likeliest."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0


class Prediction(NamedTuple):
    logits: Callable[[], Array]  # which may have to come from a GPU; a row for each token that was asked about
    proposal: int | None = None  # a draw from their whole distribution
    is_kept: bool = False  # by top-k, top-p and min-p, for certain
