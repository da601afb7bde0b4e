"""DequantizePacked: the block formats of GGUF files.

Every format gives a block small integer codes, a scale for each run of codes, and sometimes a minimum for each
run. The formats that index large codebooks (IQ1, IQ2 and IQ3) are not supported.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from strida.errors import ModelError, UnsupportedError
from strida.ir import build, guards
from strida.ir.dtypes import FLOAT32, INT8, INT64, UINT8, named
from strida.ir.sizes import product
from strida.ir.tensor import Tensor, as_tensor, constant
from strida.ops import narrow
from strida.ops.library.casting import element_type
from strida.ops.library.microsoft.quantized import bit_fields
from strida.ops.registry import operator

_NONLINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


class _Blocks(NamedTuple):
    """Reads the fields of [blocks, bytes]. Every result has a row for each block."""

    data: Tensor

    def bytes(self, start: int, count: int) -> Tensor:
        return self.data.slice(1, start, count)

    def real(self, start: int, width: int = 2) -> Tensor:
        """A little-endian float."""
        parts = [self.bytes(start + place, 1).cast(f"u{width}") << 8 * place for place in range(width)]
        return sum(parts[1:], parts[0]).bitcast(f"f{width}").widen()

    def planes(self, start: int, count: int, bits: int, run: int) -> Tensor:
        """Each `run` bytes give all their lowest fields, then all their next fields, and so on."""
        rows = self.data.shape[0]
        fields = bit_fields(self.bytes(start, count).reshape((rows, count // run, run)), bits)
        return fields.move_axis(3, 2).reshape((rows, count * 8 // bits))


class _Parts(NamedTuple):
    """A value is `(code - zero) * scale + minimum`."""

    codes: Tensor
    scales: Tensor
    zero: int = 0
    minima: Tensor | None = None


def _times(factor: Tensor, counts: Tensor, zero: int = 0) -> Tensor:
    return factor * (counts.cast(INT8) - zero if zero else counts).cast(FLOAT32)


def _looked_up(levels: Sequence[int], codes: Tensor) -> Tensor:
    return build.take(constant(levels, INT8), codes.cast(INT64), 0)


def _five_bits(b: _Blocks, start: int) -> Tensor:
    return b.planes(start + 4, 16, 4, 16) | b.planes(start, 4, 1, 1) << 4


def _q2_k(b: _Blocks) -> _Parts:
    factors = b.bytes(0, 16)
    return _Parts(b.planes(16, 64, 2, 32), _times(b.real(80), factors & 15), minima=-_times(b.real(82), factors >> 4))


def _q3_k(b: _Blocks) -> _Parts:
    factors = b.planes(96, 8, 4, 8) | b.planes(104, 4, 2, 4) << 4
    return _Parts(b.planes(32, 64, 2, 32) | b.planes(0, 32, 1, 32) << 2, _times(b.real(108), factors, 32), 4)


def _with_six_bit_factors(b: _Blocks, codes: Tensor) -> _Parts:
    """Eight scales and eight minima share 12 bytes. The last four of each borrow two bits from the first four."""
    first_scales, first_minima, shared = (b.bytes(start, 4) for start in (4, 8, 12))
    scales, minima = (
        build.concat([first & 63, low | (first >> 6) << 4], 1)
        for first, low in ((first_scales, shared & 15), (first_minima, shared >> 4))
    )
    return _Parts(codes, _times(b.real(0), scales), minima=-_times(b.real(2), minima))


def _q5_k(b: _Blocks) -> _Parts:
    return _with_six_bit_factors(b, b.planes(48, 128, 4, 32) | b.planes(16, 32, 1, 32) << 4)


def _q6_k(b: _Blocks) -> _Parts:
    codes = b.planes(0, 128, 4, 64) | b.planes(128, 64, 2, 32) << 4
    return _Parts(codes, _times(b.real(208), b.bytes(192, 16).bitcast(INT8)), 32)


def _iq4_xs(b: _Blocks) -> _Parts:
    factors = b.planes(4, 4, 4, 1) | b.planes(2, 2, 2, 1) << 4
    return _Parts(_looked_up(_NONLINEAR_LEVELS, b.planes(8, 128, 4, 16)), _times(b.real(0), factors, 32))


def _tq1_0(b: _Blocks) -> _Parts:
    """A byte is a fraction in base 3. Multiplying by 3, with wrap-around, brings the next digit to the front."""
    runs = ((0, 32, 5), (32, 16, 5), (48, 4, 4))
    fractions = [b.bytes(start, count) * 3**digit for start, count, digits in runs for digit in range(digits)]
    return _Parts(((build.concat(fractions, 1).cast(np.uint16) * 3) >> 8).cast(UINT8), b.real(52), 1)


def _mxfp4(b: _Blocks) -> _Parts:
    halved_powers = constant(np.ldexp(0.5, np.arange(256) - 127), FLOAT32)
    scales = build.take(halved_powers, b.bytes(0, 1).cast(INT64), 0)
    return _Parts(_looked_up(_DOUBLED_FLOAT4, b.planes(1, 16, 4, 16)), scales)


def _nvfp4(b: _Blocks) -> _Parts:
    """The scales are float8 without a sign, and NaN counts as 0."""
    scales = narrow.decode((b.bytes(0, 4) & 127).bitcast(named("float8_e4m3fn")))
    return _Parts(_looked_up(_DOUBLED_FLOAT4, b.planes(4, 32, 4, 8)), build.where(scales.eq(scales), scales / 2, 0))


# A block's number of values, its number of bytes, and how to read it.
_FORMATS: dict[str, tuple[int, int, Callable[[_Blocks], _Parts]]] = {
    "gguf:q1_0": (128, 18, lambda b: _Parts(b.planes(2, 16, 1, 1) * 2, b.real(0), 1)),
    "gguf:q2_0": (64, 18, lambda b: _Parts(b.planes(2, 16, 2, 1), b.real(0), 1)),
    "gguf:q4_0": (32, 18, lambda b: _Parts(b.planes(2, 16, 4, 16), b.real(0), 8)),
    "gguf:q4_1": (32, 20, lambda b: _Parts(b.planes(4, 16, 4, 16), b.real(0), minima=b.real(2))),
    "gguf:q5_0": (32, 22, lambda b: _Parts(_five_bits(b, 2), b.real(0), 16)),
    "gguf:q5_1": (32, 24, lambda b: _Parts(_five_bits(b, 4), b.real(0), minima=b.real(2))),
    "gguf:q8_0": (32, 34, lambda b: _Parts(b.bytes(2, 32).bitcast(INT8), b.real(0))),
    "gguf:q8_1": (32, 36, lambda b: _Parts(b.bytes(4, 32).bitcast(INT8), b.real(0))),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, lambda b: _with_six_bit_factors(b, b.planes(16, 128, 4, 32))),
    "gguf:q5_k": (256, 176, _q5_k),
    "gguf:q6_k": (256, 210, _q6_k),
    "gguf:q8_k": (256, 292, lambda b: _Parts(b.bytes(4, 256).bitcast(INT8), b.real(0, 4))),
    "gguf:iq4_nl": (32, 18, lambda b: _Parts(_looked_up(_NONLINEAR_LEVELS, b.planes(2, 16, 4, 16)), b.real(0))),
    "gguf:iq4_xs": (256, 136, _iq4_xs),
    "gguf:tq1_0": (256, 54, _tq1_0),
    "gguf:tq2_0": (256, 66, lambda b: _Parts(b.planes(0, 64, 2, 32), b.real(64), 1)),
    "gguf:mxfp4": (32, 17, _mxfp4),
    "gguf:nvfp4": (64, 36, _nvfp4),
}


def values_in(format: str, size: int) -> int:
    """How many values so many bytes hold."""
    return size // _FORMATS[format][1] * _FORMATS[format][0]


@operator("DequantizePacked")
def dequantize_packed(x: Tensor, *, format: str, shape: Sequence[int], output_dtype: int = 1) -> Tensor:
    if format not in _FORMATS:
        raise UnsupportedError(f'the format "{format}" is not supported; these are: {", ".join(_FORMATS)}')
    values, size, read = _FORMATS[format]
    count = product(shape) // values
    if min(shape) < 0 or shape[-1] % values or x.dtype != UINT8 or not guards.equal(x.size, count * size):
        raise ModelError(f"{x.dtype} {list(x.shape)} does not hold {list(shape)} values in {format}")
    codes, scales, zero, minima = read(_Blocks(x.reshape((count, size))))
    runs = scales.shape[1]
    y = build.dequantize(
        codes.reshape((count, runs, values // runs)), scales.unsqueeze(2), as_tensor(zero, codes.dtype)
    )
    return (y if minima is None else y + minima.unsqueeze(2)).reshape(shape).cast(element_type(output_dtype))
