"""What sets each family of models apart. Settings have the names that transformers gives them in config.json."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

# Where a layer's weights are stored. Those that share a name are its rows in turn.
_LLAMA_LAYER = {
    "attention_norm": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "attention_output": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}
_HEAD_NORMS = {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"}
_SANDWICH_NORMS = {
    "attention_output_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}
QKV = ("query", "key", "value")


@dataclass(frozen=True)
class Family:
    defaults: Mapping[str, Any]  # for what config.json leaves out. A feature that has no entry is refused
    layer: Mapping[str, str]
    layer_prefix: str = "layers"
    model: Mapping[str, str] = field(default_factory=lambda: {"embedding": "embed_tokens", "norm": "norm"})
    spellings: Mapping[str, str] = field(default_factory=dict)  # its own words for common settings and their values
    biases: tuple[str, ...] = ()  # that are there whatever the settings
    norm: Literal["rms", "layer"] = "rms"
    centred_norms: bool = False  # safetensors files hold a norm's factors less 1
    scales_embedding: bool = False  # by the root of its width
    transposed: bool = False  # safetensors files hold a layer's matrices with a row for each input


_COMMON = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e4}
_QWEN = _COMMON | {"max_position_embeddings": 32768, "use_sliding_window": False, "sliding_window": 4096}
_QWEN_DENSE = _QWEN | {"max_window_layers": 28, "layer_types": None}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": False}
_GEMMA = _COMMON | {
    "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8,
    "num_key_value_heads": 4, "head_dim": 256, "tie_word_embeddings": True, "attention_bias": False,
    "hidden_act": "gelu_pytorch_tanh", "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256, "sliding_window": 4096, "layer_types": None,
}  # fmt: skip
_GEMMA2 = Family(
    _GEMMA
    | {"vocab_size": 256000, "max_position_embeddings": 8192, "sliding_window_pattern": 2}
    | {"attn_logit_softcapping": 50, "final_logit_softcapping": 30},
    _LLAMA_LAYER | _SANDWICH_NORMS,
    spellings={"hidden_activation": "hidden_act"},
    centred_norms=True,
    scales_embedding=True,
)

FAMILIES = {
    "llama": Family(
        _COMMON | {"max_position_embeddings": 2048, "attention_bias": False, "mlp_bias": False}, _LLAMA_LAYER
    ),
    "mistral": Family(
        _COMMON | {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}, _LLAMA_LAYER
    ),
    "qwen2": Family(_QWEN_DENSE, _LLAMA_LAYER, biases=QKV),
    "qwen3": Family(_QWEN_DENSE | {"head_dim": 128, "attention_bias": False}, _LLAMA_LAYER | _HEAD_NORMS),
    "qwen3_moe": Family(
        _QWEN | _EXPERTS | {"attention_bias": False, "decoder_sparse_step": 1, "mlp_only_layers": None},
        _LLAMA_LAYER | _HEAD_NORMS,
        spellings={"num_local_experts": "num_experts"},
    ),
    "gemma2": _GEMMA2,
    "gemma3_text": replace(
        _GEMMA2,
        defaults=_GEMMA
        | {"vocab_size": 262208, "max_position_embeddings": 131072, "sliding_window_pattern": 6}
        | {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "final_logit_softcapping": None},
        layer=_LLAMA_LAYER | _SANDWICH_NORMS | _HEAD_NORMS,
    ),
    "phi3": Family(
        _COMMON
        | {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
        | {"partial_rotary_factor": 1, "sliding_window": None},
        _LLAMA_LAYER | dict.fromkeys(QKV, "self_attn.qkv_proj") | dict.fromkeys(("gate", "up"), "mlp.gate_up_proj"),
        spellings={"su": "longrope", "yarn": "longrope"},
    ),
    "gpt2": Family(
        {"hidden_act": "gelu_new", "rms_norm_eps": 1e-5, "max_position_embeddings": 1024}
        | {"tie_word_embeddings": True, "scale_attn_weights": True},
        {"attention_norm": "ln_1", **dict.fromkeys(QKV, "attn.c_attn"), "attention_output": "attn.c_proj"}
        | {"mlp_norm": "ln_2", "up": "mlp.c_fc", "down": "mlp.c_proj"},
        layer_prefix="h",
        model={"embedding": "wte", "positions": "wpe", "norm": "ln_f"},
        spellings={
            "n_embd": "hidden_size", "n_inner": "intermediate_size", "n_layer": "num_hidden_layers",
            "n_head": "num_attention_heads", "n_positions": "max_position_embeddings",
            "activation_function": "hidden_act", "layer_norm_epsilon": "rms_norm_eps",
        },
        biases=(*QKV, "attention_output", "up", "down", "attention_norm", "mlp_norm", "norm"),
        norm="layer",
        transposed=True,
    ),
}  # fmt: skip
