"""Makes a model smaller or faster by storing it in integers, and measures what that does to its outputs."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from strida import formats
from strida.api import model_of
from strida.errors import InputError, UnsupportedError
from strida.formats.files import ModelFile
from strida.tools.quantization.activations import quantize_activations
from strida.tools.quantization.editor import Editor
from strida.tools.quantization.folding import fold_into_layers, fold_rearranged_weights
from strida.tools.quantization.report import OutputChange, QuantizationReport, measure_changes
from strida.tools.quantization.weights import compress_weights
from strida.tools.samples import make_inputs

__all__ = ["OutputChange", "QuantizationReport", "quantize"]

Samples = Iterable[Mapping[str, Any]]


def quantize(
    source: str | os.PathLike[str] | bytes,
    destination: str | os.PathLike[str],
    *,
    bits: int = 8,
    calibration: Samples | None = None,
    samples: Samples | None = None,
) -> QuantizationReport:
    """Writes `source` to `destination` as standard ONNX, with weights of 8 or 4 `bits`.

    With `calibration`, a list of typical inputs such as `Model.run` takes, activations become 8-bit too.
    The outputs are compared on `samples`; failing those on `calibration`, and failing that on made-up inputs.
    """
    if bits not in (4, 8):
        raise InputError(f"weights can have 8 or 4 bits, not {bits!r}")
    if calibration is not None and bits != 8:
        raise InputError("calibration makes a full int8 model, so it does not go with 4 bits")
    calibration, samples = _as_list("calibration", calibration), _as_list("samples", samples)
    file = ModelFile.open(source)
    if file.path and (target := Path(destination).expanduser()).exists() and target.samefile(file.path):
        raise InputError(f"{destination} is the model itself; quantising loses precision, so write it to a new file")
    original = model_of(formats.read(file), {})

    editor = Editor(original._compiled.graph)
    fold_rearranged_weights(editor)
    integer_layers = 0
    if calibration:
        fold_into_layers(editor)
        integer_layers = quantize_activations(editor, calibration)
    compress_weights(editor, bits)
    if not editor.compressed:
        raise UnsupportedError(f"{file.name} has no float32 weights to quantise; it may be quantised already")
    quantized = model_of(editor.finished(), {})
    changes = measure_changes(original, quantized, samples or calibration or [make_inputs(original)])
    quantized.reset_state()
    quantized.save(destination)  # last, so that a sample which does not fit leaves no file behind

    written = ModelFile.open(destination)
    formats.read(written)  # finds its weights file, if it has one
    return QuantizationReport(
        original_bytes=_size(file),
        quantized_bytes=_size(written),
        weights=len(editor.compressed),
        integer_layers=integer_layers,
        measured_on="samples" if samples else "calibration" if calibration else "made-up inputs",
        outputs=changes,
    )


def _as_list(role: str, inputs: Samples | None) -> list[Mapping[str, Any]]:
    if inputs is None:
        return []
    listed = list(inputs)
    if not listed or not all(isinstance(feeds, Mapping) for feeds in listed):
        raise InputError(f"{role} must be a list of one or more dicts from input names to arrays")
    return listed


def _size(file: ModelFile) -> int:
    """The bytes of a model that has been read, with those of the files that it names."""
    return len(file.data) + sum(map(len, file.neighbours.values()))
