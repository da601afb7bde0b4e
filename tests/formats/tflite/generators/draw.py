"""Random operands and options, and the table of families."""

import random
from dataclasses import replace

import numpy as np

from tests.formats.tflite.cases import (
    OPEN,
    Case,
    Operand,
    fed,
    quantized,
)

FAMILIES = {}
QUANTIZED = ("q int8", "q uint8", "q int16")
MOVABLE = ("float32", "int32", "int64", *QUANTIZED)


def family(generator):
    FAMILIES[generator.__name__] = generator
    return generator


class Draw(random.Random):
    def one(self, *choices):
        return self.choice(choices)

    def flag(self):
        return self.random() < 0.5

    def sizes(self, count, low=1, high=5):
        return [self.randint(low, high) for _ in range(count)]

    def shape(self, low=1, high=4):
        return [self.one(1, 2, 3, 5, OPEN) for _ in range(self.randint(low, high))]

    def axis(self, rank):
        return self.randrange(-rank, rank)

    def tensor(self, kind, shape, reach=None):
        """`kind` is a type, with "q " before it if it is quantised. It then spans about `reach` either way."""
        dtype = kind.removeprefix("q ")
        if kind == dtype:
            low, high = {"f": (-3, 3), "b": (0, 1), "i": (-9, 9), "u": (0, 9)}[kind[0]]
            return Operand(tuple(shape), dtype, low, high)
        scale = (reach or self.uniform(1, 6)) / (32768 if dtype == "int16" else 128)
        zero = 0 if dtype == "int16" else self.randint(-40, 40) + 128 * (dtype == "uint8")
        return quantized(*shape, scale=scale, zero=zero, dtype=dtype)

    def given(self, value, dtype="int32"):
        """Known now, or only at run time."""
        return self.one(np.array(value, dtype), fed(value, dtype))

    def activation(self):
        return {"fusedActivationFunction": self.one(0, 0, 1, 2, 3)}

    def broadcastable(self, shape):
        return [self.one(size, size, 1) for size in shape[self.randint(0, len(shape)) :]]


def like(operand, shape):
    return replace(operand, shape=tuple(shape))


def least(size):
    """What a size is at least."""
    return min(Case.open_sizes) if size == OPEN else size
