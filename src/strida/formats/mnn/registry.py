"""The table of translators, and the view of an operator that each is given."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from strida.errors import UnsupportedError
from strida.formats.mnn.emitter import Emitter
from strida.formats.mnn.records import Record
from strida.formats.mnn.schema import BINARY_OPERATIONS, OP_TYPES, UNARY_OPERATIONS
from strida.formats.mnn.scope import GraphScope
from strida.formats.mnn.values import Value

T = TypeVar("T")


@dataclass
class Op:
    name: str  # as in TRANSLATORS
    record: Record
    params: Record  # false, with every field at its default, if the operator has none
    inputs: list[Value]
    scope: GraphScope

    @property
    def x(self) -> Value:
        return self.inputs[0]

    @property
    def output_count(self) -> int:
        return len(self.record.outputIndexes)

    def optional(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def described(self, output: int = 0) -> Record:
        """What the file says about a result: its shape in a static model, and its quantisation."""
        return self.scope.described(int(self.record.outputIndexes[output]))


Translator = Callable[[Emitter, Op], Value | Sequence[Value]]

# By operator name: its translator, and the table that holds its parameters.
TRANSLATORS: dict[str, tuple[Translator, str]] = {}


def translates(*names: str, params: str = "") -> Callable[[Translator], Translator]:
    def register(translator: Translator) -> Translator:
        TRANSLATORS.update(dict.fromkeys(names, (translator, params)))
        return translator

    return register


def operator_name(record: Record) -> str:
    """The operator's type, followed by its variant where one type stands for many, as in `UnaryOp.SQRT`."""
    name, params = OP_TYPES.get(record.type, f"operator {record.type}"), record.main
    if name in ("BinaryOp", "UnaryOp"):
        code = params.opType if params.kind == name else 0
        return f"{name}.{(BINARY_OPERATIONS if name == 'BinaryOp' else UNARY_OPERATIONS).get(code, code)}"
    if name == params.kind == "Extra":
        return f"Extra.{params.type}"
    return "While.LoopParam" if (name, params.kind) == ("While", "LoopParam") else name


def choose(options: Mapping[int, T], code: int, what: str) -> T:
    if code not in options:
        raise UnsupportedError(f"{what} {code} is not supported")
    return options[code]
