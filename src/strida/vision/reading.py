"""Reads picture files."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import numpy as np

from strida.errors import InputError, LimitError, UnsupportedError, how_to_install

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image


def load_picture(path: str | os.PathLike[str]) -> NDArray[np.uint8]:
    """A picture file as RGB, [height, width, 3], turned upright. What is transparent is laid on white."""
    try:
        from PIL import Image, ImageOps
    except ImportError as error:
        raise UnsupportedError(f"reading pictures needs Pillow; {how_to_install('vision')}") from error
    try:
        with Image.open(os.path.expanduser(path)) as stored:
            picture = _with_8_bits(ImageOps.exif_transpose(stored))
    except Image.DecompressionBombError as error:
        raise LimitError(f"{path} is too large a picture: {error}") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:  # each of Pillow's decoders has its own habits
        raise InputError(f"cannot read the picture {path}: {getattr(error, 'strerror', None) or error}") from error
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return np.array(picture.convert("RGB"))


def _with_8_bits(picture: Image) -> Image:
    """Scales deep grey pictures, which Pillow's own conversion would clip."""
    from PIL.Image import fromarray

    if picture.mode[0] not in "IF":
        return picture
    values = np.nan_to_num(np.asarray(picture))
    white = 65535
    if picture.mode == "F":
        white = 1 if values.max() <= 1 else 255
    grey = np.rint(values.clip(0, white) * (255 / white)).astype(np.uint8)
    if "transparency" in picture.info:
        return fromarray(np.dstack([grey, np.where(values == picture.info["transparency"], 0, 255).astype(np.uint8)]))
    return fromarray(grey)
