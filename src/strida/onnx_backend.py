"""ONNX's standard backend interface. Pass this module wherever a backend is expected, such as to ONNX's test runner."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from strida.api import load
from strida.errors import DeviceError, InputError
from strida.runtime.devices import open_gpu
from strida.runtime.model import Model

__all__ = ["Prepared", "prepare", "run_model", "run_node", "supports_device"]


class Prepared(base.BackendRep):
    """A model that is ready to run."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """Takes a list, a dict or one array. The outputs can be indexed by position or by name."""
        results = self.model.run(_by_name([info.name for info in self.model.inputs], inputs), **options)
        outputs: tuple[Any, ...] = base.namedtupledict("Outputs", list(results))(*results.values())
        return outputs


def supports_device(device: str) -> bool:
    """`device` is in ONNX's notation, such as "CPU" or "CUDA:1"."""
    if device in ("CUDA", "CUDA:0"):
        with suppress(DeviceError):
            return bool(open_gpu("cuda"))
    return device.partition(":")[0] == "CPU"


def prepare(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> Prepared:
    """`options` are those of `strida.load`. The tolerances that ONNX's test runner passes along are ignored."""
    if not supports_device(device):
        raise DeviceError(f"Strida's ONNX backend runs on 'CPU', and on 'CUDA' where there is one, not on {device!r}")
    options = {key: value for key, value in options.items() if key not in ("rtol", "atol")}
    options |= {"device": "cuda"} if device.startswith("CUDA") else {}
    return Prepared(load(model.SerializeToString(), **options))


def run_model(model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any) -> tuple[Any, ...]:
    """Prepares a model and runs it once."""
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Any,
    device: str = "CPU",
    outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
    opset_version: int | None = None,
    **options: Any,
) -> tuple[Any, ...]:
    """Runs one operator on tensors, by default in its newest version. `outputs_info` is not needed."""
    feeds = {name: np.asarray(x) for name, x in _by_name(list(filter(None, node.input)), inputs).items()}
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    opset = helper.make_opsetid(node.domain, opset_version or (1 if node.domain else onnx.defs.onnx_opset_version()))
    model = helper.make_model(helper.make_graph([node], node.op_type, declared, results), opset_imports=[opset])
    return run_model(model, feeds, device, **options)


def _by_name(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    listed = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(listed) > len(names):
        raise InputError(f"the model takes {len(names)} input(s); got {len(listed)}")
    return dict(zip(names, listed, strict=False))
