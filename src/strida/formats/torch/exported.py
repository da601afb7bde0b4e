"""Reads an ExportedProgram that is in memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch.export.graph_signature import InputKind

from strida.errors import InputError
from strida.formats.files import ModelFile
from strida.formats.fingerprint import as_file
from strida.formats.torch.aten import Program
from strida.formats.torch.fx import array_of, aten_graph
from strida.formats.torch.interface import graph_of

_WEIGHTS = InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR


def file_of(source: object, shapes: Mapping[str, Sequence[int | str]]) -> ModelFile:
    if isinstance(source, torch.nn.Module):
        raise InputError(
            f"{type(source).__name__} is a PyTorch module, which has no graph until it is traced. Write "
            'strida.load(torch.export.export(module.eval(), (example,))), or torch.compile(module, backend="strida")'
        )
    if not isinstance(source, torch.export.ExportedProgram):
        raise InputError(f"of PyTorch's objects, load takes an ExportedProgram, not a {type(source).__name__}")
    return as_file(graph_of(_program_of(source), shapes))


def _program_of(exported: torch.export.ExportedProgram) -> Program:
    """It holds copies of the weights, so that it stays as it is when the module changes."""
    signature, stored = exported.graph_signature, exported.state_dict | exported.constants
    specs = [spec for spec in signature.input_specs if spec.kind in _WEIGHTS]
    if empty := [spec.target for spec in specs if stored[spec.target].is_meta]:
        raise InputError(f"the program holds no values for {empty[0]}, which lies on the meta device")
    weights = {spec.arg.name: (spec.target, np.array(array_of(stored[spec.target]))) for spec in specs}
    inputs = {spec.target: spec.arg.name for spec in specs}
    writes = {
        position: spec.target if spec.kind.name == "USER_INPUT_MUTATION" else inputs[spec.target]
        for position, spec in enumerate(signature.output_specs)
        if spec.kind.name.endswith("_MUTATION")
    }
    ranges = {
        str(symbol): (int(x.lower) if x.lower.is_Integer else None, int(x.upper) if x.upper.is_Integer else None)
        for symbol, x in exported.range_constraints.items()
    }
    return Program(aten_graph(exported.graph_module), weights, writes, ranges, exported._guards_code)
