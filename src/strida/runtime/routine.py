"""The quickest way through a call that keeps coming with the same sizes, as a stream's frames do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from strida import tuning
from strida.executable.format import FIRST_ARRAY, Register
from strida.runtime.execution import Execution, Frame, Unexpected
from strida.runtime.program import START, Binding
from strida.runtime.run import CancellationToken, LastRun, Run
from strida.runtime.shortcuts import DENSE_AND_ALIGNED, Shortcut
from strida.runtime.state import Variables
from strida.runtime.workspace import Workspace

_FLOPS = int(Register.FLOPS)


class _Turn(NamedTuple):
    """Two sets of state take turns at being read and written, so a run makes no arrays for it."""

    frame: Frame  # it points at both
    old_state: dict[str, Any]
    new_state: dict[str, Any]


class Routine:
    """All that such a call needs is laid out ahead, in registers and working memory of its own."""

    def __init__(
        self,
        shortcut: Shortcut,
        inputs: Mapping[str, Any],
        outputs: Sequence[str],
        state: Sequence[str],
        variables: Variables,
    ) -> None:
        binding, arguments, self.shapes = shortcut
        assert isinstance(binding, Binding)
        self.binding, self.program, self.variables = binding, binding.program, variables if state else None
        registers = {name: register for register, name in enumerate(arguments, FIRST_ARRAY)}
        self.inputs = [(name, x.shape, x.dtype, registers.get(name)) for name, x in inputs.items()]
        read = (x.name for x in self.program.conditions.patterns if x.elements is not None)
        self.contents = [(name, inputs[name].tobytes()) for name in read]
        results = [(*x, n) for n, x in enumerate(binding.outputs, FIRST_ARRAY + len(arguments))]
        self.outputs = [(name, *result) for name, result in zip(outputs, results, strict=False)]
        self.workspace = Workspace(self.program.workspaces)
        self.workspace.extend(self.program.slots)

        def turn(old: dict[str, Any], new: dict[str, Any]) -> _Turn:
            self.program.run_prologue(frame := Frame(self.program.image), binding.parameters)
            for name, (*_, register) in zip(state, results[len(outputs) :], strict=True):
                frame.words[register] = id(new[name])
                if name in registers:
                    frame.words[registers[name]] = id(old[name])
            return _Turn(frame, old, new)

        present = variables.values
        spare = present | {name: np.empty_like(present[name]) for name in state}
        self.turns = [(turn(present, spare), turn(spare, present))]  # it is empty while a thread has them
        start = self.program.executable.start, binding.pool_address, tuning.PATIENCE, self.workspace.address
        self.start = START.pack(*start, self.workspace.commands_address)

    @staticmethod
    def suits(shortcut: Shortcut, inputs: Mapping[str, Any], state: Mapping[str, Any]) -> bool:
        """It must be small, change nothing in place, and give state of the shapes that it took."""
        binding = shortcut.launch
        if not isinstance(binding, Binding) or not binding.program.is_plain:
            return False
        new_state = binding.outputs[len(binding.outputs) - len(state) :]
        return (
            binding.memory <= tuning.MOST_ROUTINE_BYTES
            and all(type(x) is np.ndarray for x in (*inputs.values(), *state.values()))
            and all(x.elements is None or x.name in inputs for x in binding.program.conditions.patterns)
            and new_state == [(x.shape, x.dtype) for x in state.values()]
        )

    def run(self, inputs: Any, token: CancellationToken, last: LastRun) -> dict[str, Any] | None:
        """None if the call is not the usual one, or another is under way. Nothing has then changed."""
        started, count, variables = perf_counter(), token.count, self.variables
        if type(inputs) is not dict or len(inputs) != len(self.inputs) or last.shapes is not self.shapes:
            return None
        if variables and not variables.lock.acquire(False):
            return None
        turns = None
        try:
            frame, old_state, new_state = (turns := self.turns.pop())[0]
            if variables and variables.values is not old_state:
                return None
            inputs = inputs.copy()  # another thread could drop an array from the caller's
            words, outputs = frame.words, {}
            for name, shape, dtype, register in self.inputs:
                x = inputs[name]
                if type(x) is not np.ndarray or x.shape != shape or x.dtype != dtype:
                    return None
                if x.flags.num & DENSE_AND_ALIGNED != DENSE_AND_ALIGNED:
                    return None
                if register:
                    words[register] = id(x)
            for name, content in self.contents:
                if inputs[name].tobytes() != content:
                    return None
            for name, shape, dtype, register in self.outputs:
                outputs[name] = x = np.empty(shape, dtype)
                words[register] = id(x)
            frame.bytes[: len(self.start)] = self.start
            if self.binding.pool_address:
                self.program.pool.wake(self.program.native)
            if status := self.program.native.run(self.program.code_address, frame.address):
                (run := Run(token, self.binding.memory)).count = count
                Execution(self.binding, frame, self.workspace, run).finish(status)
            if variables:
                variables.values, turns = new_state, turns[::-1]
            last.run = perf_counter() - started, words[_FLOPS], self.binding.memory
            return outputs
        except (LookupError, Unexpected, MemoryError):  # the long way deals with these
            return None
        finally:
            if turns:
                self.turns.append(turns)
            if variables:
                variables.lock.release()
