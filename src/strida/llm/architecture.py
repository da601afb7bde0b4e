"""What the decoder needs to know of a model: its settings, and its weights under one set of names."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from strida.ir.dtypes import Array


class Rotary(NamedTuple):
    """A rotary position embedding, with any scaling already applied to its frequencies."""

    frequencies: tuple[float, ...]  # radians per position, for each pair of the leading channels of a head
    magnitude: float = 1.0  # by which the sines and cosines are multiplied
    interleaved: bool = False  # a pair is two neighbours, and not one channel from each half


class Layer(NamedTuple):
    rotary: Rotary | None
    window: int | None = None  # how many keys a query sees, its own included


@dataclass(frozen=True)
class Architecture:
    """Whatever else sets the families apart follows from which weights they have."""

    vocabulary: int
    context: int
    heads: int
    kv_heads: int
    head_size: int
    layers: tuple[Layer, ...]
    attention_scale: float
    norm_epsilon: float
    norm: Literal["rms", "layer"] = "rms"
    activation: Literal["silu", "gelu", "gelu_tanh"] = "silu"
    embedding_scale: float = 1.0
    score_cap: float | None = None
    logit_cap: float | None = None
    experts_per_token: int = 0
    normalizes_experts: bool = False  # the chosen experts' shares are made to add up to 1


class Weight(NamedTuple):
    """A vector, or a matrix with a row for each output."""

    data: Array  # floats of any width; or for a GGUF block format, uint8 with one row of blocks for each row
    format: str | None = None  # as DequantizePacked names it, such as "gguf:q4_k"


# In the model: "embedding" and "norm", and optionally "positions" and "output", which is otherwise the embedding.
# In layer N, behind "N.": "attention_norm", "query", "key", "value", "attention_output", "mlp_norm", "up" and "down",
# and optionally "gate", "query_norm", "key_norm", "attention_output_norm" and "mlp_output_norm".
# With a "router", the rows of "gate", "up" and "down" are those of all its experts in turn.
# Any of them may have a ".bias". A norm's weights are the factors themselves.
Weights: TypeAlias = Mapping[str, Weight]
