"""Folds large weights with compiled code. NumPy would take longer over their packing than all the rest of compiling."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from strida import tuning
from strida.ir.dtypes import Array
from strida.ir.lowered import Lowered, Pattern
from strida.ir.primitives import Input, Raster, in_order
from strida.ir.sizes import hint
from strida.ir.tensor import IOTA, Buffer, Constant, Map, Tensor, attributes, placed
from strida.limits import PHYSICAL_MEMORY
from strida.runtime.program import Program
from strida.runtime.run import CancellationToken, Run


class _Recipe(NamedTuple):
    """How a constant is made from the large weights behind it."""

    steps: object  # equal for all the layers that differ only in those weights
    weights: list[Constant]
    work: int  # elements


class Packer:
    """Compiles each recipe that is used so much, among `buffers`, that this pays."""

    def __init__(self, buffers: Iterable[Buffer], compile: Callable[[Lowered], Program]) -> None:
        large = (x for x in buffers if hint(x.size) * x.dtype.itemsize > tuning.SMALL_WEIGHT_BYTES and x.operands)
        recipes = {buffer: recipe for buffer in large if (recipe := _recipe(buffer))}
        work: Counter[object] = Counter()
        for recipe in recipes.values():
            work[recipe.steps] += recipe.work
        self.recipes = {x: recipe for x, recipe in recipes.items() if work[recipe.steps] >= tuning.WORTH_COMPILING}
        self.compile, self.programs = compile, dict[object, Program]()

    def __contains__(self, buffer: Buffer) -> bool:
        return buffer in self.recipes

    def fill(self, buffer: Buffer, result: Array) -> None:
        steps, weights, _ = self.recipes[buffer]
        if steps not in self.programs:
            self.programs[steps] = self.compile(_as_plan(buffer, weights))
        arrays = [np.require(weight.array, requirements="A") for weight in weights]
        launch = self.programs[steps].bind({str(number): array for number, array in enumerate(arrays)})
        assert launch is not None
        launch(arrays, Run(CancellationToken(), PHYSICAL_MEMORY), [result])


def _recipe(buffer: Buffer) -> _Recipe | None:
    """None unless it only moves elements and computes with them one by one."""
    parts = in_order([buffer])
    numbers, steps, weights = {part: n for n, part in enumerate(parts)}, list[object](), list[Constant]()
    for part in parts:
        if isinstance(part, Constant) and part.array.nbytes > tuning.SHARED_CONSTANT_BYTES:
            weights.append(part)
            steps.append((part.dtype, part.shape))
        elif isinstance(part, Constant):
            steps.append((part.dtype, part.shape, part.array.tobytes()))
        elif isinstance(part, Raster) or part is IOTA or (isinstance(part, Map) and part.op != "check_index"):
            steps.append((attributes(part), tuple((numbers[x.buffer], x.region) for x in part.operands)))
        else:
            return None
    work = sum(hint(part.size) for part in parts if part.operands)
    return _Recipe(tuple(steps), weights, work) if weights else None


def _as_plan(buffer: Buffer, weights: list[Constant]) -> Lowered:
    """The same steps, with inputs in place of the weights."""
    with placed(scope=None, origin=""):
        inputs = [Input(x.dtype, x.shape, (), str(number)) for number, x in enumerate(weights)]
        copies: dict[Buffer, Buffer] = dict(zip(weights, inputs, strict=True))
        for part in in_order([buffer]):
            if part.operands:
                operands = tuple(Tensor(copies.get(x.buffer, x.buffer), x.region) for x in part.operands)
                copies[part] = replace(part, operands=operands)
    return Lowered({x: Pattern(x.name, x.dtype, x.shape) for x in inputs}, {}, [], [("", copies[buffer].tensor)])
