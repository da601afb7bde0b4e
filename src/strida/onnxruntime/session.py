"""The InferenceSession."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from strida.background import start_thread
from strida.errors import InputError, StridaError
from strida.onnxruntime import errors
from strida.onnxruntime.binding import IOBinding
from strida.onnxruntime.descriptions import ModelMetadata, NodeArg
from strida.onnxruntime.options import RunOptions, SessionOptions
from strida.onnxruntime.providers import CPU, ProviderOptions, Providers, choose
from strida.onnxruntime.runner import Runner
from strida.onnxruntime.source import Source
from strida.onnxruntime.values import OrtValue, content_of, moved


class InferenceSession:
    """A model, behind onnxruntime's methods. It is compiled when it first runs; call it from any number of threads.

    Its private attributes are onnxruntime's own, since libraries read those, and subclasses add any others.
    """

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
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(f"sess_options is a strida.onnxruntime.SessionOptions, not {sess_options!r}")
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._sess_options = options = sess_options or SessionOptions()
        try:
            source = Source(path_or_bytes, options)
            self._inputs_meta, self._outputs_meta, self._model_meta = source.inputs, source.outputs, source.metadata
            self._overridable_initializers, self._sess = source.defaults, Runner(source, options, operators)
            try:
                chosen = choose(providers or options._providers, provider_options)
            except ValueError as error:  # onnxruntime carries on, so programs that make this mistake exist
                warnings.warn(f"{error}; the model runs on the CPU", stacklevel=2)
                chosen = {CPU: {}}
            self._reset_session(chosen)
            if options.optimized_model_filepath:
                self._sess.model.save(options.optimized_model_filepath)
        except StridaError as error:
            raise errors.translated(error) from error

    def set_providers(
        self, providers: Providers | None = None, provider_options: ProviderOptions | None = None
    ) -> None:
        self._reset_session(choose(providers or (), provider_options))

    def _reset_session(self, chosen: dict[str, dict[str, str]]) -> None:
        device = "cpu" if next(iter(chosen)) == CPU else "cuda"
        if device == "cpu" and self._sess_options._entries.get("session.disable_cpu_ep_fallback") == "1":
            raise errors.Fail("the model would run on the CPU, which session.disable_cpu_ep_fallback forbids")
        self._sess.move_to(device)
        self._providers, self._provider_options = list(chosen), chosen

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """The outputs that are named, or all of them. They are the caller's to keep."""
        results = self._sess.run(output_names, input_feed, run_options)
        outputs = list(map(results.__getitem__, output_names or self._sess.output_names))
        return outputs if self._sess.device == "cpu" else [moved(x, None) for x in outputs]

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
        self._sess.check_is_fed(feeds := dict(input_feed))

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
            raise errors.InvalidBinding("no output is bound")
        try:
            results = self._sess.run(iobinding._outputs, iobinding._inputs, run_options, iobinding._destinations())
        except StridaError as error:
            raise (errors.InvalidBinding if isinstance(error, InputError) else errors.BoundRunFailed)(error) from error
        iobinding._keep(results)

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs_meta)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs_meta)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._overridable_initializers)

    def get_modelmeta(self) -> ModelMetadata:
        return self._model_meta

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._provider_options

    def disable_fallback(self) -> None:
        """A session never moves to another provider by itself."""

    enable_fallback = disable_fallback

    def get_tuning_results(self) -> list[dict[str, Any]]:
        return []

    def set_tuning_results(self, results: Sequence[Mapping[str, Any]], *, error_on_invalid: bool = False) -> None:
        """They choose among onnxruntime's kernels, so they only tune."""

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """These only tune."""

    def end_profiling(self) -> str:
        """The name of the file that the runs so far are written to, or "" if none was being profiled."""
        return self._sess.end_profiling()

    def get_profiling_start_time_ns(self) -> int:
        return self._sess.started_ns
