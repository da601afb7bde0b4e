"""The rules for ATen's operators. Importing a module registers its rules."""

from strida.formats.torch.operators import (  # noqa: F401
    control,
    creation,
    elementwise,
    indexing,
    layers,
    movement,
    normalization,
    numbers,
    pooling,
    products,
    recurrent,
    reduction,
    resampling,
    scattering,
)
