"""The two ways to get a model: `load` and `build`."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from strida.errors import InputError
from strida.formats.files import ModelFile
from strida.ir.graph import Graph
from strida.limits import PHYSICAL_MEMORY
from strida.runtime.compiled import Compiled, Define, EntryPoint
from strida.runtime.devices import GPUS, Runtime, backend_for
from strida.runtime.inputs import Shapes, checked_shapes, nearest
from strida.runtime.model import Model
from strida.runtime.session import Session
from strida.runtime.state import Variables

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch.export import ExportedProgram

    from strida.expr.expression import Expr, Operand


class Options(TypedDict, total=False):
    """The keywords of `load` and `build`."""

    device: str  # "cpu" unless given
    threads: int | None  # the cores that this process may use, unless given
    precision: str
    outputs: Sequence[str] | None  # any tensors of the model, in place of its own outputs
    memory_limit: int | None  # bytes of working memory and outputs for one run
    placement: Mapping[str, str] | None  # another device for some nodes, by their names or their operators
    runtime: Runtime | None  # in place of `device` and `threads`
    operators: Mapping[str, Callable[..., Any]] | None  # functions over expressions, by "domain::Name"


def load(
    source: str | os.PathLike[str] | bytes | ModelProto | ExportedProgram,
    *,
    signature: str | None = None,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    **options: Unpack[Options],
) -> Model:
    """Opens a model from a path, bytes, "hf://owner/repo/file", an ONNX ModelProto or PyTorch's ExportedProgram.

    It is compiled when it first runs. `signature` picks one of a TFLite model's entry points. `shapes` replaces the
    declared shapes of some inputs; a name in place of a number opens that size.
    """
    if getattr(getattr(source, "DESCRIPTOR", None), "full_name", "") == "onnx.ModelProto":
        from strida.formats.onnx.reader import serialized

        source = serialized(source)
    if any(kind.__module__.startswith("torch.") for kind in type(source).__mro__) and signature is None:
        from strida.formats.torch.exported import file_of

        return model_of(file_of(source, opened := checked_shapes(shapes or {})), options, None, opened)
    if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
        raise InputError(f"load takes a path, bytes, a ModelProto or an ExportedProgram, not a {type(source).__name__}")
    return model_of(ModelFile.open(source), options, signature, checked_shapes(shapes or {}))


def build(
    results: Mapping[str, Operand], /, updates: Mapping[Expr, Operand] | None = None, **options: Unpack[Options]
) -> Model:
    """Makes a model of expressions, given by output name. Its inputs come in the order in which they were made.

    `updates` makes parameters into state: after each run, every one takes the value that it maps to.
    """
    from strida.expr.assembly import graph_of

    return model_of(graph_of(results, updates or {}), options)


def model_of(
    source: Graph | ModelFile,
    options: Options,
    signature: str | None = None,
    shapes: Shapes | None = None,
    variables: Variables | None = None,
) -> Model:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    runtime = options.get("runtime") or Runtime(options.get("device", "cpu"), options.get("threads"))
    device, threads = options.get("device", "auto"), options.get("threads") or runtime.threads
    if device not in ("auto", runtime.device) or threads != runtime.threads:
        raise InputError(f"device and threads come from the runtime, which is {runtime}")
    outputs, limit = options.get("outputs"), options.get("memory_limit")
    if limit is not None and not isinstance(limit, Real):
        raise InputError(f"memory_limit must be a number of bytes, not {limit!r}")
    pins = options.get("placement") or {}
    if not isinstance(pins, Mapping) or not all(device in ("cpu", *GPUS) for device in pins.values()):
        raise InputError(f"placement must map nodes or operators to one of cpu, {', '.join(GPUS)}; got {pins!r}")
    backend = backend_for(runtime, options.get("precision", "fp32"), pins.values())
    outputs = None if outputs is None else (outputs,) if isinstance(outputs, str) else tuple(outputs)
    compiled = Compiled(source, backend, EntryPoint(signature, outputs, shapes), pins, _definitions(options))
    if pins:
        _check_pins(pins, compiled.graph)
    # What was left to this machine, such as the number of threads, is left to the one that unpickles the model.
    portable = options | Options(runtime=None, outputs=None, operators=None)
    if options.get("runtime"):
        portable |= Options(device=runtime.device, threads=runtime.threads)
    session = Session(compiled, PHYSICAL_MEMORY if limit is None else limit, variables)
    return Model(session, functools.partial(model_of, options=portable))


def _definitions(options: Options) -> Define | None:
    if not (operators := options.get("operators")):
        return None
    from strida.expr.definitions import Definitions

    return Definitions(operators)


def _check_pins(pins: Mapping[str, str], graph: Graph) -> None:
    names = {name for part in graph.walk() for node in part.nodes for name in (node.op, node.known_as)}
    for name in pins:
        if name not in names:
            raise InputError(f"placement names {name!r}, which is no node or operator in use{nearest(name, names)}")
