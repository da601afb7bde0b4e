"""The InferenceSession."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from strida.api import Options, model_of
from strida.background import start_thread
from strida.errors import StridaError
from strida.formats.files import ModelFile
from strida.onnxruntime import errors
from strida.onnxruntime.binding import IOBinding
from strida.onnxruntime.descriptions import ModelMetadata, NodeArg
from strida.onnxruntime.options import RunOptions, SessionOptions
from strida.onnxruntime.profiler import Profiler
from strida.onnxruntime.providers import CPU, ProviderOptions, Providers, choose
from strida.onnxruntime.source import Source
from strida.onnxruntime.values import OrtValue, content_of, moved
from strida.runtime.inputs import nearest
from strida.runtime.model import Model, session_of


class InferenceSession:
    """A model, behind onnxruntime's methods. It is compiled when it first runs; call it from any number of threads."""

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: ProviderOptions | None = None,
        *,
        operators: Mapping[str, Callable[..., Any]] | None = None,
        **tuning: Any,
    ) -> None:
        """`operators` is that of `strida.load`. onnxruntime's further keywords only tune it."""
        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            raise TypeError(f"a session takes a path or bytes, not a {type(path_or_bytes).__name__}")
        # Private to onnxruntime, but libraries read them.
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._sess_options = options = sess_options or SessionOptions()
        self._threads, self._operators = max(options.intra_op_num_threads, 0) or None, operators
        self._profiler = Profiler(options.profile_file_prefix) if options.enable_profiling else None
        self._started_ns = self._profiler.started_ns if self._profiler else 0
        try:
            self._source = Source(path_or_bytes, options)
            self._defaults = frozenset(arg.name for arg in self._source.defaults)
            self._output_names = [arg.name for arg in self._source.outputs]
            self._known_outputs = frozenset(self._output_names)
            self.set_providers(providers or options._providers, provider_options)
            if options.optimized_model_filepath:
                self._model.save(options.optimized_model_filepath)
        except StridaError as error:
            raise errors.translated(error) from error

    def set_providers(
        self, providers: Providers | None = None, provider_options: ProviderOptions | None = None
    ) -> None:
        chosen = choose(providers or (), provider_options)
        device = "cpu" if next(iter(chosen)) == CPU else "cuda"
        if device == "cpu" and self._sess_options._entries.get("session.disable_cpu_ep_fallback") == "1":
            raise errors.Fail("the model would run on the CPU, which session.disable_cpu_ep_fallback forbids")
        self._model = self._load(self._source.file, device)
        self._providers, self._device = chosen, device
        self._variants: dict[frozenset[str], Model] = {}  # by the initializers that are fed

    def _load(self, file: ModelFile, device: str) -> Model:
        model = model_of(file, Options(device=device, threads=self._threads, operators=self._operators))
        session_of(model).observer = self._profiler.observe if self._profiler else None
        return model

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """The outputs that are named, or all of them. They are the caller's to keep."""
        outputs = self._picked(self._run(output_names, input_feed, run_options), output_names)
        return outputs if self._device == "cpu" else [moved(x, None) for x in outputs]

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        feeds = {name: content_of(value) for name, value in input_dict_ort_values.items()}
        return list(map(OrtValue, self.run(output_names, feeds, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Returns at once. Another thread calls `callback(outputs, user_data, error)`; `error` is "" on success."""
        self._check_is_fed(feeds := dict(input_feed))

        def work() -> None:
            try:
                outputs = self.run(output_names, feeds, run_options)
            except Exception as error:  # whoever waits for the callback must hear of it
                callback([], user_data, str(error) or repr(error))
            else:
                callback(outputs, user_data, "")

        if start_thread(work, name="strida-run") is None:
            work()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if not iobinding._outputs:
            raise errors.InvalidArgument("no output is bound")
        iobinding._keep(
            self._run(iobinding._outputs, iobinding._inputs, run_options, iobinding._destinations() or None)
        )

    def _run(
        self,
        names: Iterable[str] | None,
        feeds: Mapping[str, Any],
        options: RunOptions | None,
        out: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Like onnxruntime, it computes all the outputs whichever are named. So one plan serves every choice."""
        if names and not self._known_outputs.issuperset(names):
            name = next(name for name in names if name not in self._known_outputs)
            raise errors.InvalidArgument(f"the model has no output {name!r}{nearest(name, self._output_names)}")
        try:
            model = self._variant(feeds) if self._defaults else self._model
            return model.run(feeds, out=out, stop=options)
        except StridaError as error:
            self._check_is_fed(feeds)
            raise errors.translated(error) from error

    def _picked(self, results: Mapping[str, Any], names: Sequence[str] | None) -> list[Any]:
        return list(map(results.__getitem__, names or self._output_names))

    def _variant(self, feeds: Mapping[str, Any]) -> Model:
        """An initializer stays a constant, with all that gains, in the calls that do not feed it."""
        if not (fed := self._defaults.intersection(feeds)):
            return self._model
        if fed not in self._variants:
            self._variants[fed] = self._load(self._source.with_inputs(fed), self._device)
        return self._variants[fed]

    def _check_is_fed(self, feeds: Mapping[str, Any]) -> None:
        needed = (arg.name for arg in self._source.inputs if not arg.type.startswith("optional"))
        if isinstance(feeds, Mapping) and (missing := [name for name in needed if name not in feeds]):
            raise errors.MissingInput(f"the inputs {missing} are missing; those given are {list(feeds)}") from None

    def get_inputs(self) -> list[NodeArg]:
        return list(self._source.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._source.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._source.defaults)

    def get_modelmeta(self) -> ModelMetadata:
        return self._source.metadata

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._providers

    def disable_fallback(self) -> None:
        """A session never moves to another provider by itself."""

    enable_fallback = disable_fallback

    def end_profiling(self) -> str:
        """The name of the file that the runs so far are written to, or "" if none was being profiled."""
        profiler, self._profiler = self._profiler, None
        for model in (self._model, *self._variants.values()):
            session_of(model).observer = None
        return profiler.finish() if profiler else ""

    def get_profiling_start_time_ns(self) -> int:
        return self._started_ns
