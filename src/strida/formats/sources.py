"""Tells the sources of language models from those of graphs, by their names and the files beside them."""

from pathlib import Path

from strida.formats.hub import SCHEME


def is_language_model(source: str) -> bool:
    """A GGUF file, a whole repository, or a folder as transformers writes it. An ONNX file could be either."""
    from strida.formats.nnpackage import MANIFEST

    if source.startswith(SCHEME) and source.removeprefix(SCHEME).rstrip("/").count("/") == 1:
        return True
    path = Path(source).expanduser()
    configured = any((path / name).is_file() for name in ("config.json", "genai_config.json"))
    return path.suffix.lower() == ".gguf" or (configured and not (path / MANIFEST).exists())
