"""The Model that users hold."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

from strida.errors import InputError
from strida.ir.graph import Graph, TensorInfo
from strida.runtime.inputs import describe
from strida.runtime.run import Event, Run
from strida.runtime.session import Session
from strida.runtime.state import State, Variables


@dataclass(frozen=True)
class RunReport:
    """What one run cost."""

    seconds: float
    flops: int  # of the operations as the model states them, along the path that the run took
    memory_bytes: int  # working memory and outputs; weights are not counted
    host_steps: int  # nodes that ran in Python and NumPy instead of in compiled code
    kernels_compiled: int
    resize: Literal["none", "resized", "replanned"]


def session_of(model: Model) -> Session:
    """The way in for Strida's own tools."""
    return model._session


def remade(model: Model, graph: Graph, variables: Variables | None = None) -> Model:
    """Another graph, with the model's options. It may keep its state among these variables."""
    return model._remake(graph) if variables is None else model._remake(graph, variables=variables)


class Model:
    """A loaded model. Make one with `strida.load` or `strida.build`; call it from any number of threads."""

    def __init__(self, session: Session, remake: Callable[..., Model]) -> None:
        self._session, self._compiled = session, session.compiled
        self._remake = remake  # loads a graph with this model's options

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
        return Model(self._session.sibling(name), self._remake)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(f"{i.name}: {describe(i)}" for i in side) for side in (self.inputs, self.outputs))
        return f"<strida.Model ({inputs}) -> ({outputs})>"

    def run(
        self,
        inputs: Mapping[str, Any],
        timeout: float | None = None,
        *,
        out: Mapping[str, Any] | None = None,
        stop: Event | None = None,
    ) -> dict[str, Any]:
        """The outputs by name, in the model's order. They are the caller's to keep.

        `out` gives arrays to fill, for some outputs. Setting `stop`, such as a `threading.Event`, ends this run alone.
        """
        session, is_ordinary = self._session, timeout is None and out is None and stop is None
        if is_ordinary and (outputs := session.run_routine(inputs)) is not None:
            return outputs
        if timeout is not None and not isinstance(timeout, Real):
            raise InputError(f"timeout must be a number of seconds, not {timeout!r}")
        run = Run(session.token, session.memory_limit, timeout, stop)
        run.is_ordinary = is_ordinary
        if stop is not None:
            if not callable(getattr(stop, "is_set", None)):
                raise InputError(f"stop must be an event, such as a threading.Event, not {stop!r}")
            run.poll()
        return session.run(inputs, run, out)

    def prepare(self, inputs: Mapping[str, Any] | None = None, /, **sizes: int | Iterable[int]) -> None:
        """Compiles every plan that calls with these open sizes need, as in `prepare(batch=range(1, 33), length=128)`.

        `inputs` gives the content of those inputs whose content decides a shape or a branch.
        """
        from strida.runtime.ahead import prepare

        prepare(self._session, inputs or {}, sizes)

    def __call__(self, *args: Any, **named: Any) -> Any:
        """Runs on arrays, or adds the model to a graph if given expressions. Several outputs make a tuple."""
        names = [info.name for info in self._compiled.inputs]
        if len(args) > len(names):
            raise InputError(f"the model takes {len(names)} input(s), {', '.join(map(repr, names))}; got {len(args)}")
        if named and (twice := named.keys() & names[: len(args)]):
            raise InputError(f"the input {min(twice)!r} was given both by position and by name")
        inputs = dict(zip(names, args, strict=False)) | named
        for value in inputs.values():
            if hasattr(value, "_splice"):
                results = value._splice(self._session.current_graph(), inputs)
                break
        else:
            results = self.run(inputs).values()
        return next(iter(results)) if len(results) == 1 else tuple(results)

    @property
    def last_run(self) -> RunReport | None:
        """The calling thread's last finished run of this model, or None before it has made one."""
        if (run := self._session.last.run) is None:
            return None
        if isinstance(run, tuple):
            return RunReport(*run, 0, 0, "none")
        resize: Any = "replanned" if run.replanned else "resized" if run.resized else "none"
        seconds = run.ended - run.started
        return RunReport(seconds, run.flops, run.memory_bytes, run.host_steps, run.kernels_compiled, resize)

    @property
    def state(self) -> State:
        return State(self._session.variables)

    @state.setter
    def state(self, values: Mapping[str, Any]) -> None:
        self.state.update(values)

    def reset_state(self) -> None:
        self._session.variables.reset()

    def clone(self) -> Model:
        """A model that shares this one's weights and code. Its state starts as a copy of this one's."""
        return Model(self._session.clone(), self._remake)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the graph, weights, state and options. Its receiver compiles them for its own processor."""
        state = self._session.variables.snapshot()
        return self._remake, (self._compiled.graph,), {name: state[name] for name in self._compiled.initial_state}

    def __setstate__(self, arrays: Mapping[str, Any]) -> None:
        self.state.update(arrays)

    def cancel(self) -> None:
        """Stops this model's runs that are under way, in any thread. Each raises `Stopped`."""
        self._session.token.count += 1

    def to_bytes(self) -> bytes:
        """The model as standard ONNX, with its state bindings and the current state."""
        from strida.formats.onnx import writer as onnx_writer

        return onnx_writer.to_bytes(self._session.current_graph())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes what `to_bytes` gives, atomically. Above 2 GB, the weights go to a second file beside it."""
        from strida.formats.onnx import writer as onnx_writer

        onnx_writer.save(self._session.current_graph(), path)
