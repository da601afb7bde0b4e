"""The translation rules, one module to a family of operators."""

from strida.formats.tflite.operators import (  # noqa: F401
    audio,
    control,
    conversion,
    convolution,
    detection,
    elementwise,
    indexing,
    lookup,
    movement,
    normalization,
    recurrent,
    reduction,
    resizing,
    shapes,
    spectral,
    tensor_lists,
    text,
    unpooling,
)
