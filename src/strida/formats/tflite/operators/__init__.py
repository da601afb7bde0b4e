"""The translation rules, one module to a family of operators."""

from strida.formats.tflite.operators import (  # noqa: F401
    control,
    convolution,
    detection,
    elementwise,
    indexing,
    movement,
    normalization,
    recurrent,
    reduction,
    shapes,
    spectral,
)
