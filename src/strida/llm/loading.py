"""From a name or a path to a language model. While the cache has its plans, the weights' files are never read."""

from __future__ import annotations

import os
from typing import Literal, Unpack

import numpy as np

from strida.api import Options, model_of
from strida.errors import InputError
from strida.formats.files import Recipe, version_of
from strida.ir.graph import Graph
from strida.llm.checkpoint import open_checkpoint
from strida.llm.exports.files import Export
from strida.llm.model import LanguageModel
from strida.llm.sequence import Decoder
from strida.llm.text.assets import Assets
from strida.runtime.devices import GPUS, Runtime


def load(
    source: str | os.PathLike[str],
    weights: Literal["int8", "int4"] | None = None,
    context: int | None = None,
    *,
    cache: Literal["float16", "float32"] = "float16",
    **options: Unpack[Options],
) -> LanguageModel:
    """Opens a Hugging Face folder or name, or a GGUF or ONNX file. It is compiled when it first runs.

    `weights` quantises them, `context` shortens the model's own, and `cache` is the type of the keys and values. The
    other options are those of `strida.load`, but `precision` is "int8" unless given.
    """
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"load takes a path or a name on the hub, not a {type(source).__name__}")
    if weights not in (None, "int8", "int4"):
        raise InputError(f'weights must be "int8", "int4" or None, not {weights!r}')
    if cache not in ("float16", "float32"):
        raise InputError(f'cache must be "float16" or "float32", not {cache!r}')
    if "outputs" in options:
        raise InputError("a language model gives only its logits, so it takes no outputs")
    checkpoint = open_checkpoint(source, context)
    options = Options(precision="int8") | options
    if isinstance(checkpoint, Export):
        if weights:
            raise InputError(
                f"weights={weights!r} is for safetensors and GGUF files; an ONNX model runs as it is stored"
            )
        model = model_of(checkpoint.recipe(np.dtype(cache)), options)
        decoder = Decoder(model, checkpoint.context, checkpoint.vocabulary)
        return LanguageModel(decoder, Assets.from_folder(checkpoint.folder))
    settings = checkpoint.architecture
    on_gpu = (options.get("runtime") or Runtime(options.get("device", "cpu"))).device in GPUS

    def describe() -> bytes:
        return repr((settings.layers, weights, cache, on_gpu, list(map(version_of, checkpoint.files)))).encode()

    def build() -> Graph:
        from strida.llm.decoder import decoder_graph
        from strida.llm.proposing import with_proposals
        from strida.llm.quantization import quantized

        stored = checkpoint.weights()
        graph = decoder_graph(settings, quantized(stored, weights) if weights else stored, np.dtype(cache))
        return with_proposals(graph) if on_gpu else graph

    model = model_of(Recipe(checkpoint.files[0], describe, build), options)
    assets = Assets.from_folder(checkpoint.folder) if checkpoint.folder else Assets.from_gguf(checkpoint.metadata)
    return LanguageModel(Decoder(model, settings.context, settings.vocabulary), assets)
