"""Fits a picture to a model's input."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from strida.errors import InputError
from strida.ir.dtypes import FLOAT32, INT8, Array, is_float, is_integer
from strida.ir.graph import TensorInfo
from strida.runtime.inputs import describe
from strida.tools.samples import PICTURE_CHANNELS, shape_for

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


class Normalization(NamedTuple):
    """For pixels from 0 to 1. None stands for ImageNet's values."""

    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None

    @classmethod
    def parse(cls, mean: str | None, std: str | None) -> Normalization:
        parsed = cls(_numbers("--mean", mean), _numbers("--std", std))
        if 0 in (parsed.std or ()):
            raise InputError("--std must not be 0")
        return parsed

    def apply(self, pixels: Array) -> Array:
        mean = _per_channel("--mean", self.mean, _IMAGENET_MEAN, pixels.shape[-1])
        std = _per_channel("--std", self.std, _IMAGENET_STD, pixels.shape[-1])
        return np.asarray((pixels / 255 - mean) / std)


def _numbers(option: str, text: str | None) -> tuple[float, ...] | None:
    if text is None:
        return None
    try:
        numbers = tuple(map(float, text.split(",")))
    except ValueError:
        numbers = (math.nan,)
    if not all(map(math.isfinite, numbers)):
        raise InputError(f"{option} takes one number or one for each channel, such as 0.5,0.5,0.5, not {text!r}")
    return numbers


def _per_channel(option: str, given: tuple[float, ...] | None, usual: tuple[float, ...], channels: int) -> Array:
    if given is None:
        return np.array(usual if channels == len(usual) else np.mean(usual))
    if len(given) not in (1, channels):
        raise InputError(f"{option} has {len(given)} numbers, but the model's pictures have {channels} channel(s)")
    return np.array(given)


def fit_picture(path: Path, info: TensorInfo, sizes: Mapping[str, int], normalization: Normalization) -> Array:
    """The largest central part with the input's proportions, scaled to its size and repeated along its batch."""
    from strida.vision import load_picture

    upright = load_picture(path)  # it also explains a missing Pillow

    from PIL import Image, ImageOps

    shape, dtype = shape_for(info, sizes), FLOAT32 if info.dtype is None else info.dtype
    stored = shape[-3:] if len(shape) in (3, 4) and all(shape) and (is_float(dtype) or is_integer(dtype)) else ()
    channels_last = len(stored) == 3 and stored[2] in PICTURE_CHANNELS
    if not channels_last and not (stored and stored[0] in PICTURE_CHANNELS):
        raise InputError(f"{path} is a picture, but the input {info.name!r} is {describe(info)}")
    height, width, channels = stored if channels_last else (*stored[1:], stored[0])
    picture = ImageOps.fit(Image.fromarray(upright), (width, height), Image.Resampling.BILINEAR)
    pixels = np.atleast_3d(np.asarray(picture.convert(_MODES[channels])))
    if is_float(dtype):
        pixels = normalization.apply(pixels)
    elif normalization != (None, None):
        raise InputError(f"--mean and --std are for floats, but the input {info.name!r} is {describe(info)}")
    elif dtype == INT8:
        pixels = pixels.astype(np.int16) - 128
    return np.broadcast_to(pixels if channels_last else pixels.transpose(2, 0, 1), shape).astype(dtype, order="C")
