"""What is trained: an ordinary model or a language model. Each has a graph, and its own form of a batch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import numpy as np

from strida import expr as E
from strida.errors import InputError
from strida.expr import Expr
from strida.ir.dtypes import INT64
from strida.ir.graph import Graph, TensorInfo
from strida.llm.model import LanguageModel, decoder_of, example_tokens, with_model
from strida.runtime.model import Model, remade, session_of

AnyModel = TypeVar("AnyModel", Model, LanguageModel)
_Kind = TypeVar("_Kind")
_IGNORED = -1  # as a target


class Subject(Generic[_Kind]):
    def __init__(self, model: Model) -> None:
        self.model = model
        self.inputs: list[TensorInfo] = model.inputs  # that a batch gives

    def graph(self) -> Graph:
        return session_of(self.model).current_graph()

    def rebuilt(self, graph: Graph) -> _Kind:
        """One like it, with that graph."""
        return remade(self.model, graph)  # type: ignore[return-value]

    def arguments(self, inputs: Mapping[str, Expr]) -> dict[str, Expr]:
        """For the graph's inputs and any of its state."""
        return dict(inputs)

    def batch(self, inputs: Any, targets: Any) -> tuple[Mapping[str, Any], Any]:
        if not isinstance(inputs, Mapping) and len(self.inputs) != 1:
            raise InputError(f"the model takes {', '.join(repr(x.name) for x in self.inputs)}, so give it a dict")
        return inputs if isinstance(inputs, Mapping) else {self.inputs[0].name: inputs}, targets


class LanguageSubject(Subject[LanguageModel]):
    """It learns to predict each next token. Its graph is the one that generates, on a cache of its own."""

    def __init__(self, language_model: LanguageModel) -> None:
        super().__init__(decoder_of(language_model).model)
        self.language_model, self.inputs = language_model, [TensorInfo("tokens", INT64, ("batch", "length"))]

    def graph(self) -> Graph:
        return session_of(self.model).compiled.graph

    def rebuilt(self, graph: Graph) -> LanguageModel:
        return with_model(self.language_model, remade(self.model, graph))

    def arguments(self, inputs: Mapping[str, Expr]) -> dict[str, Expr]:
        graph, (batch, length) = self.graph(), inputs["tokens"].shape
        positions = E.broadcast_to(E.arange(length), (batch, length))
        rows = E.arange(batch * length).reshape(batch, length)
        pools = {name: graph.initializers[name] for name in graph.state}
        caches = {name: E.zeros((x.shape[0], batch * length, x.shape[2]), x.dtype) for name, x in pools.items()}
        return {**inputs, "positions": positions, "wanted": positions, "rows": rows, **caches}

    def batch(self, inputs: Any, targets: Any) -> tuple[Mapping[str, Any], Any]:
        """A list of prompts, and of their replies if only those are to be learnt. Padding follows, so none sees it."""
        if any(isinstance(each, str | Mapping) for each in (inputs, targets)) or not len(inputs):
            raise InputError("a batch is a list of prompts, with a list of replies or without")
        if targets is not None and len(targets) != len(inputs):
            raise InputError(f"there are {len(inputs)} prompts, but {len(targets)} replies")
        pairs = zip(inputs, [None] * len(inputs) if targets is None else targets, strict=True)
        examples = [example_tokens(self.language_model, *pair) for pair in pairs]
        longest = max(len(tokens) for tokens, _ in examples) - 1
        given, wanted = (np.full((len(examples), max(longest, 2)), fill, INT64) for fill in (0, _IGNORED))
        for row, (tokens, first) in enumerate(examples):
            given[row, : len(tokens) - 1], wanted[row, first - 1 : len(tokens) - 1] = tokens[:-1], tokens[first:]
        return {"tokens": given}, wanted


def subject_of(model: AnyModel) -> Subject[AnyModel]:
    if isinstance(model, Model):
        return Subject(model)
    if not isinstance(model, LanguageModel):
        raise InputError(f"needs what strida.load, strida.build or strida.llm.load gives, not a {type(model).__name__}")
    return LanguageSubject(model)
