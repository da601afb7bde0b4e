"""Takes ATen graphs and tensors from PyTorch's own objects."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import _disable_current_modes

from strida.errors import UnsupportedError
from strida.formats.torch.aten import AtenGraph, Call, Variable
from strida.ir.dtypes import BOOL, FLOAT64, INT64, Array, DType, named

_NUMBERS = {torch.SymInt: INT64, torch.SymFloat: FLOAT64, torch.SymBool: BOOL, int: INT64, float: FLOAT64, bool: BOOL}
_STAND_IN = 2  # for a size that depends on data


def dtype_of(dtype: torch.dtype) -> DType:
    try:
        return named(str(dtype).removeprefix("torch."))
    except TypeError:
        raise UnsupportedError(f"{dtype} is not supported") from None


def array_of(tensor: torch.Tensor) -> Array:
    """The same memory, if the tensor lies on the CPU."""
    if tensor.layout != torch.strided or tensor.is_meta or type(tensor.data) is not torch.Tensor:
        raise UnsupportedError(f"Strida needs dense tensors with values, not {tensor.type()} of {type(tensor)}")
    tensor, dtype = tensor.detach().cpu().resolve_conj().resolve_neg(), dtype_of(tensor.dtype)
    if dtype.isbuiltin == 1:
        return np.from_dlpack(tensor)
    return np.from_dlpack(tensor.view(getattr(torch, f"int{8 * dtype.itemsize}"))).view(dtype)


def traced(function: Any, fakes: list[Any], pre_dispatch: bool = True) -> torch.fx.GraphModule:
    """By default above PyTorch's dispatcher, as `torch.export` does, where attention and linear layers are whole."""
    return make_fx(function, tracing_mode="symbolic", pre_dispatch=pre_dispatch, _allow_non_fake_inputs=True)(*fakes)


def aten_graph(module: torch.fx.GraphModule, keep_fakes: bool = False) -> AtenGraph:
    graph, values = AtenGraph([], [], []), dict[torch.fx.Node, Any]()

    def argument(x: Any) -> Any:
        if isinstance(x, list | tuple):
            return [argument(item) for item in x]
        if isinstance(x, torch.fx.Node):
            return values[x]
        if isinstance(x, torch.dtype):
            return dtype_of(x)
        if type(x) in (torch.SymInt, torch.SymFloat, torch.SymBool):  # one that has turned out to be constant
            return x.node.pytype(x.node.expr)
        return None if isinstance(x, torch.device | torch.layout | torch.memory_format) else x

    for node in module.graph.nodes:
        fake = node.meta.get("val")
        if node.op == "placeholder":
            is_constant = isinstance(fake, int | float)
            graph.inputs.append(None if is_constant else variable_of(node.name, fake, keep_fakes))
            values[node] = fake if is_constant else graph.inputs[-1]
        elif node.op == "output":
            outputs = argument(node.args[0])
            graph.outputs = outputs if isinstance(outputs, list) else [outputs]
        elif node.op == "get_attr":
            attribute = operator.attrgetter(node.target)(module)
            if isinstance(attribute, torch.Tensor):
                with _disable_current_modes():
                    graph.constants[node.name] = np.array(array_of(attribute))
                values[node] = variable_of(
                    node.name, attribute if fake is None else fake, keep_fakes and fake is not None
                )
            else:
                values[node] = (
                    aten_graph(attribute, keep_fakes) if isinstance(attribute, torch.fx.GraphModule) else None
                )
        elif node.target is operator.getitem:
            values[node] = values[node.args[0]][node.args[1]]
        elif node.op == "call_function":
            if isinstance(fake, list | tuple):
                values[node] = results = [variable_of(f"{node.name}.{n}", x, keep_fakes) for n, x in enumerate(fake)]
            else:
                values[node] = variable_of(node.name, fake, keep_fakes)
                results = [values[node]]
            keywords = {key: argument(x) for key, x in node.kwargs.items()}
            graph.calls.append(Call(*_name_of(node.target), tuple(argument(node.args)), keywords, tuple(results)))
    return graph


def _name_of(target: Any) -> tuple[str, str]:
    if isinstance(target, torch._ops.OpOverload):
        op, _, overload = str(target).rpartition(".")
        return op, overload
    is_flow = isinstance(target, torch._ops.HigherOrderOperator)
    return f"{'higher_order' if is_flow else target.__module__}.{target.__name__}", ""


def variable_of(name: str, fake: Any, keep_fake: bool = False) -> Variable | None:
    kept = fake if keep_fake else None
    if isinstance(fake, torch.Tensor):
        shape, strides = (tuple(map(_traced, sizes)) for sizes in (fake.shape, fake.stride()))
        sizes, offset = tuple(map(_formula, fake.shape)), _traced(fake.storage_offset())
        return Variable(name, dtype_of(fake.dtype), sizes, None, shape, strides, offset, fake=kept)
    if type(fake) in _NUMBERS:
        return Variable(name, _NUMBERS[type(fake)], formula=str(_formula(fake)), traced_number=_traced(fake), fake=kept)
    return None


def _formula(number: Any) -> Any:
    if isinstance(number, int | float):
        return number
    return int(expr) if (expr := number.node.expr).is_Integer else str(expr)


def _traced(number: Any) -> Any:
    if isinstance(number, int | float):
        return number
    return _STAND_IN if number.node.hint is None else number.node.hint
