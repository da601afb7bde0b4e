"""Walks an ATen graph, and applies the rule for each call."""

from __future__ import annotations

import functools
import importlib.util
import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from strida.errors import LimitError, UnsupportedError
from strida.formats.torch import complex_numbers, operators  # noqa: F401 (the latter fills the table)
from strida.formats.torch.aliasing import Cell, View, shares_memory
from strida.formats.torch.aten import INLINE, AtenGraph, Call, Variable
from strida.formats.torch.emitter import Emitter, Value
from strida.formats.torch.rules import RULES, VIEWS, NotCovered, Rule
from strida.limits import MAX_NESTING

# They only set a mode around a graph, and what the mode does shows in the types of that graph's results.
_WRAPPERS = {INLINE, "higher_order.wrap_with_set_grad_enabled", "higher_order.wrap_with_autocast"}
_AUGMENTED = {f"aten.__i{name}__": f"aten.__{name}__" for name in ("and", "or", "xor", "lshift", "rshift")}

_signature = functools.lru_cache(1024)(inspect.signature)


class Translator(Emitter):
    def __init__(self) -> None:
        super().__init__()
        self.missing: set[str] = set()
        self.decomposing: list[str] = []
        self.depth = 0
        self.argument_cells: dict[Value, Cell] = {}

    def check_complete(self) -> None:
        if self.missing:
            advice = "" if _has_torch() else ". Where PyTorch is installed, Strida can decompose many more"
            listed = ", ".join(sorted(self.missing))
            raise UnsupportedError(f"the model needs operators that Strida does not support: {listed}{advice}")

    def run(self, graph: AtenGraph, arguments: Sequence[Cell]) -> list[Cell]:
        if self.depth > MAX_NESTING:
            raise LimitError(f"the model's graphs are nested more than {MAX_NESTING} deep")
        around, self.depth = (self.stem, self.results), self.depth + 1
        cells = {x.name: cell for x, cell in zip(graph.inputs, arguments, strict=True) if x}
        cells |= {name: Cell(self.constant(array)) for name, array in graph.constants.items()}
        for call in graph.calls:
            if not self.decomposing:
                self.stem = next((x.name for x in call.results if x), self.stem)
            results = zip(call.results, self._call(call, cells), strict=False)
            cells |= {x.name: cell for x, cell in results if x}
        outputs = [self._cell(x, cells) for x in graph.outputs]
        (self.stem, self.results), self.depth = around, self.depth - 1
        return outputs

    def apply(self, graph: AtenGraph, arguments: Sequence[Any]) -> list[Any]:
        """The results of a branch or of a loop's body."""
        cells = [Cell(x) for x in arguments]
        results = [cell.read() for cell in self.run(graph, cells)]
        if any(cell.version for cell in cells):
            self.missing.add("control flow that changes its operands in place")
        return results

    def overwrite(self, argument: Value, content: Value) -> None:
        """For a rule whose operator changes one of its arguments."""
        self.argument_cells[argument].write(content.to(argument.dtype))

    def _cell(self, x: Any, cells: dict[str, Cell]) -> Cell:
        if not isinstance(x, Variable):
            return Cell(x)
        cell = cells[x.name]
        if isinstance(cell.value, Value):  # each graph has its own names for sizes
            cell.value = replace(cell.value, variable=x)
        return cell

    def _call(self, call: Call, cells: dict[str, Cell]) -> list[Cell]:
        if call.op in _WRAPPERS:
            start = next(n for n, x in enumerate(call.args) if isinstance(x, AtenGraph))
            return self.run(call.args[start], [self._cell(x, cells) for x in call.args[start + 1 :]])
        if (pure := _without_write(call)) is not None:
            if pure.op in VIEWS:  # such as `unsqueeze_`. Later calls name its result, not its argument
                return self._call(pure, cells)
            target = self._cell(call.keywords.get("out", call.args[0]), cells)
            if target.value.dtype.kind == "c" or target.base.is_reinterpreted:
                self.missing.add(f"{call.target} on complex numbers")
                return [target]
            target.write(self._call(pure, cells)[0].read().to(target.value.dtype))
            return [target]
        try:
            results = self._by_rule(call, cells)
        except NotCovered as gap:
            return self._by_decomposition(call, cells, f"{call.target} {gap}".strip())
        if call.op in complex_numbers.REINTERPRETING:
            results[0].is_reinterpreted = cells[call.args[0].name].base.is_reinterpreted = True
        return results

    def _by_rule(self, call: Call, cells: dict[str, Cell]) -> list[Cell]:
        def read(x: Variable) -> Any:
            value = (cell := self._cell(x, cells)).read()
            self.argument_cells[value] = cell
            return value

        self.argument_cells = {}
        args, keywords = call.with_arguments(read)
        rule = _rule_for(call, args, keywords)

        def results(*given: Any) -> list[Any]:
            around, self.results = self.results, call.results
            made = rule(self, *given, **keywords)
            self.results = around
            return made if isinstance(made, list) else [made]

        def taking(number: int) -> Callable[[Value], Value]:
            def take(parent: Value) -> Value:
                view: Value = results(replace(parent, variable=call.args[0]), *args[1:])[number]
                return replace(view, variable=call.results[number])

            return take

        made = enumerate(zip(call.results, results(*args), strict=False))
        return [
            View(self._as(x, value), cells[call.args[0].name], call, args[1:], taking(number))
            if x and shares_memory(call, x)
            else Cell(self._as(x, value))
            for number, (x, value) in made
        ]

    def _as(self, variable: Variable | None, made: Any) -> Any:
        if variable is None or made is None or (variable.formula is not None and not isinstance(made, Value)):
            return made
        return replace(self.cast(made, variable.dtype), variable=variable)

    def _by_decomposition(self, call: Call, cells: dict[str, Cell], gap: str) -> list[Cell]:
        graph = None
        if call.target not in self.decomposing and _has_torch():
            from strida.formats.torch.decomposition import decomposed

            graph = decomposed(call)
        if graph is None:
            self.missing.add(f"{self.decomposing[0]} (for lack of {gap})" if self.decomposing else gap)
            return [Cell(x and Value(self, x.name, x.dtype, x)) for x in call.results]
        self.decomposing.append(call.target)
        results = self.run(graph, [self._cell(x, cells) for x in call.variables()])
        self.decomposing.pop()
        return results


def _has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def _without_write(call: Call) -> Call | None:
    """For a call that writes its result to an argument, the one that only computes it."""
    if isinstance(call.keywords.get("out"), Variable):
        overload = call.overload.removesuffix("out").removesuffix("_") or "default"
        return replace(call, overload=overload, keywords={key: x for key, x in call.keywords.items() if key != "out"})
    if call.op in _AUGMENTED:
        return replace(call, op=_AUGMENTED[call.op])
    in_place = call.op.startswith("aten.") and call.op.endswith("_") and not call.op.endswith("__")
    return replace(call, op=call.op[:-1]) if in_place and call.results else None


def _rule_for(call: Call, args: list[Any], keywords: dict[str, Any]) -> Rule:
    if complex_numbers.is_complex(call):
        if (rule := complex_numbers.rule_for(call)) is None:
            raise NotCovered("on complex numbers")
    elif (rule := RULES.get(call.target) or RULES.get(call.op)) is None:
        raise NotCovered
    try:
        _signature(rule).bind(None, *args, **keywords)
    except TypeError:
        raise NotCovered from None
    return rule
