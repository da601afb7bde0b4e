"""Opens each model that is to be served, and tells which kind it is."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TypeAlias

from strida import llm
from strida.api import Options, load
from strida.errors import InputError, ModelError
from strida.formats import hub
from strida.formats.sources import is_language_model
from strida.runtime.model import Model
from strida.serve.encoders import ENCODERS, SETTINGS, EncoderService, settings_in
from strida.serve.generating import TextService
from strida.serve.graphs import GraphService
from strida.serve.limits import Limits
from strida.serve.service import Service

Source: TypeAlias = str | os.PathLike[str] | Model | llm.LanguageModel


def service_for(
    name: str, source: Source, limits: Limits, sizes: Mapping[str, Collection[int]], is_batched: bool, options: Options
) -> Service:
    if not isinstance(source, str | os.PathLike | Model | llm.LanguageModel):
        raise InputError(f"{name} must be a path, an address or a loaded model, not a {type(source).__name__}")
    if isinstance(source, str | os.PathLike):
        if encoder := find_encoder(source := os.fspath(source)):
            return EncoderService(name, limits, *encoder, **options)
        source = llm.load(source, **options) if is_language_model(source) else load(source, **options)
    if isinstance(source, Model):
        return GraphService(name, limits, source, sizes, is_batched)
    return TextService(name, limits, source)


def find_encoder(source: str) -> tuple[Path, Path] | None:
    """The folder with its tokenizer, and its ONNX file. That is an encoder unless the folder is of a generator."""
    file, path = None, Path(source).expanduser()
    if source.startswith(hub.SCHEME):
        if source.removeprefix(hub.SCHEME).rstrip("/").count("/") != 1:
            return None
        path, _ = hub.download_folder(source, SETTINGS)
        generates = any(
            "CausalLM" in x or "LMHead" in x for x in settings_in(path / "config.json").get("architectures", ())
        )
        if generates and not (path / "modules.json").exists():
            return None
        hub.download_folder(source, [f"{name}*" for name in ENCODERS])
    elif path.suffix == ".onnx":
        file, path = path, path.parent.parent if path.parent.name == "onnx" else path.parent
    if not (path / "tokenizer.json").is_file():
        return None
    file = file or next((path / name for name in ENCODERS if (path / name).is_file()), None)
    if (path / "modules.json").is_file():
        if file is None:
            raise ModelError(f"{source} has no {' or '.join(ENCODERS)}; export its encoder to ONNX")
        return path, file
    if file is None:
        return None
    model = load(file, device="reference")
    takes_text = "input_ids" in (names := [info.name for info in model.inputs])
    gives_logits = any("logits" in info.name for info in model.outputs)
    return (path, file) if takes_text and not gives_logits and not any("past" in x for x in names) else None
