"""A GGUF file as llama.cpp's converter writes it. Its settings are translated into those of config.json."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from strida.errors import ModelError, UnsupportedError
from strida.formats.weights import gguf
from strida.llm.architecture import Architecture, Weights
from strida.llm.checkpoints.config import FULL, SLIDING, architecture_of, shapes_of
from strida.llm.checkpoints.families import FAMILIES, QKV
from strida.llm.checkpoints.settings import Settings
from strida.llm.checkpoints.tensors import gather, stored_name, without_repeated_output

# Mistral's files say "llama".
_FAMILIES = {name: name for name in ("llama", "qwen2", "qwen3", "gemma2", "phi3", "gpt2")} | {
    "qwen3moe": "qwen3_moe",
    "gemma3": "gemma3_text",
}
# The files do not say that the largest Gemmas scale their scores by the width for each head, not by a head's size.
# llama.cpp tells them by their number of layers.
_LAYERS_IF_SCALED_BY_WIDTH = {"gemma2": 46, "gemma3": 62}
_MODULES = {
    "embedding": "token_embd", "positions": "position_embd", "norm": "output_norm", "output": "output",
    "attention_norm": "attn_norm", "query": "attn_q", "key": "attn_k", "value": "attn_v",
    "query_norm": "attn_q_norm", "key_norm": "attn_k_norm", "attention_output": "attn_output",
    "attention_output_norm": "post_attention_norm", "mlp_norm": "ffn_norm", "router": "ffn_gate_inp",
    "gate": "ffn_gate", "up": "ffn_up", "down": "ffn_down", "mlp_output_norm": "post_ffw_norm",
}  # fmt: skip
_OPTIONAL_SETTINGS = {
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}
_DIVISORS, _LONG_FACTORS, _SHORT_FACTORS = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"


class GgufFile:
    def __init__(self, path: Path, context: int | None) -> None:
        self.folder: Path | None = None
        self.metadata, self._tensors, self.files = gguf.read(path)
        self._origin = str(path)
        name = Settings(self.metadata, self._origin).choice("general.architecture", sorted(_FAMILIES))
        own = {key.removeprefix(f"{name}."): self.metadata[key] for key in self.metadata if key.startswith(f"{name}.")}
        settings = Settings(own, self._origin)
        self._family = FAMILIES[_FAMILIES[name]]
        self._config = Settings(self._translated(name, settings), self._origin)
        settings.refuse_unread(own.keys() - {"vocab_size", "rope.scaling.finetuned"})
        # The converter reorders Llama's query and key rows, so that each rotating pair lies together.
        self.architecture = self._with_divisors(architecture_of(self._family, self._config, context, name == "llama"))

    def _translated(self, name: str, settings: Settings) -> dict[str, Any]:
        width, heads = settings.count("embedding_length"), settings.count("attention.head_count")
        head_size = settings.count("attention.key_length", width // heads)
        if settings.count("attention.value_length", head_size) != head_size:
            settings.invalid("attention.value_length", "the length of a key")
        if "token_embd.weight" not in self._tensors:
            raise ModelError(f'{self._origin} lacks the weight "token_embd.weight"')
        epsilon = "attention.layer_norm_rms_epsilon" if self._family.norm == "rms" else "attention.layer_norm_epsilon"
        config = {
            **self._family.defaults,
            "sliding_window": self._family.defaults.get("sliding_window") if name == "gemma2" else None,
            **{ours: settings.get(theirs) for theirs, ours in _OPTIONAL_SETTINGS.items() if theirs in settings.values},
            "vocab_size": self._tensors["token_embd.weight"].shape[0],
            "hidden_size": width,
            "intermediate_size": settings.count("feed_forward_length"),
            "num_hidden_layers": settings.count("block_count"),
            "num_attention_heads": heads,
            "head_dim": head_size,
            "max_position_embeddings": settings.count("context_length"),
            "rms_norm_eps": settings.real(epsilon),
            "partial_rotary_factor": settings.count("rope.dimension_count", head_size) / head_size,
            "rope_scaling": self._scaling(settings),
            "query_pre_attn_scalar": None,
        }
        if settings.get("attention.causal") is False:
            raise UnsupportedError(f"{self._origin}: the setting attention.causal = False is not supported")
        if isinstance(pattern := settings.get("attention.sliding_window_pattern"), list):
            config["layer_types"] = [SLIDING if slides else FULL for slides in pattern]
        elif pattern:
            config["sliding_window_pattern"] = pattern
        if config["num_hidden_layers"] == _LAYERS_IF_SCALED_BY_WIDTH.get(name):
            config["query_pre_attn_scalar"] = width / heads
        if "num_experts" in config:
            config["num_experts"] = settings.count("expert_count")
            config["num_experts_per_tok"] = settings.count("expert_used_count")
            config["moe_intermediate_size"] = settings.count("expert_feed_forward_length")
            config["norm_topk_prob"] = True
        return config

    def _scaling(self, settings: Settings) -> dict[str, Any]:
        if _LONG_FACTORS in self._tensors:
            settings.get("rope.scaling.type"), settings.get("rope.scaling.factor")  # the tensors say it all
            return {
                "rope_type": "longrope",
                "long_factor": self._vector(_LONG_FACTORS),
                "short_factor": self._vector(_SHORT_FACTORS),
                "attention_factor": settings.real("rope.scaling.attn_factor", 1),
            }
        factor = settings.get("rope.scaling.factor") or settings.get("rope.scale_linear")
        kind = settings.get("rope.scaling.type") or "linear"
        if kind == "none" or not factor:
            return {}
        if kind != "yarn":
            return {"rope_type": kind, "factor": factor}
        names = {"beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow", "attention_factor": "yarn_attn_factor"}
        yarn = {ours: settings.get(f"rope.scaling.{theirs}") for ours, theirs in names.items()}
        return {"rope_type": kind, "factor": factor, **yarn}

    def _vector(self, name: str) -> list[float]:
        tensor = self._tensors.pop(name, None)
        if tensor is None or tensor.format or len(tensor.shape) != 1:
            raise ModelError(f'{self._origin} must have "{name}" as a vector of floats')
        return list(map(float, tensor.view()))

    def _with_divisors(self, model: Architecture) -> Architecture:
        """Llama 3's scaling comes worked out, as a divisor for each frequency."""
        if _DIVISORS not in self._tensors or not (rotary := model.layers[0].rotary):
            return model
        divisors = Settings({_DIVISORS: self._vector(_DIVISORS)}, self._origin).reals(
            _DIVISORS, len(rotary.frequencies)
        )
        rotaries = {
            each: each._replace(frequencies=tuple(np.divide(each.frequencies, divisors).tolist()))
            for each in {layer.rotary for layer in model.layers}
            if each
        }
        layers = (layer._replace(rotary=layer.rotary and rotaries[layer.rotary]) for layer in model.layers)
        return replace(model, layers=tuple(layers))

    def weights(self) -> Weights:
        shapes = shapes_of(self._family, self._config, self.architecture)
        if "output.weight" not in self._tensors:
            del shapes["output"]

        def place(layer: int | None, role: str) -> str:
            if layer is None:
                return _MODULES[role]
            module = f"blk.{layer}.{_MODULES[role]}" + ("_exps" if len(shapes[f"{layer}.{role}"]) == 3 else "")
            if f"{module}.weight" in self._tensors:
                return module
            fused = f"blk.{layer}." + ("attn_qkv" if role in QKV else "ffn_up" if role == "gate" else "")
            return fused if f"{fused}.weight" in self._tensors else module

        biases = {f"{name}.bias": shape[:1] for name, shape in shapes.items() if not name.endswith(".bias")}
        shapes |= {name: shape for name, shape in biases.items() if stored_name(name, place) in self._tensors}
        places = {name: stored_name(name, place) for name in shapes}
        return without_repeated_output(gather(self._tensors, shapes, places, self._origin))
