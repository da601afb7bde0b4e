"""Which of a model's constants are the weights of its layers, and which of those a user has chosen."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

from strida.errors import InputError
from strida.ir.dtypes import is_float
from strida.ir.graph import Graph, Node
from strida.runtime.inputs import nearest
from strida.train.subjects import AnyModel, subject_of

ADAPTERS, HEAD = "*.lora_[ab]", "head.*"

_WEIGHT_INPUTS = {  # by operator, the places of its weights
    **dict.fromkeys(("Conv", "ConvTranspose", "BatchNormalization", "InstanceNormalization"), (1, 2)),
    **dict.fromkeys(("GroupNormalization", "GroupNorm", "LayerNormalization"), (1, 2)),
    **dict.fromkeys(("PRelu", "RMSNormalization", "SimplifiedLayerNormalization"), (1,)),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), (1, 2, 3)),
    "Gemm": (0, 1, 2),
    "MatMul": (0, 1),
    "Gather": (0,),
    "SkipLayerNormalization": (2, 3, 4),
}
_REARRANGING = ("Cast", "Concat", "Expand", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
_NORM_STEPS = 6  # from the mean of a norm that is spelled out to its scale


def candidates(model: AnyModel) -> dict[str, tuple[int, ...]]:
    """The shapes of the float weights of the model's layers, by name, from the first layer to the last."""
    graph = subject_of(model).graph()
    return {name: graph.initializers[name].shape for name in _Layers(graph).weights()}


def chosen(graph: Graph, trainable: str | Iterable[str] | None) -> list[str]:
    """In the order in which the graph first reads them. A name may be that of any float constant."""
    layers = _Layers(graph).weights()
    if trainable is None:
        is_adapted = any(fnmatchcase(name, ADAPTERS) for name in layers)
        names = [x for x in layers if not is_adapted or fnmatchcase(x, ADAPTERS) or fnmatchcase(x, HEAD)]
    else:
        names = []
        for pattern in [trainable] if isinstance(trainable, str) else trainable:
            if pattern in graph.initializers and not is_float(dtype := graph.initializers[pattern].dtype):
                raise InputError(f"{pattern!r} is {dtype}, and only floats can be trained; see train.add_lora")
            found = [pattern] if pattern in graph.initializers else [x for x in layers if fnmatchcase(x, pattern)]
            if not found:
                raise InputError(f"trainable names {pattern!r}, which matches no weight{nearest(pattern, layers)}")
            names += found
    if not names:
        raise InputError("there are no float weights to train; a quantised model needs train.replace_head or add_lora")
    order = {name: place for place, name in enumerate(graph.read())}
    return sorted(set(names), key=order.__getitem__)


class _Layers:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes = [node for part in graph.walk() for node in part.nodes]
        self.makers = {name: node for node in self.nodes for name in node.outputs}
        self.readers: dict[str, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for name in node.inputs:
                self.readers[name].append(node)

    def weights(self) -> dict[str, None]:
        return dict.fromkeys(name for node in self.nodes for name in self.of_node(node))

    def stored(self, name: str) -> list[str] | None:
        """The constants that a tensor is a rearrangement of, if it is nothing else."""
        if name in self.graph.initializers and name not in self.graph.state:
            x = self.graph.initializers[name]
            return [name] if is_float(x.dtype) and x.ndim else []
        if (node := self.makers.get(name)) is None or node.op not in _REARRANGING:
            return None
        parts = [self.stored(each) for each in (node.inputs if node.op == "Concat" else node.inputs[:1])]
        return None if None in parts else [each for part in parts for each in part or ()]

    def of_node(self, node: Node) -> Iterator[str]:
        sources = [self.stored(name) if name else [] for name in node.inputs]
        if (None not in sources and node.op != "Gather") or (node.op == "Gather" and self.is_factor(node.outputs[0])):
            return
        if node.op in ("Add", "Mul") and self.is_affine(node, node.inputs[sources.index(None)]):
            found = (name for source in sources for name in source or ())
            yield from (x for x in found if (array := self.graph.initializers[x]).size == max(array.shape))
        for place, source in enumerate(sources):
            if place in _WEIGHT_INPUTS.get(node.op, ()):
                yield from (x for x in source or () if node.op != "Gather" or self.graph.initializers[x].ndim == 2)

    def is_factor(self, name: str) -> bool:
        """Whether what was looked up multiplies activations, as a table of rotations does and an embedding does not."""
        return any(
            self.is_factor(node.outputs[0])
            if node.op in _REARRANGING
            else node.op in ("Mul", "RotaryEmbedding") and all(self.stored(x) is None for x in node.inputs[:2])
            for node in self.readers[name]
        )

    def is_affine(self, node: Node, operand: str) -> bool:
        """Whether the node adds a layer's bias to the operand, or is the scale or shift of a norm."""
        source = self.makers.get(operand)
        while source and source.op in _REARRANGING:
            source = self.makers.get(source.inputs[0])
        if source and source.op in ("MatMul", "Gemm", "Conv", "ConvTranspose"):
            return node.op == "Add"
        return self.follows_mean(operand, _NORM_STEPS)

    def follows_mean(self, name: str, steps: int) -> bool:
        node = self.makers.get(name)
        if node is None or not steps or node.op in ("MatMul", "Gemm", "Conv"):
            return False
        is_mean = node.op in ("ReduceMean", "InstanceNormalization")
        return is_mean or any(self.follows_mean(each, steps - 1) for each in node.inputs)
