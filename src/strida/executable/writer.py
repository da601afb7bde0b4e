"""Writes instructions, and the arithmetic of sizes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from strida.errors import LimitError
from strida.executable.format import FIRST_ARRAY, Executable, Failure, Op, Status
from strida.ir.guards import Guard
from strida.ir.sizes import Atom, Size, varies_in_run

_FUNCTIONS = {"floor": Op.FLOOR, "max": Op.MAXIMUM, "min": Op.MINIMUM}


class Writer:
    """A size goes in the prologue if the call decides it, and else where it is needed."""

    def __init__(self, reserved: int) -> None:
        """So many registers follow the fixed ones."""
        self.executable = Executable(registers=[0] * (FIRST_ARRAY + reserved))
        self.prologue: list[int] = []
        self.setup: list[int] = []
        self.body: list[int] = []
        self._targets: list[int] = []  # where in the body there are positions, which move once the rest is known
        self._known: dict[Any, int] = {}
        self._fresh: dict[Any, int] = {}  # what varies in a run, for as long as it is sure to be up to date
        self._failures = {failure: number for number, failure in enumerate(self.executable.failures, 1)}

    def finish(self) -> Executable:
        executable = self.executable
        executable.start = len(self.prologue) + len(self.stop_words(Status.BOUND))
        offset = executable.start + len(self.setup)
        for place in self._targets:
            self.body[place] += offset
        executable.code = list(map(int, [*self.prologue, *self.stop_words(Status.BOUND), *self.setup, *self.body]))
        executable.launches = {position + offset: step for position, step in executable.launches.items()}
        executable.rollback = None if executable.rollback is None else executable.rollback + offset
        executable.failures = list(self._failures)
        return executable

    def register(self, value: int = 0) -> int:
        self.executable.registers.append(value)
        return len(self.executable.registers) - 1

    def named(self, table: dict[Any, int], name: object) -> int:
        if name not in table:
            table[name] = self.register()
        return table[name]

    def compute(self, code: list[int], op: Op, b: int, c: int, d: int = 0) -> int:
        result = self.register()
        code += [op, result, b, c, d]
        return result

    def move(self, code: list[int], target: int, source: int) -> None:
        code += [Op.MULTIPLY_ADD, target, source, self.size(1), self.size(0)]

    def forget(self) -> None:
        """Call it where a symbol changes, and where paths part or meet."""
        self._fresh.clear()

    def size(self, size: Size) -> int:
        code, known = (self.body, self._fresh) if varies_in_run(size) else (self.prologue, self._known)
        if size in known:
            return known[size]
        if isinstance(size, int):
            if not -(2**63) <= size < 2**63:
                raise LimitError("a tensor has more elements than 64 bits can count")
            return known.setdefault(size, self.register(int(size)))
        result = self.size(size.terms.get((), 0))
        for atoms, factor in ((atoms, factor) for atoms, factor in size.terms.items() if atoms):
            term, *others, last = [self.size(factor), *map(self._atom, atoms)]
            for other in others:
                term = self.compute(code, Op.MULTIPLY_ADD, term, other, self.size(0))
            is_plain = (term, result) == (self.size(1), self.size(0))
            result = last if is_plain else self.compute(code, Op.MULTIPLY_ADD, term, last, result)
        return known.setdefault(size, result)

    def _atom(self, atom: Atom) -> int:
        if not atom.args:
            return self.named(self.executable.symbols, atom.text)
        code, known = (self.body, self._fresh) if any(map(varies_in_run, atom.args)) else (self.prologue, self._known)
        if atom not in known:
            result, *others = map(self.size, atom.args)
            for other in others:
                result = self.compute(code, _FUNCTIONS[atom.kind], result, other)
            known[atom] = result
        return known[atom]

    def failure(self, failure: Failure) -> int:
        return self._failures.setdefault(failure, len(self._failures) + 1)

    def require(self, low: Size, high: Size, failure: Failure) -> None:
        """The run fails unless `low <= high`."""
        code, known = (self.body, self._fresh) if varies_in_run(high - low) else (self.prologue, self._known)
        if (key := (low, high, failure)) not in known:
            known[key], operands = 0, (self.size(low), self.size(high))
            code += [Op.REQUIRE, *operands, self.failure(failure), 0]

    def guard(self, guard: Guard) -> None:
        size, misfit = guard.size, Failure("misfit")
        if guard.relation == "!=":
            code, value = self.body if varies_in_run(size) else self.prologue, self.size(size)
            negated = self.compute(code, Op.MULTIPLY_ADD, value, self.size(-1), self.size(0))
            code += [Op.REQUIRE, self.size(1), self.compute(code, Op.MAXIMUM, value, negated), self.failure(misfit), 0]
            return
        self.require(0, size, misfit)
        if guard.relation == "==":
            self.require(size, 0, misfit)

    @staticmethod
    def stop_words(status: Status) -> list[int]:
        return [Op.STOP, status, 0, 0, 0]

    def jump_unless_less(self, a: int, b: int, target: int = 0) -> int:
        """Returns the place of the target, to be filled in by `land` for a jump forwards."""
        self.body += [Op.UNLESS_LESS, a, b, target, 0]
        self._targets.append(len(self.body) - 2)
        return self._targets[-1]

    def jump(self, target: int = 0) -> int:
        return self.jump_unless_less(self.size(0), self.size(0), target)

    def land(self, *jumps: int) -> None:
        for place in jumps:
            self.body[place] = len(self.body)
        self.forget()

    @contextmanager
    def provided(self, conditions: tuple[Size, ...]) -> Iterator[None]:
        """The enclosed code runs only if none of these is negative."""
        kept = dict(self._fresh)
        skips = [self.jump_unless_less(self.size(-1), self.size(size)) for size in conditions]
        yield
        if skips:
            self.land(*skips)
            self._fresh = kept
