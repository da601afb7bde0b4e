"""A folder as transformers saves it: config.json and safetensors files."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from strida.errors import ModelError
from strida.formats.files import ModelFile
from strida.formats.weights import safetensors
from strida.formats.weights.stored import parsing
from strida.llm.architecture import Weight, Weights
from strida.llm.checkpoints.config import architecture_of, shapes_of
from strida.llm.checkpoints.families import FAMILIES, Family
from strida.llm.checkpoints.settings import Settings
from strida.llm.checkpoints.tensors import EXPERT, gather, stored_name, without_repeated_output

CONFIG, SINGLE_FILE, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"

_TEXT_PARTS = {"gemma3": "gemma3_text"}  # of models that take pictures too
# They change what a model computes, so they are refused where a family has no default for them. Most other keys
# describe training or tokens, or are some tool's notes.
_FEATURES = (
    "add_cross_attention", "alibi", "attention_bias", "attn_logit_softcapping", "final_logit_softcapping",
    "layer_types", "mlp_bias", "num_experts", "num_local_experts", "per_layer_config", "quantization",
    "quantization_config", "query_pre_attn_scalar", "rope_interleaved", "scale_attn_by_inverse_layer_idx",
    "sliding_window", "use_bidirectional_attention",
)  # fmt: skip
_PREFIXES = re.compile(r"^((model|language_model|transformer)\.)+")
# Tables that older versions saved though they follow from the settings, and the parts that see pictures.
_NOT_WEIGHTS = re.compile(r".*\.(rotary_emb\.inv_freq|attn\.(masked_)?bias)|(vision_tower|multi_modal_projector)\..*")


def read_json(path: Path) -> Settings:
    with parsing(path):
        return Settings({**json.loads(ModelFile.open(path).data[:])}, str(path))


def weight_files(folder: Path) -> list[str]:
    """Their names, whether or not they are there yet."""
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX).exists():
        return [SINGLE_FILE]
    index = read_json(folder / INDEX)
    names = index.table("weight_map").values()
    if not names or not all(isinstance(name, str) and re.fullmatch(r"\w[\w.\- ]*", name) for name in names):
        index.invalid("weight_map", "a table of files in the same folder")
    return sorted(set(names))


def _family_and_config(path: Path) -> tuple[Family, Settings]:
    whole = read_json(path)
    name, values = whole.choice("model_type", [*FAMILIES, *_TEXT_PARTS]), dict(whole.values)
    if name in _TEXT_PARTS:
        name, values = _TEXT_PARTS[name], values | whole.table("text_config")
    family = FAMILIES[name]
    values = {**family.defaults, **values}
    for own, common in family.spellings.items():
        if (value := values.pop(own, None)) is not None:
            values[common] = value
    config = Settings(values, str(path))
    config.refuse_unread([key for key in _FEATURES if key not in family.defaults])
    return family, config


class PretrainedFolder:
    def __init__(self, folder: Path, context: int | None) -> None:
        self.folder: Path | None = folder
        self.metadata: Mapping[str, Any] = {}
        self._origin = str(folder)
        self._family, self._config = _family_and_config(folder / CONFIG)
        self.architecture = architecture_of(self._family, self._config, context)
        self._parts = [folder / name for name in weight_files(folder)]
        self.files = [folder / CONFIG, *self._parts]

    def check_files(self) -> None:
        for path in self._parts:
            if not path.exists():
                raise ModelError(
                    f"{self._origin} lacks {path.name}; only weights in safetensors or ONNX files are read"
                )

    def weights(self) -> Weights:
        family, shapes = self._family, shapes_of(self._family, self._config, self.architecture)
        found = {_PREFIXES.sub("", name): each for path in self._parts for name, each in safetensors.read(path).items()}
        tensors = {
            f"{name}.weight" if name.endswith("_proj") else name: each  # as those of fused experts lack it
            for name, each in found.items()
            if not _NOT_WEIGHTS.fullmatch(name)
        }
        if self._config.get("tie_word_embeddings") and "lm_head.weight" not in tensors:
            del shapes["output"]

        def place(layer: int | None, role: str) -> str:
            if layer is None:
                return family.model.get(role, "lm_head")
            prefix = f"{family.layer_prefix}.{layer}"
            if len(shapes[f"{layer}.{role}"]) < 3:
                return f"{prefix}.{'mlp.gate' if role == 'router' else family.layer[role]}"
            fused = f"{prefix}.mlp.experts.{'down' if role == 'down' else 'gate_up'}_proj"
            return fused if f"{fused}.weight" in tensors else f"{prefix}.mlp.experts.{EXPERT}.{role}_proj"

        def is_transposed(name: str) -> bool:
            return family.transposed and name.startswith(f"{family.layer_prefix}.")

        weights = gather(
            tensors, shapes, {name: stored_name(name, place) for name in shapes}, self._origin, is_transposed
        )
        if family.centred_norms:
            norms = [name for name in weights if name.endswith("norm")]
            weights |= {name: Weight(weights[name].data.astype(np.float32) + 1) for name in norms}
        return without_repeated_output(weights)
