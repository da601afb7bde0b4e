"""Makes a model smaller or faster by storing it in integers, and measures what that does to its outputs."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from strida import formats
from strida.api import model_of
from strida.errors import InputError, UnsupportedError
from strida.formats.files import ModelFile
from strida.runtime.inputs import checked_shapes
from strida.runtime.model import session_of
from strida.tools.progress import counted, logger
from strida.tools.quantization.activations import quantize_activations
from strida.tools.quantization.editor import Editor
from strida.tools.quantization.exclusion import exclude_layers
from strida.tools.quantization.folding import fold_into_layers, fold_rearranged_weights
from strida.tools.quantization.report import OutputChange, QuantizationReport, measure_changes
from strida.tools.quantization.sensitivity import tolerant_weights
from strida.tools.quantization.weights import compress_weights, find_weights, value_count
from strida.tools.samples import make_inputs

__all__ = ["OutputChange", "QuantizationReport", "quantize"]

Samples = Iterable[Mapping[str, Any]]

_MADE_UP = 4


def quantize(
    source: str | os.PathLike[str] | bytes,
    destination: str | os.PathLike[str],
    *,
    bits: int = 8,
    calibration: Samples | None = None,
    samples: Samples | None = None,
    exclude: str | Iterable[str] = (),
    mixed: bool = True,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
) -> QuantizationReport:
    """Writes `source` to `destination` as standard ONNX, with weights of 8 or 4 `bits`.

    With `calibration`, a list of typical inputs such as `Model.run` takes, activations become 8-bit too.
    The outputs are compared on `samples`; failing those on `calibration`, and failing that on made-up inputs.
    Layers that match a name or pattern in `exclude` stay in floats. Unless `mixed` is false, those that 4 bits
    would harm most keep 8. A model that comes out damaged is still written, with a warning. `shapes` is as in `load`.
    """
    if bits not in (4, 8):
        raise InputError(f"weights can have 8 or 4 bits, not {bits!r}")
    if calibration is not None and bits != 8:
        raise InputError("calibration makes a full int8 model, so it does not go with 4 bits")
    calibration, samples = _as_list("calibration", calibration), _as_list("samples", samples)
    file = ModelFile.open(source)
    if file.path and (target := Path(destination).expanduser()).exists() and target.samefile(file.path):
        raise InputError(f"{destination} is the model itself; quantising loses precision, so write it to a new file")
    opened = checked_shapes(shapes or {})
    original = model_of(formats.read(file, shapes=opened), {}, shapes=opened)
    measured = samples or calibration or [make_inputs(original, seed=seed) for seed in range(_MADE_UP)]
    original.clone().run(measured[0])  # a sample that does not fit is reported at once, in the model's own terms

    editor = Editor(session_of(original).compiled.graph)
    exclude_layers(editor, [exclude] if isinstance(exclude, str) else exclude)
    fold_rearranged_weights(editor)
    integer_layers = 0
    if calibration:
        fold_into_layers(editor)
        integer_layers = quantize_activations(editor, calibration)
    weights = find_weights(editor)
    candidates = [weight for weight in weights if bits == 4 and weight.fits_blocks]
    four_bits = set(tolerant_weights(editor, candidates, measured) if mixed else candidates)
    kept = [weight.layer.known_as for weight in candidates if weight not in four_bits]
    compress_weights(
        editor, counted("Quantising weights", weights), {x: 4 if x in four_bits else 8 for x in candidates}
    )
    if not editor.compressed:
        cause = "all are excluded" if editor.excluded else "it may be quantised already"
        raise UnsupportedError(f"{file.name} has no float weights to quantise; {cause}")
    quantized = model_of(editor.finished(), {})
    changes = measure_changes(original, quantized, measured)
    quantized.reset_state()
    logger.info("Writing %s", destination)
    quantized.save(destination)  # last, so that a sample which does not fit leaves no file behind

    written = ModelFile.open(destination)
    formats.read(written)  # finds its weights file, if it has one
    report = QuantizationReport(
        original_bytes=_size(file),
        quantized_bytes=_size(written),
        weights=len(editor.compressed),
        integer_layers=integer_layers,
        measured_on="samples" if samples else "calibration" if calibration else "made-up inputs",
        outputs=changes,
        samples=len(measured),
        four_bit_share=value_count(four_bits) / max(value_count(x for x in weights if not x.lookups), 1),
        kept_at_8_bits=kept,
    )
    report = replace(report, warnings=list(_warnings(report, bits, bool(calibration))))
    for warning in report.warnings:
        warnings.warn(warning, stacklevel=2)
    return report


def _warnings(report: QuantizationReport, bits: int, calibrated: bool) -> Iterator[str]:
    made_up = report.measured_on == "made-up inputs"
    if damaged := [change for change in report.outputs if change.damaged]:
        remedy = "use 8 bits" if bits == 4 else "quantise only the weights" if calibrated else "keep the original"
        advice = f"{'give real samples, ' if made_up else ''}exclude layers, or {remedy}"
        yield f"the quantised model is damaged ({damaged[0]}); {advice}"
    elif made_up and bits == 4:
        yield "4 bits were judged on made-up inputs only, which can hide damage; give real samples"
    if calibrated and not report.integer_layers:
        yield "only the weights were quantised, as full int8 needs layers that compute in float32"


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
