"""Inputs and outputs that are bound to memory ahead of a run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from strida.devices.gpu import Gpu
from strida.onnxruntime import errors
from strida.onnxruntime.descriptions import NodeArg
from strida.onnxruntime.values import OrtValue, as_dtype, content_of, gpu_called, moved, tensor_at


class _Described(Protocol):
    def get_inputs(self) -> Sequence[NodeArg]: ...

    def get_overridable_initializers(self) -> Sequence[NodeArg]: ...


class IOBinding:
    """Kernels read and write the bound memory where it lies. The caller keeps what is bound by address alive."""

    def __init__(self, session: _Described) -> None:
        self._accepted = {arg.name for arg in (*session.get_inputs(), *session.get_overridable_initializers())}
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, OrtValue] = {}  # in the order in which they were first bound
        self._allocated: dict[str, Gpu | None] = {}  # the outputs for which each run finds memory, and where

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        if name not in self._accepted:
            raise errors.InvalidBinding(f"the model has no input {name!r}")
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, content_of(ortvalue))

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        gpu = gpu_called(device_type, device_id)
        self.bind_cpu_input(name, tensor_at(buffer_ptr, shape, as_dtype(element_type), gpu))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue
        self._allocated.pop(name, None)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without `buffer_ptr`, each run gives a new tensor on that device."""
        gpu = gpu_called(device_type, device_id)
        if buffer_ptr is None:
            self._outputs[name], self._allocated[name] = OrtValue(None), gpu
        elif element_type is None or shape is None:
            raise ValueError("an output that is bound to an address needs element_type and shape")
        else:
            self.bind_ortvalue_output(name, OrtValue(tensor_at(buffer_ptr, shape, as_dtype(element_type), gpu)))

    def get_outputs(self) -> list[OrtValue]:
        return list(self._outputs.values())

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [np.array(value) if value.is_tensor() else content_of(value) for value in self._outputs.values()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._allocated.clear()

    def synchronize_inputs(self) -> None:
        """A run begins after the work on the default stream, so there is nothing to wait for."""

    def synchronize_outputs(self) -> None:
        """A run has finished when it returns."""

    def _destinations(self) -> dict[str, Any] | None:
        return {name: content_of(x) for name, x in self._outputs.items() if name not in self._allocated} or None

    def _keep(self, results: Mapping[str, Any]) -> None:
        self._outputs |= {name: OrtValue(moved(results[name], gpu)) for name, gpu in self._allocated.items()}
