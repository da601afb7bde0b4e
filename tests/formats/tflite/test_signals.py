"""Audio features and complex numbers, against LiteRT."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import strida
from tests.formats.tflite import oracles
from tests.formats.tflite.builder import ModelBuilder, options
from tests.formats.tflite.cases import OPEN, Case, each, f32, fed, positive


def spectrogram(x, window, stride, squared):
    settings = {"window_size": window, "stride": stride, "magnitude_squared": squared}
    return Case("AudioSpectrogram", [x], flexbuffers.Dumps(settings))


def mfcc(x, rate, low, high, bands, count):
    limits = {"lower_frequency_limit": low, "upper_frequency_limit": high}
    counts = {"filterbank_channel_count": bands, "dct_coefficient_count": count}
    return Case("Mfcc", [x, rate], flexbuffers.Dumps(limits | counts))


@each(
    [
        spectrogram(f32(100, 2), 20, 7, squared=True),
        spectrogram(f32(1500, 1), 640, 320, squared=False),
        spectrogram(f32(OPEN, 3), 5, 2, squared=False),  # the first run is too short for a frame
        mfcc(positive(2, OPEN, 257), 16000, 20, 4000, 40, 13),
        mfcc(positive(1, 3, 33), fed([8000]), 310.7, 3900.0, 30, 30),  # some bands are too narrow for any bin
        mfcc(positive(1, 3, 65), fed(12800), 150, 6400, 8, 1),  # both limits lie on a border
    ]
)
def test_audio(case):
    case.check()


def numbers(*shape, seed=0, dtype="complex64"):
    return (np.random.default_rng(seed).normal(size=(*shape, 2)) @ [1, 1j]).astype(dtype)


def as_pairs(x):
    return np.stack([x.real, x.imag], -1) if x.dtype.kind == "c" else x


def check_complex(name, operands, settings=None, out=("complex64",), expected=None):
    """Arrays are inputs and lists are constants. NumPy gives the `expected` where LiteRT has no complex kernel."""
    model, feeds = ModelBuilder(), [x for x in operands if isinstance(x, np.ndarray)]
    main = model.main
    inputs = [main.input(x.shape, x.dtype) if isinstance(x, np.ndarray) else main.constant(x) for x in operands]
    outputs = [main.tensor((), dtype) for dtype in out]
    main.operator(name, inputs, outputs, settings)
    main.returns(*outputs)
    expected = expected or oracles.litert(model.to_bytes(), [feeds])[0]
    for output, result in zip(outputs, expected, strict=True):
        main.resize(output, result.shape)
    oracles.check(model.to_bytes(), [list(map(as_pairs, feeds))], [list(map(as_pairs, expected))])


Z, W = numbers(2, 3, 4), numbers(2, 3, 4, seed=1)
MASK = Z.real > 0
ELLIPSIS_THEN_INDEX = options("StridedSlice", ellipsisMask=1, shrinkAxisMask=2)

MOVEMENTS = [
    ("TRANSPOSE", [Z, [-1, 0, 1]], None, [Z.transpose(2, 0, 1)]),
    ("SLICE", [Z, [0, 1, 1], [-1, 2, 2]], None, [Z[:, 1:, 1:3]]),
    ("STRIDED_SLICE", [Z, [0, -2], [0, -1], [1, 1]], ELLIPSIS_THEN_INDEX, [Z[..., -2]]),
    ("CONCATENATION", [Z, W], options("Concatenation", axis=-1), [np.concatenate([Z, W], -1)]),
    ("PACK", [Z, W], options("Pack", valuesCount=2, axis=-1), [np.stack([Z, W], -1)]),
    ("SPLIT", [-1, Z], options("Split", numSplits=2), np.split(Z, 2, -1)),
    ("GATHER", [Z, [3, 0]], options("Gather", axis=-1), [Z[..., [3, 0]]]),
    ("PAD", [Z, [[0, 0], [1, 0], [0, 2]]], None, [np.pad(Z, [[0, 0], [1, 0], [0, 2]])]),
    ("REVERSE_V2", [Z, [-1]], None, [Z[..., ::-1]]),
    ("TILE", [Z, [1, 2, 2]], None, [np.tile(Z, [1, 2, 2])]),
    ("SELECT_V2", [MASK, Z, W], None, [np.where(MASK, Z, W)]),
    ("SUB", [Z, np.complex64(1 - 2j)], options("Sub"), [Z - (1 - 2j)]),
    ("SUM", [Z, [-1]], options("Reducer"), [Z.sum(-1)]),
]


@pytest.mark.parametrize(("name", "operands", "settings", "expected"), MOVEMENTS, ids=[row[0] for row in MOVEMENTS])
def test_complex_numbers_move_as_in_numpy(name, operands, settings, expected):
    check_complex(name, operands, settings, ["complex64"] * len(expected), expected)


@pytest.mark.parametrize(
    ("name", "operands", "settings", "out"),
    [
        ("CAST", [Z], None, "float32"),
        ("CAST", [Z * 9], None, "int32"),
        ("CAST", [np.int32([[1, -2]])], None, "complex64"),
        ("MUL", [Z, W[0, :, :1]], options("Mul"), "complex64"),
        ("SHAPE", [Z], options("Shape", outType=2), "int32"),
        ("EXPAND_DIMS", [Z, -1], None, "complex64"),
        ("IMAG", [numbers(5, dtype="complex128")], None, "float64"),
        ("COMPLEX_ABS", [numbers(5, dtype="complex128")], None, "float64"),
        ("RFFT2D", [Z.real.copy(), np.int32([4, 2])], None, "complex64"),
    ],
)
def test_complex_arithmetic(name, operands, settings, out):
    check_complex(name, operands, settings, [out])


def test_an_operator_without_a_complex_form_is_named():
    model = ModelBuilder()
    model.main.returns(model.main.apply("EXP", [model.main.input((2,), "complex64")], None, (2,), "complex64"))
    with pytest.raises(strida.UnsupportedError, match="EXP on complex numbers"):
        strida.load(model.to_bytes())
