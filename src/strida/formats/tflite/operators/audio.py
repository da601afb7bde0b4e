"""The spectrogram and the cepstrum with which TensorFlow's speech models begin."""

from __future__ import annotations

import math

import numpy as np
from flatbuffers import flexbuffers

from strida.errors import ModelError
from strida.formats.tflite.frames import frames
from strida.formats.tflite.op import Op, ints
from strida.formats.tflite.rules import translates
from strida.ir.dtypes import FLOAT32, FLOAT64, INT64
from strida.limits import check_fits_in_memory

_MEL_KNEE = 700.0  # hertz; mels are proportional to log(knee + hertz)
_QUIETEST = np.array(1e-12, FLOAT32)  # keeps the logarithm of silence finite


@translates("AudioSpectrogram")
def spectrogram(op: Op) -> str:
    """From [samples, channels] to [channels, frames, bins]. Each frame is filled up to a power of two."""
    options = flexbuffers.Loads(op.options)
    length = options["window_size"]
    cut = frames(op, op.transpose(op.stored(0), 1, 0), 1, length, options["stride"])
    windowed = op.node("Mul", cut, op.node("HannWindow", np.array(length, INT64)))
    points = 1 << (length - 1).bit_length()
    rows = op.reshape(windowed, -1, length, 1)
    spectrum = op.node("DFT", rows, np.array(points, INT64), np.array(1, INT64), onesided=1)
    norm = "ReduceSumSquare" if options.get("magnitude_squared") else "ReduceL2"
    return op.reshape(op.node(norm, spectrum, ints(-1), keepdims=0), op.sizes(cut, 0, 2), points // 2 + 1)


@translates("Mfcc")
def cepstrum(op: Op) -> str:
    """The cosine transform of the logarithms of a power spectrogram's mel bands."""
    options = flexbuffers.Loads(op.options)
    bands, count = options["filterbank_channel_count"], options["dct_coefficient_count"]
    low, high = (int(options[f"{end}_frequency_limit"]) for end in ("lower", "upper"))  # LiteRT drops the fractions
    if not (0 < count <= bands and 0 <= low < high):
        raise ModelError(f"{op.label} cannot make {count} coefficients of {bands} bands from {low} to {high} Hz")
    check_fits_in_memory(op.output.name, (bands, count), FLOAT64)
    energies = op.node("MatMul", op.node("Sqrt", op.stored(0)), _mel_bands(op, bands, low, high))
    cosines = np.cos(np.outer(np.arange(bands) + 0.5, np.arange(count)) * math.pi / bands) * math.sqrt(2 / bands)
    return op.node("MatMul", op.node("Log", op.node("Max", energies, _QUIETEST)), cosines.astype(FLOAT32))


def _mel_bands(op: Op, bands: int, low: float, high: float) -> str:
    """[bins, bands] of triangles that are evenly spaced in mels. They are nodes, as the sample rate may be an input."""
    count, rate = op.size(op.stored(0), -1), op.cast(op.reshape(op.stored(1)), FLOAT64)
    bin_width = op.node("Div", rate, op.cast(op.node("Mul", op.node("Sub", count, ints(1)), ints(2)), FLOAT64))
    bins = op.cast(op.reshape(op.count_to(count), -1, 1), FLOAT64)
    hertz = op.node("Mul", bins, bin_width)
    mels = op.node("Log", op.node("Div", op.node("Add", hertz, np.array(_MEL_KNEE)), np.array(_MEL_KNEE + low)))
    spacing = math.log((_MEL_KNEE + high) / (_MEL_KNEE + low)) / (bands + 1)
    from_peak = op.node("Abs", op.node("Sub", op.node("Div", mels, np.array(spacing)), np.arange(1.0, bands + 1)))
    triangles = op.node("Max", op.node("Sub", np.array(1.0), from_peak), np.array(0.0))
    # The bin that is nearest to the lower limit is left out, on whichever side it lies.
    used = op.node("Greater", bins, op.node("Add", op.node("Div", np.array(float(low)), bin_width), np.array(0.5)))
    return op.cast(op.node("Where", used, triangles, np.array(0.0)), FLOAT32)
