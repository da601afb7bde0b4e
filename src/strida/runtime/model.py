"""The Model that users hold."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Literal

import numpy as np

from strida.errors import InputError, LimitError, ModelError
from strida.executable.run import Observer, Run, Switch
from strida.ir.dtypes import STRING
from strida.ir.graph import Graph, TensorInfo
from strida.runtime.compiled import Compiled
from strida.runtime.inputs import describe, prepare
from strida.runtime.state import State

_flow_logger = logging.getLogger("strida.flow")


@dataclass(frozen=True)
class RunReport:
    """What one run cost."""

    seconds: float
    flops: int  # of the operations as the model states them, along the path that the run took
    memory_bytes: int  # working memory and outputs; weights are not counted
    host_steps: int  # nodes that ran in Python and NumPy instead of in compiled code
    kernels_compiled: int
    resize: Literal["none", "resized", "replanned"]


class _LastRun(threading.local):
    run: Run | None = None
    shapes: list[Any] | None = None


class Model:
    """A loaded model. Make one with `strida.load` or `strida.build`; call it from any number of threads."""

    def __init__(self, compiled: Compiled, memory_limit: int, remake: Callable[[Graph], Model] | None = None) -> None:
        self._compiled, self._memory_limit = compiled, memory_limit
        self._remake = remake  # loads a graph with this model's options; None in models that users never hold
        self._state = State(compiled.initial_state)
        self._switch = Switch()
        self._last = _LastRun()
        self._observer: Observer | None = None  # the profiler sets this on a clone
        self._output_names = [info.name for info in compiled.outputs]
        self._repeats_a_result = len(set(compiled.results)) < len(compiled.results)  # as an output and as state

    @property
    def inputs(self) -> list[TensorInfo]:
        return list(self._compiled.inputs)

    @property
    def outputs(self) -> list[TensorInfo]:
        return list(self._compiled.outputs)

    @property
    def metadata(self) -> dict[str, str]:
        """What the file says of itself, such as "labels", "mean" and "std"."""
        return dict(self._compiled.metadata)

    @property
    def signatures(self) -> list[str]:
        """The names of the file's entry points, if it has any."""
        return list(self._compiled.signatures)

    def signature(self, name: str) -> Model:
        """An entry point of the same file. It shares this model's state, and `cancel` stops both."""
        other = Model(self._compiled.sibling(name), self._memory_limit, self._remake)
        with self._state._lock:
            self._state._arrays = other._state._arrays | self._state._arrays
            self._state._initial |= other._compiled.initial_state
        other._state, other._switch = self._state, self._switch
        return other

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(f"{i.name}: {describe(i)}" for i in side) for side in (self.inputs, self.outputs))
        return f"<strida.Model ({inputs}) -> ({outputs})>"

    def run(self, inputs: Mapping[str, Any], timeout: float | None = None) -> dict[str, Any]:
        """The outputs by name, in the model's order. They are the caller's to keep."""
        if timeout is not None and not isinstance(timeout, Real):
            raise InputError(f"timeout must be a number of seconds, not {timeout!r}")
        run = Run(self._switch, timeout, self._memory_limit)
        compiled, last, run.observer = self._compiled, self._last, self._observer
        if compiled.sharing and isinstance(inputs, Mapping):
            borrowed = {name: x for name, value in inputs.items() if (x := compiled.sharing.borrow(value)) is not None}
            inputs, run.stays_on_device = {**inputs, **borrowed}, bool(borrowed)
        results, shapes = self._run_with_state(inputs, run) if compiled.initial_state else self._run(inputs, {}, run)
        outputs = {name: results[place] for place, name in enumerate(self._output_names)}
        if run.stays_on_device:
            outputs = {name: self._lent(x) for name, x in outputs.items()}
        run.resized, run.ended = last.shapes is not None and shapes != last.shapes, time.perf_counter()
        last.shapes, last.run = shapes, run
        return outputs

    def _lent(self, result: Any) -> Any:
        assert self._compiled.sharing
        is_tensor = isinstance(result, np.ndarray) and result.dtype != STRING
        return self._compiled.sharing.lend(result) if is_tensor else result

    def _run_with_state(self, inputs: Mapping[str, Any], run: Run) -> tuple[list[Any], list[Any]]:
        """Runs take turns, so that each sees the state that the one before it left."""
        state = self._state
        while not state._lock.acquire(timeout=0.02):
            run.poll()
        try:
            own = {name: state._arrays[name] for name in self._compiled.initial_state}
            results, shapes = self._run(inputs, own, run)
            new = dict(zip(own, map(np.asarray, results[len(self._output_names) :]), strict=True))
            state._arrays = state._arrays | new
        finally:
            state._lock.release()
        return results, shapes

    def _run(self, inputs: Mapping[str, Any], state: dict[str, Any], run: Run) -> tuple[list[Any], list[Any]]:
        """Gives the outputs followed by the new state, and the shapes of the inputs."""
        tracing = run.observer is not None or _flow_logger.isEnabledFor(logging.DEBUG)
        if not tracing and (shortcut := self._compiled.shortcuts.find(inputs, state)):
            launch, names, places, shapes = shortcut
            values = {**inputs, **state} if state else inputs
            made = launch([values[name] for name in names], run)
            results = [made[place] for place in places]
            return _owned(results, set()) if self._repeats_a_result else results, shapes
        values = prepare(self._compiled.inputs, inputs, run.stays_on_device)
        return self._execute(values | state, run, tracing), [getattr(x, "shape", None) for x in values.values()]

    def _execute(self, values: dict[str, Any], run: Run, tracing: bool) -> list[Any]:
        compiled = self._compiled
        executor = compiled.tracing_executor if tracing else compiled
        try:
            return _owned(executor.run(dict(values), run), set(map(id, values.values())))
        except MemoryError as error:
            raise LimitError(f"the run does not fit in memory: {error}") from error
        except ModelError as error:
            open_sizes = [i.name for i in compiled.inputs if i.shape is None or str in map(type, i.shape)]
            if not open_sizes:
                raise
            given = ", ".join(f"{name!r} {list(getattr(values[name], 'shape', ()))}" for name in open_sizes[:8])
            raise InputError(f"{error} (the inputs were {given})") from error

    def __call__(self, *args: Any, **named: Any) -> Any:
        """Runs on arrays, or adds the model to a graph if given expressions. Several outputs make a tuple."""
        names = [info.name for info in self._compiled.inputs]
        if len(args) > len(names):
            raise InputError(f"the model takes {len(names)} input(s), {', '.join(map(repr, names))}; got {len(args)}")
        if twice := named.keys() & names[: len(args)]:
            raise InputError(f"the input {min(twice)!r} was given both by position and by name")
        inputs = dict(zip(names, args, strict=False)) | named
        lazy = next((value for value in inputs.values() if hasattr(value, "_splice")), None)
        results = self.run(inputs).values() if lazy is None else lazy._splice(self._current_graph(), inputs)
        return next(iter(results)) if len(results) == 1 else tuple(results)

    @property
    def last_run(self) -> RunReport | None:
        """The calling thread's last finished run of this model, or None before it has made one."""
        if (run := self._last.run) is None:
            return None
        resize: Any = "replanned" if run.replanned else "resized" if run.resized else "none"
        seconds = run.ended - run.started
        return RunReport(seconds, run.flops, run.memory_bytes, run.host_steps, run.kernels_compiled, resize)

    @property
    def state(self) -> State:
        return self._state

    @state.setter
    def state(self, values: Mapping[str, Any]) -> None:
        self._state.update(values)

    def reset_state(self) -> None:
        with self._state._lock:
            self._state._arrays = dict(self._state._initial)

    def clone(self) -> Model:
        """A model that shares this one's weights and code. Its state starts as a copy of this one's."""
        twin = Model(self._compiled, self._memory_limit, self._remake)
        twin._state = State(self._state._initial)
        twin._state._arrays = dict(self._state._arrays)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the graph, weights, state and options. Its receiver compiles them for its own processor."""
        return self._remake, (self._compiled.graph,), self._state._arrays

    def __setstate__(self, arrays: Mapping[str, Any]) -> None:
        self._state.update(arrays)

    def cancel(self) -> None:
        """Stops this model's runs that are under way, in any thread. Each raises `Stopped`."""
        self._switch.throws += 1

    def to_bytes(self) -> bytes:
        """The model as standard ONNX, with its state bindings and the current state."""
        from strida.formats import onnx_writer

        return onnx_writer.to_bytes(self._current_graph())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes what `to_bytes` gives, atomically. Above 2 GB, the weights go to a second file beside it."""
        from strida.formats import onnx_writer

        onnx_writer.save(self._current_graph(), path)

    def _current_graph(self) -> Graph:
        graph = self._compiled.graph
        return replace(graph, initializers=graph.initializers | self._state._arrays)


def _owned(results: Sequence[Any], taken: set[int]) -> list[Any]:
    """Copies the results that are inputs, weights, views or repeats, so that each has memory of its own."""
    owned: list[Any] = []
    for result in results:
        if isinstance(result, list):
            result = [np.array(item) for item in result]
        elif result is not None and (getattr(result, "base", None) is not None or id(result) in taken):
            result = np.array(result, order="C")
        taken.add(id(result))
        owned.append(result)
    return owned
