"""Finds a language model's files, on disk or on the hub, and opens them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from strida.errors import ModelError
from strida.formats import hub
from strida.formats.weights.gguf import part_names
from strida.llm.architecture import Architecture, Weights
from strida.llm.checkpoints.gguf import GgufFile
from strida.llm.checkpoints.pretrained import CONFIG, INDEX, PretrainedFolder

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.gguf)(?<!\.onnx)(@.+|/.+)?")
_SMALL_FILES = (
    CONFIG, INDEX, "generation_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
    "chat_template.*", "additional_chat_templates/*",
)  # fmt: skip


class Checkpoint(Protocol):
    """Opening one reads only the settings, which is all that a model with cached plans needs."""

    architecture: Architecture
    files: list[Path]  # that the weights and the settings come from
    folder: Path | None  # with the tokenizer's files, unless the metadata has the tokenizer
    metadata: Mapping[str, Any]

    def weights(self) -> Weights:
        """Views of the files, wherever a view will do."""


def open_checkpoint(source: str | os.PathLike[str], context: int | None = None) -> Checkpoint:
    """Opens a folder, a GGUF file, or either on the hub. `context` shortens the model's own."""
    path = Path(source).expanduser()
    if isinstance(source, str) and not os.path.exists(path):
        if source.startswith(hub.SCHEME):
            return _from_hub(source, context)
        if _HUB_NAME.fullmatch(source):
            return _from_hub(hub.SCHEME + source, context)
    if not path.is_dir():
        if path.suffix == ".safetensors" or path.name == CONFIG:
            raise ModelError(f"{path} is only a part of a model; give its folder")
        return GgufFile(path, context)
    if not (path / CONFIG).exists():
        raise ModelError(f"{path} has no {CONFIG}; give a folder as transformers saves it, or a GGUF file")
    checkpoint = PretrainedFolder(path, context)
    checkpoint.check_files()
    return checkpoint


def _from_hub(address: str, context: int | None) -> Checkpoint:
    if address.endswith(".gguf"):
        path, fetch = hub.download(address)
        for name in part_names(path.name):
            fetch(name)
        return GgufFile(path, context)
    folder, fetch = hub.download_folder(address, _SMALL_FILES)
    if not (folder / CONFIG).exists():
        raise ModelError(f"{address} has no {CONFIG}; for a GGUF model, add the file's name to the address")
    checkpoint = PretrainedFolder(folder, context)  # refuses what it cannot run before any weights are fetched
    for path in checkpoint.files:
        fetch(path.name)
    return checkpoint
