"""Decodes picture files inside a model."""

from __future__ import annotations

import io

import numpy as np

from strida.errors import LimitError, ModelError, UnsupportedError, how_to_install
from strida.ir.dtypes import UINT8, Array
from strida.ops.registry import host_operator

_FORMATS = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")  # Pillow's names for those that ONNX lists
_MODES = {"RGB": "RGB", "BGR": "RGB", "Grayscale": "L"}


@host_operator("ImageDecoder")
def decode(data: Array, *, pixel_format: str = "RGB") -> Array:
    """ONNX specifies an empty picture for data that cannot be decoded."""
    try:
        from PIL import Image
    except ImportError as error:
        raise UnsupportedError(f"decoding pictures needs Pillow; {how_to_install('vision')}") from error
    if pixel_format not in _MODES:
        raise ModelError(f'there is no pixel_format "{pixel_format}"')
    try:
        with Image.open(io.BytesIO(data.tobytes()), formats=_FORMATS) as stored:
            pixels = np.atleast_3d(np.array(stored.convert(_MODES[pixel_format])))
    except Image.DecompressionBombError as error:
        raise LimitError(f"the picture is too large: {error}") from error
    except (OSError, ValueError, SyntaxError, EOFError):
        return np.zeros((0, 0, len(_MODES[pixel_format])), UINT8)
    return pixels[..., ::-1] if pixel_format == "BGR" else pixels
