"""Reads an nnpackage: a folder or zip with a manifest and one or more Circle or TFLite models."""

from __future__ import annotations

import functools
import io
import json
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from pathlib import PurePosixPath
from typing import Any

from strida.errors import LimitError, ModelError, UnsupportedError
from strida.formats import tflite
from strida.formats.files import Bytes, ModelFile
from strida.ir.graph import Graph, Node, TensorInfo
from strida.ir.graph_builder import Names
from strida.ir.rename import inline
from strida.limits import MAX_NODES

MANIFEST = "metadata/MANIFEST"
MAX_UNPACKED = 2**31  # bytes of one zip member, which has to be unpacked into memory

Port = tuple[int, int]  # a model, and the position of one of its inputs or outputs


def read(
    file: ModelFile, signature: str | None = None, shapes: Mapping[str, Sequence[int | str]] | None = None
) -> Graph:
    member = _folder_members(file) if file.path and file.path.is_dir() else _zip_members(file)
    try:
        manifest = json.loads(bytes(member(MANIFEST)))
    except ValueError as error:
        raise ModelError(f"the {MANIFEST} of {file.name} is not valid JSON: {error}") from error
    locations = manifest.get("models") if isinstance(manifest, dict) else None
    if not isinstance(locations, list) or not locations or not all(isinstance(entry, str) for entry in locations):
        raise ModelError(f'the {MANIFEST} of {file.name} lacks a list of "models"')

    alone = len(locations) == 1 or "pkg-outputs" not in manifest

    @functools.cache
    def model(location: str) -> Graph:
        data = member(location)
        if data[4:8] not in (b"TFL3", b"CIR0"):
            raise UnsupportedError(f'"{location}" in {file.name} is neither a Circle nor a TFLite model')
        return tflite.read(ModelFile(data), signature, shapes if alone else None, any_sizes=bool(shapes) and not alone)

    if alone:
        return model(locations[0])  # unconnected models are alternatives, and the first is the default
    return _connected([model(location) for location in locations], manifest)


def _folder_members(file: ModelFile) -> Callable[[str], Bytes]:
    if file.path is None or not (file.path / MANIFEST).exists():
        raise ModelError(f"{file.name} is a folder without {MANIFEST}, so not an nnpackage; name a model file in it")
    return file.neighbour


def _zip_members(file: ModelFile) -> Callable[[str], Bytes]:
    """Members are read into memory and never written out. The package may be a folder inside the archive."""
    archive = zipfile.ZipFile(io.BytesIO(file.data))
    manifests = [name for name in archive.namelist() if f"/{name}".endswith(f"/{MANIFEST}")]
    if not manifests:
        raise ModelError(f"{file.name} is a zip archive without {MANIFEST}, so not an nnpackage; unpack the model")
    root = min(manifests, key=len).removesuffix(MANIFEST)

    def member(location: str) -> Bytes:
        relative = PurePosixPath(location.replace("\\", "/"))
        if relative.is_absolute() or ".." in relative.parts:
            raise ModelError(f'{file.name} refers to "{location}", which is outside the package')
        if f"{root}{relative}" not in archive.namelist():
            raise ModelError(f'{file.name} needs the file "{location}", which is missing from the archive')
        entry = archive.getinfo(f"{root}{relative}")
        if entry.file_size > MAX_UNPACKED:
            raise LimitError(f'"{location}" in {file.name} is over 2 GB; unpack the package and load its folder')
        with archive.open(entry) as stream:
            return stream.read(entry.file_size)

    return member


def _port(text: str, sides: list[list[TensorInfo]]) -> Port:
    """The manifest writes a port as "model:subgraph:position"."""
    model, subgraph, position = map(int, text.split(":"))
    if subgraph != 0 or model not in range(len(sides)) or position not in range(len(sides[model])):
        raise ModelError(f'the manifest connects "{text}", which none of its models has')
    return model, position


def _connected(models: list[Graph], manifest: dict[str, Any]) -> Graph:
    """One graph in which the outputs of some models feed the inputs of others."""
    if sum(len(part.nodes) for model in models for part in model.walk()) > MAX_NODES:
        raise LimitError(f"the manifest connects models of more than {MAX_NODES:,} nodes in all")
    inputs, outputs = [model.inputs for model in models], [model.outputs for model in models]
    sources = {
        _port(target, inputs): _port(link["from"], outputs)
        for link in manifest.get("model-connect", [])
        for target in link["to"]
    }
    graph, names = Graph(), Names()

    def exposed(key: str, sides: list[list[TensorInfo]]) -> list[tuple[Port, TensorInfo]]:
        ports = [_port(text, sides) for text in manifest.get(key, [])]
        infos = [sides[model][position] for model, position in ports]
        return [(port, replace(info, name=names.fresh(info.name))) for port, info in zip(ports, infos, strict=True)]

    fed, wanted = dict(exposed("pkg-inputs", inputs)), exposed("pkg-outputs", outputs)
    needs: dict[int, list[int]] = {index: [] for index in range(len(models))}
    for (reader, _), (maker, _) in sources.items():
        needs[reader].append(maker)
    try:
        order = list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        raise ModelError("the manifest connects its models in a cycle") from error
    results: dict[Port, str] = {}
    for index in order:
        ports = [(index, position) for position in range(len(inputs[index]))]
        if loose := [port for port in ports if port not in fed and port not in sources]:
            raise ModelError(f"the manifest connects nothing to input {loose[0][1]} of model {index}")
        arguments = [fed[port].name if port in fed else results[sources[port]] for port in ports]
        made = inline(models[index], arguments, graph, names)
        results |= {(index, position): name for position, name in enumerate(made)}
    graph.nodes = [replace(node, name=node.name and names.fresh(node.name)) for node in graph.nodes]
    graph.nodes += [Node("Identity", [results[port]], [info.name]) for port, info in wanted]
    graph.inputs, graph.outputs = list(fed.values()), [info for _, info in wanted]
    return graph
