"""Resizing, cropping, warping, colours and normalisation, as expressions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, get_args

import numpy as np

from strida import expr as E
from strida.errors import ModelError
from strida.expr.dimensions import as_dims, size_scalar, size_vector
from strida.expr.promotion import as_expr
from strida.expr.recording import apply

if TYPE_CHECKING:
    from strida.expr.dimensions import Dim, Dims
    from strida.expr.expression import Expr, Operand

Color: TypeAlias = Literal["RGB", "BGR", "RGBA", "BGRA", "GRAY"]
CameraFormat: TypeAlias = Literal["NV21", "NV12"]

_LUMA = {"R": 0.299, "G": 0.587, "B": 0.114}  # ITU-R BT.601
_FILTERS: dict[str, dict[str, Any]] = {  # the attributes that make ONNX's Resize work as Pillow's does
    "nearest": {"mode": "nearest", "nearest_mode": "round_prefer_ceil"},
    "bilinear": {"mode": "linear", "antialias": 1, "exclude_outside": 1},
    "bicubic": {"mode": "cubic", "antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5},
}


def resize(picture: Operand, size: Dim | Dims, mode: Literal["nearest", "bilinear", "bicubic"] = "bilinear") -> Expr:
    """The picture at (height, width), as float32. One number sets the shorter side and keeps the proportions."""
    x = as_picture(picture)
    _check_choice("mode", mode, list(_FILTERS))
    sizes = as_dims(size)
    if len(sizes) == 1:
        height, width = x.shape[-3:-1]
        fixed = isinstance(height, int) and isinstance(width, int)
        shorter: Any = min(height, width) if fixed else E.minimum(size_scalar(height), size_scalar(width))
        sizes = [side * sizes[0] // shorter for side in (height, width)]
    batch = (x[None] if x.ndim == 3 else x).astype("float32")  # other engines resize only tensors of four axes
    shape = size_vector([batch.shape[0], *as_pair("size", sizes), x.shape[-1]])
    resized = apply("Resize", batch, None, None, shape, **_FILTERS[mode])
    if x.ndim == 3:
        resized = resized.squeeze(0)
    return resized.clip(0, 255) if mode == "bicubic" else resized  # a cubic filter overshoots at edges


def crop(picture: Operand, size: Dim | Dims, corner: Dims | None = None) -> Expr:
    """The part of (height, width) that starts at `corner`, (top, left), or else lies in the centre.

    One number gives a square. Whatever lies outside the picture is black.
    """
    x, sizes = as_picture(picture), as_pair("size", size)
    limits: Sequence[Any] = x.shape[-3:-1]
    centred = [(limit - length) // 2 for limit, length in zip(limits, sizes, strict=True)]
    top, left = centred if corner is None else as_pair("corner", corner)
    rows, columns = E.arange(sizes[0]) + size_scalar(top), E.arange(sizes[1]) + size_scalar(left)
    part = x[..., _within(rows, limits[0]), :, :][..., _within(columns, limits[1]), :]
    return E.where(_inside(x, rows[:, None], columns), part, 0)


def warp_affine(
    picture: Operand,
    matrix: Operand,
    size: Dim | Dims,
    mode: Literal["nearest", "bilinear"] = "bilinear",
    fill: float | Sequence[float] = 0,
) -> Expr:
    """A float32 picture of (height, width) whose point (x, y) shows the point `matrix @ (x, y, 1)` of `picture`.

    `matrix` is 2 x 3 and may be an input. (0, 0) is the top left corner of the first pixel, as in Pillow.
    """
    x, matrix = as_picture(picture), as_expr(matrix).astype("float32")
    _check_choice("mode", mode, ["nearest", "bilinear"])
    if matrix.shape != (2, 3):
        raise ModelError(f"an affine matrix is [2, 3], not {list(matrix.shape)}")
    down, across = (E.arange(length).astype("float32") + 0.5 for length in as_pair("size", size))
    columns, rows = (row[0] * across + row[1] * down[:, None] + row[2] for row in matrix)

    def pixels(row: Expr, column: Expr) -> Expr:
        return x[..., _within(row, x.shape[-3]), _within(column, x.shape[-2]), :].astype("float32")

    def blend(first: Expr, second: Expr, share: Expr) -> Expr:
        return first + (second - first) * share[..., None]

    if mode == "nearest":
        warped = pixels(E.floor(rows), E.floor(columns))
    else:
        top, left = E.floor(rows - 0.5), E.floor(columns - 0.5)
        upper, lower = (blend(pixels(row, left), pixels(row, left + 1), columns - 0.5 - left) for row in (top, top + 1))
        warped = blend(upper, lower, rows - 0.5 - top)
    return E.where(_inside(x, rows, columns), warped, E.const(fill, "float32"))


def convert_color(picture: Operand, source: Color | CameraFormat, target: Color, *, video_range: bool = False) -> Expr:
    """The picture in another colour format, as float32. Alpha is dropped, or added as opaque.

    An NV21 or NV12 frame is [height * 3 / 2, width]. With `video_range`, its black is 16 and its white 235.
    """
    _check_choice("source", source, get_args(Color) + get_args(CameraFormat))
    _check_choice("target", target, get_args(Color))
    if source in get_args(CameraFormat):
        planes = _decode_frame(as_expr(picture).astype("float32"), "VU" if source == "NV21" else "UV", video_range)
    else:
        x = as_picture(picture).astype("float32")
        letters = "Y" if source == "GRAY" else source
        if x.shape[-1] != len(letters):
            raise ModelError(f"a picture in {source} has {len(letters)} channel(s), but this one is {list(x.shape)}")
        planes = {letter: x[..., index] for index, letter in enumerate(letters)}
        if source == "GRAY":
            planes |= dict.fromkeys("RGB", planes["Y"])
    if "Y" not in planes:
        planes["Y"] = planes["R"] * _LUMA["R"] + planes["G"] * _LUMA["G"] + planes["B"] * _LUMA["B"]
    planes.setdefault("A", E.full(planes["Y"].shape, 255.0))
    return E.stack([planes[letter] for letter in ("Y" if target == "GRAY" else target)], -1)


def _decode_frame(frame: Expr, order: str, video_range: bool) -> dict[str, Expr]:
    """The planes of a frame that holds the rows of Y, and then a pair of U and V for every 2 x 2 pixels."""
    if frame.ndim not in (2, 3) or any(
        isinstance(length, int) and length % step for length, step in zip(frame.shape[-2:], (3, 2), strict=True)
    ):
        raise ModelError(f"a camera frame is [height * 3 / 2, width], both even, but this one is {list(frame.shape)}")
    height, width = frame.shape[-2] // 3 * 2, frame.shape[-1]
    pairs = frame[..., height + E.arange(height) // 2, :]
    u, v = (pairs[..., E.arange(width) // 2 * 2 + order.index(letter)] - 128 for letter in "UV")
    luma = frame[..., :height, :]
    if video_range:
        luma, u, v = (luma - 16) * (255 / 219), u * (255 / 224), v * (255 / 224)
    red, blue = luma + 2 * (1 - _LUMA["R"]) * v, luma + 2 * (1 - _LUMA["B"]) * u
    green = (luma - _LUMA["R"] * red - _LUMA["B"] * blue) / _LUMA["G"]
    return {letter: plane.clip(0, 255) for letter, plane in zip("RGBY", (red, green, blue, luma), strict=True)}


def normalize(picture: Operand, mean: float | Sequence[float] = 0, std: float | Sequence[float] = 1) -> Expr:
    """`(picture / 255 - mean) / std` as float32, with one number for all channels or one for each."""
    x, spread = as_picture(picture).astype("float32"), np.asarray(std, np.float64)
    if not spread.all():
        raise ModelError(f"std must not be zero, but is {std}")
    return x * E.const(1 / (255 * spread), "float32") - E.const(np.divide(mean, spread), "float32")


def as_batch(picture: Operand, layout: Literal["NCHW", "NHWC"] = "NCHW") -> Expr:
    """A picture or a batch of them, with the four axes that a model takes."""
    x = as_picture(picture)
    _check_choice("layout", layout, ["NCHW", "NHWC"])
    return E.convert(x[None] if x.ndim == 3 else x, layout, source="NHWC")


def as_picture(picture: Operand) -> Expr:
    x = as_expr(picture)
    if x.ndim not in (3, 4):
        raise ModelError(f"a picture is [height, width, channels] or a batch of those, not {list(x.shape)}")
    return x


def as_pair(what: str, given: Dim | Dims) -> list[Any]:
    values = as_dims(given)
    if len(values) not in (1, 2):
        raise ModelError(f"{what} takes one number or two, not {len(values)}")
    return [values[0], values[-1]]


def _check_choice(what: str, given: str, choices: Sequence[str]) -> None:
    if given not in choices:
        raise ModelError(f"there is no {what} {given!r}; choose from {', '.join(choices)}")


def _within(places: Expr, length: Dim) -> Expr:
    """Whole numbers as the nearest indices of an axis. NaN gives 0."""
    last = (size_scalar(length) - 1).astype(places.dtype)
    return E.where(places > 0, E.minimum(places, last), 0).astype("int64")


def _inside(picture: Expr, rows: Expr, columns: Expr) -> Expr:
    """Whether each place lies in the picture, with an axis added for the channels."""
    height, width = map(size_scalar, picture.shape[-3:-1])
    return ((rows >= 0) & (rows < height) & (columns >= 0) & (columns < width))[..., None]
