"""The inputs and outputs of an entry point: their names, and the sizes that the caller gives them."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from strida.errors import InputError, ModelError
from strida.formats.tflite.model import Model, Tensor
from strida.ir.graph import TensorInfo
from strida.ir.graph_builder import Names


@dataclass
class Interface:
    """One tensor may have several names: as an input and an output, or as two outputs."""

    subgraph: int
    inputs: list[tuple[str, Tensor]]
    outputs: list[tuple[str, Tensor]]

    @classmethod
    def of(cls, model: Model, key: str | None) -> Interface:
        """The signature `key`, or the first subgraph under its tensors' names. Either is in the subgraph's order."""
        if key is not None and key not in model.signatures:
            raise InputError(f'the model has no signature "{key}"; it has {", ".join(model.signatures) or "none"}')
        signature = None if key is None else model.signatures[key]
        subgraph = model.subgraphs[index := signature.subgraph if signature else 0]
        if len(set(subgraph.inputs)) != len(subgraph.inputs):
            raise ModelError("the model lists one tensor twice among its inputs")
        aliases = {tensor: alias for alias, tensor in signature.inputs.items()} if signature else {}
        inputs = [(aliases.get(tensor, tensor.name), tensor) for tensor in subgraph.inputs]
        if signature is None:
            return cls(index, inputs, [(tensor.name, tensor) for tensor in subgraph.outputs])
        places = {tensor: place for place, tensor in reversed(list(enumerate(subgraph.outputs)))}
        return cls(index, inputs, sorted(signature.outputs.items(), key=lambda end: places.get(end[1], len(places))))

    def reserve(self, names: Names) -> None:
        """Takes the names, with a suffix for each that is repeated. An input may be an output under its own name."""
        ends = self.inputs + self.outputs
        first = {name: place for place, (name, _) in reversed(list(enumerate(ends)))}
        shared = set(self.inputs)
        for place in sorted(range(len(ends)), key=lambda place: first[ends[place][0]] != place):
            name, tensor = ends[place]
            if place >= len(self.inputs) and ends[place] in shared and ends[first[name]] == ends[place]:
                shared.remove(ends[place])
            else:
                ends[place] = names.fresh(name or "tensor"), tensor
        self.inputs, self.outputs = ends[: len(self.inputs)], ends[len(self.inputs) :]

    def resized(self, shapes: Mapping[str, Sequence[int | str]]) -> list[Tensor]:
        """The inputs for which `shapes` allows sizes that the file does not."""
        return [tensor for name, tensor in self.inputs if name in shapes and _goes_beyond(name, tensor, shapes[name])]


def _goes_beyond(name: str, tensor: Tensor, shape: Sequence[int | str]) -> bool:
    shape = shape[:-1] if tensor.is_complex else shape
    if not (tensor.rank or tensor.has_rank):
        tensor.shape = (None,) * len(shape)
    if len(shape) != tensor.rank:
        raise InputError(f'shapes gives "{name}" {len(shape)} axes, but it has {tensor.rank}')
    return any(declared not in (None, size) for declared, size in zip(tensor.shape, shape, strict=True))


def open_sizes(model: Model, entry: int, inputs: Collection[Tensor]) -> None:
    """Forgets the sizes that the file declares for `inputs`, and for all that may be computed from them."""
    for index, subgraph in enumerate(model.subgraphs if inputs else []):
        reached = set(inputs if index == entry else subgraph.inputs)
        for operator in subgraph.operators:
            if operator.name == "READ_VARIABLE" or operator.callees or not reached.isdisjoint(operator.inputs):
                reached.update(operator.outputs)
        for tensor in reached:
            tensor.shape = (None,) * tensor.rank


def info(name: str, tensor: Tensor) -> TensorInfo:
    # The file does not say which open sizes are equal, so each gets a name of its own.
    sizes = tuple(f"{name}_{axis}" if size is None else size for axis, size in enumerate(tensor.shape))
    shape = sizes + (2,) * tensor.is_complex if sizes or tensor.has_rank else None
    quantization = tensor.quantization
    if quantization is None or quantization.axis is not None:
        return TensorInfo(name, tensor.dtype, shape)
    return TensorInfo(
        name, tensor.dtype, shape, scale=float(quantization.scale), zero_point=int(quantization.zero_point)
    )


def describe_signatures(model: Model) -> str:
    return json.dumps(
        {
            key: {
                "inputs": {alias: tensor.name for alias, tensor in signature.inputs.items()},
                "outputs": {alias: tensor.name for alias, tensor in signature.outputs.items()},
            }
            for key, signature in model.signatures.items()
        }
    )
