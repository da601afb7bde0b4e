"""Checks a model before it is translated, so that everything it lacks is reported at once."""

from __future__ import annotations

from collections.abc import Iterator

from strida.errors import LimitError, ModelError, UnsupportedError
from strida.formats.tflite.complex_numbers import TAKE_COMPLEX
from strida.formats.tflite.model import Model, Operator
from strida.formats.tflite.rules import RULES
from strida.limits import MAX_NESTING, MAX_NODES


def check(model: Model, entry: int) -> None:
    """Looks at the subgraph `entry` and at those that it calls."""
    sizes: dict[int, int] = {}
    # Each call gets its own copy of a subgraph, so a small file could grow exponentially.
    if _expanded_size(model, (entry,), sizes) > MAX_NODES:
        raise LimitError(f"the model's subgraph calls expand to more than {MAX_NODES} operators")
    missing = {gap for index in sizes for operator in model.subgraphs[index].operators for gap in _gaps(operator)}
    main = model.subgraphs[entry]
    for tensor in main.inputs + main.outputs:
        if tensor.unsupported or tensor.is_list or tensor.is_resource:
            missing.add(tensor.unsupported or f"{tensor.type_name} inputs and outputs")
    if missing:
        advice = "; these Flex operators need TensorFlow, so convert the model with builtin operators only"
        advice = advice if any(name.startswith("Flex") for name in missing) else ""
        raise UnsupportedError(f"the model needs what Strida does not support: {', '.join(sorted(missing))}{advice}")


def _expanded_size(model: Model, calls: tuple[int, ...], sizes: dict[int, int]) -> int:
    """The number of operators that the last of the nested `calls` stands for."""
    index = calls[-1]
    if index in calls[:-1]:
        raise ModelError(f"subgraph {index} calls itself: {' -> '.join(map(str, calls))}")
    if len(calls) > MAX_NESTING:
        raise LimitError(f"the model's subgraphs are nested more than {MAX_NESTING} deep")
    if index not in sizes:
        sizes[index] = 0
        for operator in model.subgraphs[index].operators:
            called = sum(_expanded_size(model, (*calls, callee), sizes) for callee in operator.callees)
            sizes[index] += 1 + called * (2 if operator.name == "WHILE" else 1)  # a loop may be translated twice
    return sizes[index]


def _gaps(operator: Operator) -> Iterator[str]:
    if operator.name not in RULES:
        yield operator.name
    for tensor in operator.tensors():
        if tensor.unsupported:
            yield tensor.unsupported
        elif tensor.is_complex and operator.name in RULES and operator.name not in TAKE_COMPLEX:
            yield f"{operator.name} on complex numbers"
