"""A formula: the arithmetic of one kernel, as a list of terms that refer to earlier ones by position."""

from __future__ import annotations

from dataclasses import dataclass, field

from strida import tuning
from strida.ir.primitives import in_order
from strida.ir.regions import common_shape, compose
from strida.ir.sizes import expected
from strida.ir.tensor import FLOAT_FUNCTIONS, Constant, Map, Tensor
from strida.ir.term import Term
from strida.passes.rewrite import scalar_of

COSTLY = FLOAT_FUNCTIONS - {"floor", "ceil", "round", "trunc"} | {"pow", "div", "gather"}


def steps_for(op: str) -> int:
    """Roughly what an operation costs, in additions."""
    return tuning.COSTLY_STEPS if op in COSTLY else 1


@dataclass
class Formula:
    """Its reads all have one shape, and its value is the last term."""

    terms: list[Term] = field(default_factory=list)
    reads: list[Tensor] = field(default_factory=list)

    @classmethod
    def of(cls, x: Tensor) -> Formula:
        return cls([Term("load", x.dtype, (), 0)], [x])

    def add(self, term: Term) -> int:
        self.terms.append(term)
        return len(self.terms) - 1

    def read(self, x: Tensor, shift: int | None = None) -> int:
        if shift is None and x.dtype.char in "?bBhHiIlLqQfd" and (number := scalar_of(x)) is not None:
            return self.add(Term("number", x.dtype, (), number))
        self.reads.append(x)
        op, args = ("load", ()) if shift is None else ("gather", (shift,))
        return self.add(Term(op, x.dtype, args, len(self.reads) - 1))


def unpacking(weights: Tensor) -> Formula | None:
    """The formula that computes a constant matrix [..., depth, columns] from the integer codes it is stored as.

    Its shape may split the depth into several axes, as for codes that share a scale in blocks.
    """
    formula = Formula()

    def express(x: Tensor, depth: int = 0) -> int:
        source = x.buffer
        short = depth < tuning.UNPACKING_DEPTH and len(formula.terms) < tuning.UNPACKING_TERMS
        if short and isinstance(source, Map) and source.op != "gather" and is_smaller_unpacked(source):
            regions = [region for operand in source.operands if (region := compose(x.region, operand.region))]
            if len(regions) == len(source.operands):
                operands = zip(source.operands, regions, strict=True)
                args = tuple(express(Tensor(operand.buffer, region), depth + 1) for operand, region in operands)
                return formula.add(Term(source.op, source.dtype, args))
        return formula.read(x)

    express(weights)
    shape = common_shape([x.region for x in formula.reads], weights.shape) or ()
    regions = [region for x in formula.reads if (region := x.region.reshaped(shape))]
    if shape[: weights.rank - 2] != weights.shape[:-2] or shape[-1:] != weights.shape[-1:] or len(shape) < weights.rank:
        return None
    formula.reads = [Tensor(x.buffer, region) for x, region in zip(formula.reads, regions, strict=True)]
    return formula


def is_smaller_unpacked(source: Map) -> bool:
    """Whether what `source` is computed from takes less memory than `source` itself."""
    stored = sum(expected(part.size) * part.dtype.itemsize for part in in_order([source]) if isinstance(part, Constant))
    return stored < expected(source.size) * source.dtype.itemsize
