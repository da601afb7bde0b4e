"""From a family's settings to its architecture, and to the shapes that its weights must have."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

from strida.errors import InputError, UnsupportedError
from strida.llm.architecture import Architecture, Layer, Rotary
from strida.llm.checkpoints.families import QKV, Family
from strida.llm.checkpoints.rotary import Contexts, rotary_of
from strida.llm.checkpoints.settings import Settings

Shapes: TypeAlias = dict[str, tuple[int, ...]]  # those of experts have a leading axis for them

_MOST_LAYERS = _WIDEST_HEAD = 4096  # so that a damaged number cannot use up the memory
FULL, SLIDING = "full_attention", "sliding_attention"
_ACTIVATIONS: dict[str, Literal["silu", "gelu", "gelu_tanh"]] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def architecture_of(family: Family, config: Settings, context: int | None, interleaved: bool = False) -> Architecture:
    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads, head_size = config.count("num_key_value_heads", heads), config.count("head_dim", width // heads)
    if heads % kv_heads:
        config.invalid("num_key_value_heads", f"a divisor of the {heads} heads")
    if head_size > _WIDEST_HEAD:
        config.invalid("head_dim", f"at most {_WIDEST_HEAD}")
    longest = _longest_context(family, config)
    if context is not None and (type(context) is not int or not 0 < context <= longest):
        raise InputError(f"context is {context!r}, but this model takes from 1 to {longest} tokens")
    context = context or longest
    kinds = _layer_kinds(config)
    rotaries = {kind: _rotary(family, config, kind, head_size, context, interleaved) for kind in set(kinds)}
    window = config.count("sliding_window") if SLIDING in kinds else context
    windows = {FULL: None, SLIDING: window if window < context else None}
    is_scaled = config.get("scale_attn_weights") is not False
    experts_per_token = config.count("num_experts_per_tok") if config.get("num_experts") else 0
    if experts_per_token and experts_per_token > config.count("num_experts"):
        config.invalid("num_experts_per_tok", "at most num_experts")
    return Architecture(
        vocabulary=config.count("vocab_size"),
        context=context,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        layers=tuple(Layer(rotaries[kind], windows[kind]) for kind in kinds),
        attention_scale=config.real("query_pre_attn_scalar", head_size) ** -0.5 if is_scaled else 1,
        norm_epsilon=config.real("rms_norm_eps"),
        norm=family.norm,
        activation=_ACTIVATIONS[config.choice("hidden_act", _ACTIVATIONS)],
        embedding_scale=width**0.5 if family.scales_embedding else 1,
        score_cap=_cap(config, "attn_logit_softcapping"),
        logit_cap=_cap(config, "final_logit_softcapping"),
        experts_per_token=experts_per_token,
        normalizes_experts=bool(config.get("norm_topk_prob")),
    )


def _cap(config: Settings, key: str) -> float | None:
    return config.real(key) if config.get(key) else None


def _layer_kinds(config: Settings) -> list[str]:
    if (count := config.count("num_hidden_layers")) > _MOST_LAYERS:
        config.invalid("num_hidden_layers", f"at most {_MOST_LAYERS}")
    kinds = config.items("layer_types")
    if unknown := [kind for kind in kinds if kind not in (FULL, SLIDING)]:
        raise UnsupportedError(f"{config.origin}: layer_types has {unknown[0]!r}, which is not supported")
    if len(kinds) not in (0, count):
        config.invalid("layer_types", f"a list of {count}")
    if not config.get("sliding_window") or config.get("use_sliding_window") is False:
        return [FULL] * count
    first = config.count("max_window_layers") if config.get("max_window_layers") else 0
    period = config.count("sliding_window_pattern", count + 1)
    return kinds or [SLIDING if index >= first and (index + 1) % period else FULL for index in range(count)]


def _rope(family: Family, config: Settings, kind: str) -> Settings:
    """transformers has spelled these in one table, in a table for each kind of layer, and among the other settings."""
    scaling, given = config.table("rope_scaling"), config.table("rope_parameters")
    is_local = kind == SLIDING and "rope_local_base_freq" in family.defaults
    if given.keys() & {FULL, SLIDING}:
        given = Settings(given, config.origin).table(kind)
    values: dict[str, Any] = {
        "rope_theta": config.get("rope_local_base_freq" if is_local else "rope_theta"),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        **given,
        **({} if is_local else scaling),
    }
    name = values.get("rope_type") or values.get("type") or "default"
    return Settings(values | {"rope_type": family.spellings.get(str(name), name)}, config.origin)


def _trained_context(config: Settings, rope: Settings) -> int:
    key = "original_max_position_embeddings"
    return config.count(key, rope.count(key, config.count("max_position_embeddings")))


def _longest_context(family: Family, config: Settings) -> int:
    """Those who switch YaRN on are told to add it to config.json, and leave the length there as it is."""
    rope, longest = _rope(family, config, FULL), config.count("max_position_embeddings")
    if rope.get("rope_type") == "yarn":
        return max(longest, int(rope.real("factor", 1) * _trained_context(config, rope)))
    return longest


def _rotary(
    family: Family, config: Settings, kind: str, head_size: int, context: int, interleaved: bool
) -> Rotary | None:
    if "positions" in family.model:
        return None
    rope = _rope(family, config, kind)
    if (share := rope.real("partial_rotary_factor", 1)) > 1:
        rope.invalid("partial_rotary_factor", "at most 1")
    contexts = Contexts(_trained_context(config, rope), config.count("max_position_embeddings"), context)
    return rotary_of(rope, int(head_size * share + 1e-6), contexts, interleaved)


def shapes_of(family: Family, config: Settings, model: Architecture) -> Shapes:
    """Those of "output" and the biases that the settings call for are among them."""
    width = config.count("hidden_size")
    queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
    shapes: Shapes = {"embedding": (model.vocabulary, width), "output": (model.vocabulary, width), "norm": (width,)}
    if "positions" in family.model:
        shapes["positions"] = (config.count("max_position_embeddings"), width)
    for index in range(len(model.layers)):
        layer: Shapes = {"query": (queries, width), "key": (keys, width), "value": (keys, width)}
        layer |= {
            "attention_output": (width, queries),
            "query_norm": (model.head_size,),
            "key_norm": (model.head_size,),
        }
        experts = (config.count("num_experts"),) if model.experts_per_token and _has_experts(config, index) else ()
        inner = config.count("moe_intermediate_size") if experts else config.count("intermediate_size", 4 * width)
        layer |= {"gate": (*experts, inner, width), "up": (*experts, inner, width), "down": (*experts, width, inner)}
        shapes |= {f"{index}.{role}": layer.get(role, (width,)) for role in family.layer}
        if experts:
            shapes[f"{index}.router"] = (*experts, width)
    biased = set(family.biases)
    biased.update((*QKV, "attention_output") if config.get("attention_bias") else ())
    biased.update(("gate", "up", "down") if config.get("mlp_bias") else ())
    return shapes | {f"{name}.bias": shape[:1] for name, shape in shapes.items() if name.split(".")[-1] in biased}


def _has_experts(config: Settings, index: int) -> bool:
    return index not in config.items("mlp_only_layers") and not (index + 1) % config.count("decoder_sparse_step", 1)
