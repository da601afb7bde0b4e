"""Gives a graph that has no file a place in the disk cache, which goes by a model's content."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from strida.formats.files import ModelFile, Recipe
from strida.ir.dtypes import Array
from strida.ir.graph import Graph


def digest_of_array(array: Array) -> str:
    digest = hashlib.sha256(repr((array.dtype, array.shape, array.strides)).encode())
    digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def as_file(graph: Graph, digests: Mapping[str, str] | None = None) -> ModelFile:
    """A stand-in whose bytes tell this graph from any other. `digests` are those of weights that are known already."""
    fingerprint = hashlib.sha256(repr(_described(graph, digests or {})).encode()).digest()
    return Recipe(None, lambda: fingerprint, lambda: graph)


def _described(x: Any, digests: Mapping[str, str]) -> Any:
    if not isinstance(x, Graph):
        return digest_of_array(x) if isinstance(x, np.ndarray) else x
    weights = {name: digests.get(name) or digest_of_array(array) for name, array in x.initializers.items()}
    nodes = [
        replace(node, attributes={key: _described(value, digests) for key, value in node.attributes.items()})
        for node in x.nodes
    ]
    return x.inputs, x.outputs, x.state, x.metadata, weights, nodes
