"""Pictures: reading them, and preparing them with expressions that fuse into the model.

A picture is [height, width, channels], with values from 0 to 255, and a batch of them has one more axis in front.
Any size but the number of channels may be open.
"""

from strida.vision.detection import letterbox, nms, unletterbox
from strida.vision.preparing import CameraFormat as CameraFormat
from strida.vision.preparing import Color as Color
from strida.vision.preparing import as_batch, convert_color, crop, normalize, resize, warp_affine
from strida.vision.reading import load_picture

__all__ = [
    "as_batch",
    "convert_color",
    "crop",
    "letterbox",
    "load_picture",
    "nms",
    "normalize",
    "resize",
    "unletterbox",
    "warp_affine",
]
