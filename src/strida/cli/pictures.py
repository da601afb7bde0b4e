"""Fits a picture to a model's input."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from strida.cli import terminal
from strida.errors import InputError
from strida.ir.dtypes import FLOAT32, INT8, Array, is_float, is_integer
from strida.ir.graph import TensorInfo
from strida.runtime.inputs import describe
from strida.tools.codes import quantized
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
        if parsed.mean and max(parsed.mean) > 1:
            raise InputError(f"--mean is for pixels from 0 to 1, not to 255; pass {parsed._divided()}")
        if parsed.std and max(parsed.std) > 1:
            terminal.note(f"--std is for pixels from 0 to 1; if {std} is for pixels up to 255, divide it by 255")
        return parsed

    def _divided(self) -> str:
        """The options that do the same as these would to pixels of 0 to 255."""
        values = {"--mean": self.mean or (), "--std": self.std or (1,)}
        return " ".join(f"{option} {','.join(f'{x / 255:.6g}' for x in each)}" for option, each in values.items())

    def completed(self, metadata: Mapping[str, str]) -> Normalization:
        """With the model's own values for those that were not given."""
        return Normalization(self.mean or _stored(metadata, "mean"), self.std or _stored(metadata, "std"))

    def apply(self, pixels: Array) -> Array:
        mean = _per_channel("--mean", self.mean, _IMAGENET_MEAN, pixels.shape[-1])
        std = _per_channel("--std", self.std, _IMAGENET_STD, pixels.shape[-1])
        return np.asarray((pixels / 255 - mean) / std)


def _stored(metadata: Mapping[str, str], key: str) -> tuple[float, ...] | None:
    """Metadata counts in pixels of 0 to 255. Any tool can write it, so what is malformed is passed over."""
    try:
        numbers = tuple(number / 255 for number in json.loads(metadata.get(key, "[]")))
    except (ValueError, TypeError):
        return None
    usable = all(map(math.isfinite, numbers)) and (key == "mean" or all(numbers))
    return numbers if numbers and usable else None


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


def fit_picture(
    path: Path, info: TensorInfo, sizes: Mapping[str, int], given: Normalization, metadata: Mapping[str, str]
) -> Array:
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
    normalization = given.completed(metadata)
    # An 8-bit input's range is the one seen in training, so without better knowledge the pixels fill it.
    if is_float(dtype) or (info.scale is not None and (any(normalization) or dtype.itemsize > 1)):
        pixels = quantized(normalization.apply(pixels), info)
    elif any(given):
        raise InputError(f"--mean and --std need floats or a scale, but the input {info.name!r} is {describe(info)}")
    elif dtype == INT8:
        pixels = pixels.astype(np.int16) - 128
    return np.broadcast_to(pixels if channels_last else pixels.transpose(2, 0, 1), shape).astype(dtype, order="C")
