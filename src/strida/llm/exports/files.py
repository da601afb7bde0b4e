"""An export's files and settings. Opening one does not read the model, which one with cached plans never needs."""

from __future__ import annotations

import glob
from collections.abc import Callable
from pathlib import Path

from strida import formats
from strida.errors import InputError, ModelError
from strida.formats.files import ModelFile, Recipe, version_of
from strida.ir.dtypes import DType
from strida.ir.graph import Graph
from strida.llm.checkpoints.pretrained import CONFIG, read_json
from strida.llm.checkpoints.settings import Settings

GENAI_CONFIG = "genai_config.json"
_USUAL_NAMES = ("model.onnx", "decoder_model_merged.onnx", "decoder_with_past_model.onnx")
_CONTEXTS = ("context_length", "max_position_embeddings", "n_positions")


def model_names(folder: Path) -> list[str]:
    """What the model in this folder may be called, the likeliest first."""
    if not (folder / GENAI_CONFIG).exists():
        return [f"{below}{name}" for below in ("", "onnx/") for name in _USUAL_NAMES]
    settings = _settings(folder)
    name = settings.get("filename")
    if not isinstance(name, str) or Path(name).name != name:
        settings.invalid("filename", "the name of a file in the same folder")
    return [name]


def has_settings(folder: Path) -> bool:
    return any((folder / name).exists() for name in (GENAI_CONFIG, CONFIG))


def _settings(folder: Path) -> Settings:
    if not (folder / GENAI_CONFIG).exists():
        config = read_json(folder / CONFIG)
        return Settings({**config.values, **config.table("text_config")}, config.origin)
    config = read_json(folder / GENAI_CONFIG)
    model = Settings(config.table("model"), config.origin)
    return Settings({**model.values, **model.table("decoder")}, config.origin)


class Export:
    """`fetch` makes sure that a file beside the model is on disk."""

    def __init__(self, path: Path, context: int | None, fetch: Callable[[str], object] | None = None) -> None:
        if not path.is_file():
            raise ModelError(f"cannot read {path}: there is no such file")
        self.path, self._fetch = path, fetch
        folder = next(filter(has_settings, path.absolute().parents[:2]), None)  # the hub's exports are in onnx/
        if folder is None:
            raise ModelError(f"{path} has no {CONFIG} or {GENAI_CONFIG} beside it, or in the folder above")
        self.folder, settings = folder, _settings(folder)
        longest = settings.count(next(filter(settings.get, _CONTEXTS), _CONTEXTS[1]))
        if context is not None and (type(context) is not int or not 0 < context <= longest):
            raise InputError(f"context is {context!r}, but this model takes from 1 to {longest} tokens")
        self.context, self.vocabulary = context or longest, settings.count("vocab_size")
        self._head_size = settings.count("head_size") if settings.get("head_size") else None

    def recipe(self, cache_type: DType) -> Recipe:
        own = sorted(self.path.parent.glob(f"{glob.escape(self.path.name)}*"))  # with model.onnx_data and the like

        def describe() -> bytes:
            settings = self.context, self.vocabulary, self._head_size, cache_type
            return repr((settings, list(map(version_of, own)))).encode()

        def build() -> Graph:
            from strida.llm.exports.decoder import ExportedDecoder
            from strida.llm.exports.rewriting import step_graph

            file = ModelFile.open(self.path)
            file.fetch = self._fetch
            decoder = ExportedDecoder(formats.read(file), str(self.path), self._head_size)
            for name in file.neighbours.keys() - {path.name for path in own}:
                recipe.neighbour(name)  # the cache will know it by its content
            return step_graph(decoder, self.context, self.vocabulary, cache_type)

        recipe = Recipe(self.path, describe, build)
        recipe.fetch = self._fetch
        return recipe
