"""A vocabulary for tables of one-operator models."""

from dataclasses import dataclass, field, replace

import numpy as np
import pytest

from tests.formats.tflite import oracles
from tests.formats.tflite.builder import ModelBuilder, scaled

OPEN = -1


@dataclass(frozen=True)
class Operand:
    """A tensor of random values: an input of the model, unless it is made a constant or a variable."""

    shape: tuple = ()
    dtype: str = "float32"
    low: float = -3
    high: float = 3
    quantization: object = None
    role: str = "input"
    value: object = None  # replaces the random values

    def draw(self, rng, open_size=None):
        if self.value is not None:
            return np.array(self.value, self.dtype)
        shape = [open_size if size == OPEN else size for size in self.shape]
        if "float" in self.dtype:
            return np.asarray(rng.uniform(self.low, self.high, shape), self.dtype)
        return np.asarray(rng.integers(self.low, self.high, shape, endpoint=True), self.dtype)

    def add_to(self, graph, rng):
        if self.role == "constant":
            return graph.constant(self.draw(rng), quantization=self.quantization)
        add = graph.input if self.role == "input" else graph.tensor
        return add(self.shape, self.dtype, quantization=self.quantization, isVariable=self.role == "variable")


def f32(*shape, low=-3, high=3):
    return Operand(shape, "float32", low, high)


def positive(*shape):
    return f32(*shape, low=0.2)


def i32(*shape, low=-9, high=9, dtype="int32"):
    return Operand(shape, dtype, low, high)


def boolean(*shape):
    return Operand(shape, "bool", 0, 1)


def quantized(*shape, scale=0.05, zero=3, axis=0, dtype="int8"):
    limits = np.iinfo(dtype)
    return Operand(shape, dtype, max(limits.min, -limits.max), limits.max, scaled(scale, zero, axis))


def fed(value, dtype="int32"):
    """A given value that is known only at run time."""
    return Operand(np.shape(value), dtype, value=value)


def constant(operand):
    return replace(operand, role="constant")


def variable(operand):
    return replace(operand, role="variable")


def weights(*shape):
    return constant(f32(*shape, low=-1, high=1))


def int8_weights(*shape, scale=0.008, axis=0):
    return constant(quantized(*shape, scale=scale, zero=0, axis=axis))


def bias(size, scale, dtype="int32"):
    return Operand((size,), dtype, -2000, 2000, scaled(scale), "constant")


@dataclass
class Case:
    """An operand may also be a plain constant, or None to leave it out."""

    name: str
    operands: list
    settings: object = None
    out: object = None  # an Operand, a dtype, or a list of those; like the first operand if None
    oracle: object = oracles.litert
    intermediates: list = field(default_factory=list)
    steps: int | None = None  # one step for quantised results, unless given
    tolerance: float = 2e-5
    open_sizes: tuple = (4, 7)  # what an open size is in each run

    def check(self, sizes="open", engines=None):
        """`sizes` says what the file makes of the open ones.

        It leaves them "open", or has them "fixed" at those of the first run; or they are fixed and then "opened".
        """
        rng, model = np.random.default_rng(0), ModelBuilder(circle=self.oracle is oracles.onert)
        graph = model.main
        inputs = [
            x.add_to(graph, rng) if isinstance(x, Operand) else -1 if x is None else graph.constant(x)
            for x in self.operands
        ]
        results = self.results()
        outputs = [graph.tensor(x.shape, x.dtype, quantization=x.quantization) for x in results]
        between = [graph.tensor((0,), x.dtype, quantization=x.quantization) for x in self.intermediates]
        graph.operator(self.name, inputs, outputs, self.settings, intermediates=between or None)
        graph.returns(*outputs)
        fed_operands = [x for x in self.operands if isinstance(x, Operand) and x.role == "input"]
        open_sizes = self.open_sizes[:1] * 2 if sizes == "fixed" else self.open_sizes
        runs = [[x.draw(rng, size) for x in fed_operands] for size in open_sizes]
        expected = self.oracle(model.to_bytes(), runs)
        if sizes != "open":
            for index, array in zip(graph.table.inputs, runs[0], strict=True):
                graph.resize(index, array.shape)
        # Declare the shapes that the oracle found, as a converter would have.
        for output, first, second in zip(outputs, *expected, strict=True):
            pairs = zip(first.shape, second.shape, strict=True)
            graph.resize(output, [a if a == b or sizes == "opened" else OPEN for a, b in pairs])
        steps = any(x.quantization for x in results) if self.steps is None else self.steps
        oracles.check(model.to_bytes(), runs, expected, steps, self.tolerance, engines)

    def check_reader(self, sizes):
        self.check(sizes, [oracles.on_reference(oracles.with_sizes_opened if sizes == "opened" else oracles.native)])

    def results(self):
        if self.out is None:
            return [replace(next(x for x in self.operands if isinstance(x, Operand)), shape=())]
        listed = self.out if isinstance(self.out, list) else [self.out]
        return [Operand(dtype=x) if isinstance(x, str) else x for x in listed]


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=[case.name for case in cases])
