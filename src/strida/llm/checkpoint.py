"""Finds a language model's files, on disk or on the hub, and opens them."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from strida.errors import ModelError, UnsupportedError
from strida.formats import hub
from strida.formats.weights.gguf import part_names
from strida.llm.architecture import Architecture, Weights
from strida.llm.checkpoints.gguf import GgufFile
from strida.llm.checkpoints.pretrained import CONFIG, INDEX, PretrainedFolder
from strida.llm.exports.files import GENAI_CONFIG, Export, has_settings, model_names

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.gguf)(?<!\.onnx)(@.+|/.+)?")
_SMALL_FILES = (
    CONFIG, INDEX, "generation_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
    GENAI_CONFIG, "chat_template.*", "additional_chat_templates/*",
)  # fmt: skip


class Checkpoint(Protocol):
    """Opening one reads only the settings, which is all that a model with cached plans needs."""

    architecture: Architecture
    files: list[Path]  # that the weights and the settings come from
    folder: Path | None  # with the tokenizer's files, unless the metadata has the tokenizer
    metadata: Mapping[str, Any]

    def weights(self) -> Weights:
        """Views of the files, wherever a view will do."""


def open_checkpoint(source: str | os.PathLike[str], context: int | None = None) -> Checkpoint | Export:
    """Opens a folder, a GGUF or ONNX file, or any of them on the hub. `context` shortens the model's own."""
    path = Path(source).expanduser()
    if isinstance(source, str) and not os.path.exists(path):
        if source.startswith(hub.SCHEME):
            return _from_hub(source, context)
        if _HUB_NAME.fullmatch(source):
            return _from_hub(hub.SCHEME + source, context)
    if not path.is_dir():
        if path.suffix == ".safetensors" or path.name in (CONFIG, GENAI_CONFIG):
            raise ModelError(f"{path} is only a part of a model; give its folder")
        return Export(path, context) if path.suffix.lower() == ".onnx" else GgufFile(path, context)
    if not has_settings(path):
        raise ModelError(f"{path} has no {CONFIG}; give a folder as transformers saves it, or a GGUF or ONNX file")
    return _from_folder(path, context, lambda name: None, lambda name: None)


def _from_folder(
    folder: Path, context: int | None, fetch: Callable[[str], object], fetch_export: Callable[[str], object]
) -> Checkpoint | Export:
    """Safetensors come first. An export stands in where there are none, or their family is unknown."""
    try:
        if (folder / GENAI_CONFIG).exists():
            raise ModelError(f"{folder} lacks {model_names(folder)[0]}, which {GENAI_CONFIG} names")
        checkpoint = PretrainedFolder(folder, context)  # refuses what it cannot run before any weights are fetched
        for path in checkpoint.files:
            fetch(path.name)
        checkpoint.check_files()
    except (ModelError, UnsupportedError):
        for name in model_names(folder):
            fetch_export(name)
            if (folder / name).is_file():
                return Export(folder / name, context, _beside(name, fetch))
        raise
    return checkpoint


def _beside(name: str, fetch: Callable[[str], object]) -> Callable[[str], object]:
    return lambda neighbour: fetch(posixpath.join(posixpath.dirname(name), neighbour))


def _from_hub(address: str, context: int | None) -> Checkpoint | Export:
    if address.endswith((".gguf", ".onnx")):
        path, fetch = hub.download(address)
        if address.endswith(".gguf"):
            for name in part_names(path.name):
                fetch(name)
            return GgufFile(path, context)
        folder_address = posixpath.dirname(address)
        hub.download_folder(folder_address, [*_SMALL_FILES, f"{path.name}*"])
        if not has_settings(path.parent) and path.parents[1].name != "snapshots":
            hub.download_folder(posixpath.dirname(folder_address), _SMALL_FILES)
        return Export(path, context, fetch)
    folder, fetch = hub.download_folder(address, _SMALL_FILES)
    if not has_settings(folder):
        raise ModelError(f"{address} has no {CONFIG}; for a GGUF or ONNX model, add the file's name to the address")
    return _from_folder(folder, context, fetch, lambda name: hub.download_folder(address, [f"{name}*"]))
