"""What an exported program assumes about its open sizes. At other sizes the module might have taken another path."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from strida.formats.torch.aten import Program
from strida.formats.torch.emitter import Emitter, Operand, Value
from strida.formats.torch.operators.numbers import computed
from strida.formats.torch.rules import NotCovered
from strida.ir.dtypes import BOOL, FLOAT64, INT64

_HUGE = 2**62  # PyTorch's bound for a size that has none
_OPERATORS: dict[type, str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt",
    ast.GtE: "ge", ast.And: "and_", ast.Or: "or_",
}  # fmt: skip
_ROUNDING = {"math.trunc": "math:trunc", "math.floor": "math:floor", "math.ceil": "math:ceil"}
_EXTREMES = {"max": "torch:sym_max", "min": "torch:sym_min"}


def checked(g: Emitter, inputs: Mapping[str, Value], program: Program) -> dict[str, Value]:
    """The same inputs, which fail to compute at sizes that the program was not exported for.

    ONNX has no assertion. A lookup that fails for such sizes is one, and it is settled when the model is compiled.
    """
    zeros = []
    for condition, fault in (*_outside_ranges(inputs, program), *_against_guards(g, inputs, program)):
        zeros.append(g.op("Gather", [0], fault.to(INT64)))
        g.builder.graph.nodes[-1].name = f"the program was exported for {condition}"
    if not zeros:
        return dict(inputs)
    zero = sum(zeros[1:], zeros[0])
    return {
        name: replace(g.op("Reshape", x, g.op("Shape", x) + zero, allowzero=1), variable=x.variable)
        for name, x in inputs.items()
    }


def _outside_ranges(inputs: Mapping[str, Value], program: Program) -> Iterator[tuple[str, Value]]:
    for name, x in inputs.items():
        for axis, formula in enumerate(x.shape):
            low, high = program.ranges.get(str(formula), (None, None))
            if low and low > 2 and isinstance(size := x.size(axis), Value):  # PyTorch lets 0 and 1 pass as 2
                yield f"at least {low} along axis {axis} of {name}", size < low
            if high is not None and high < _HUGE and isinstance(size := x.size(axis), Value):
                yield f"at most {high} along axis {axis} of {name}", size > high


def _against_guards(g: Emitter, inputs: Mapping[str, Value], program: Program) -> Iterator[tuple[str, Value]]:
    """A guard is Python's source, which is parsed and never run. Those on strides mean nothing here."""
    for guard in dict.fromkeys(program.guards):
        if re.search(r" != [01]$", guard):  # tracing assumes that of every size, whether it matters or not
            continue
        with suppress(NotCovered):
            if isinstance(holds := _evaluated(g, ast.parse(guard, mode="eval").body, inputs), Value):
                yield re.sub(r"L\['(\w+)'\]", r"\1", guard), g.op("Not", holds)


def _evaluated(g: Emitter, node: ast.expr, inputs: Mapping[str, Value]) -> Operand:
    def of(name: str, *operands: ast.expr) -> Operand:
        dtype = FLOAT64 if name.endswith("truediv") else BOOL
        return computed(g, name, [_evaluated(g, x, inputs) for x in operands], dtype)

    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.Subscript(ast.Call(ast.Attribute(source, "size")), ast.Constant(int(axis))):
            # An input is named after its path among the arguments, such as L['batch']['ids'].
            if (name := "_".join(re.findall(r"\w+", ast.unparse(source))[1:]).lower()) in inputs:
                return inputs[name].size(axis)
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return of(f"_operator:{_OPERATORS[type(op)]}", left, right)
        case ast.Compare(left, [test], [right]) if type(test) in _OPERATORS:
            return of(f"_operator:{_OPERATORS[type(test)]}", left, right)
        case ast.BoolOp(joint, [first, *rest]):
            others = ast.BoolOp(joint, rest) if len(rest) > 1 else rest[0]
            return of(f"_operator:{_OPERATORS[type(joint)]}", first, others)
        case ast.UnaryOp(ast.USub() | ast.Not() as sign, operand):
            return of("_operator:neg" if isinstance(sign, ast.USub) else "torch:sym_not", operand)
        case ast.Call(function, [operand]) if ast.unparse(function) in _ROUNDING:
            return g.cast(of(_ROUNDING[ast.unparse(function)], operand), INT64)
        case ast.Call(function, [left, right]) if ast.unparse(function) in _EXTREMES:
            return of(_EXTREMES[ast.unparse(function)], left, right)
    raise NotCovered
