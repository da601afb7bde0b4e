"""The Strida models behind a session."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from strida.api import Options, model_of
from strida.errors import StridaError
from strida.formats.files import ModelFile
from strida.onnxruntime import errors
from strida.onnxruntime.options import RunOptions, SessionOptions
from strida.onnxruntime.profiler import Profiler
from strida.onnxruntime.source import Source
from strida.onnxruntime.values import content_of
from strida.runtime.inputs import nearest
from strida.runtime.model import Model, session_of


class Runner:
    """Most calls go to one model. Those that ask for more than its file declares each get a variant of it."""

    def __init__(
        self, source: Source, options: SessionOptions, operators: Mapping[str, Callable[..., Any]] | None
    ) -> None:
        self.source = source
        self.options = Options(threads=max(int(options.intra_op_num_threads), 0) or None, operators=operators)
        self.profiler = Profiler(options.profile_file_prefix) if options.enable_profiling else None
        self.started_ns = self.profiler.started_ns if self.profiler else 0
        self.defaults = frozenset(arg.name for arg in source.defaults)
        self.output_names = [arg.name for arg in source.outputs]
        self.known_outputs = frozenset(self.output_names)

    def move_to(self, device: str) -> None:
        self.model = self._load(self.source.file, device)
        self.device = device
        self.scalars = [info.name for info in self.model.inputs if info.shape == () and info.kind == "tensor"]
        self.variants: dict[object, Model] = {}

    def _load(self, file: ModelFile, device: str) -> Model:
        model = model_of(file, self.options | Options(device=device))
        session_of(model).observer = self.profiler.observe if self.profiler else None
        return model

    def run(
        self,
        names: Iterable[str] | None,
        feeds: Mapping[str, Any],
        options: RunOptions | None,
        out: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Like onnxruntime, it computes all the outputs whichever are named. So one plan serves every choice."""
        if isinstance(names, str):
            raise TypeError(f"output_names is a list of names or None, not {names!r}")
        if names and not self.known_outputs.issuperset(names):
            name = next(name for name in names if name not in self.known_outputs)
            raise errors.InvalidArgument(f"the model has no output {name!r}{nearest(name, self.output_names)}")
        try:
            return self._model_for(feeds).run(feeds, out=out, stop=options)
        except StridaError as error:
            self.check_is_fed(feeds)
            raise errors.translated(error, in_run=True) from error

    def _model_for(self, feeds: Mapping[str, Any]) -> Model:
        """An initializer stays a constant, with all that gains, in the calls that do not feed it.

        onnxruntime lets a tensor of any shape stand for a scalar, and programs rely on that.
        """
        if not (self.defaults or self.scalars) or not isinstance(feeds, Mapping):
            return self.model
        fed = self.defaults.intersection(feeds)
        shaped = frozenset(name for name in self.scalars if np.ndim(content_of(feeds.get(name))))
        if not (fed or shaped):
            return self.model
        if (fed, shaped) not in self.variants:
            self.variants[fed, shaped] = self._load(self.source.with_inputs(fed, shaped), self.device)
        return self.variants[fed, shaped]

    def check_is_fed(self, feeds: Mapping[str, Any]) -> None:
        needed = (arg.name for arg in self.source.inputs if not arg.type.startswith("optional"))
        if isinstance(feeds, Mapping) and (missing := [name for name in needed if name not in feeds]):
            raise errors.MissingInput(f"the inputs {missing} are missing; those given are {list(feeds)}") from None

    def end_profiling(self) -> str:
        profiler, self.profiler = self.profiler, None
        for model in (self.model, *self.variants.values()):
            session_of(model).observer = None
        return profiler.finish() if profiler else ""
