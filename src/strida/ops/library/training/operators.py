"""Gradient, and the optimisers of the domain ai.onnx.preview.training."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from strida.errors import ModelError, UnsupportedError
from strida.ir import build
from strida.ir.dtypes import is_float
from strida.ir.graph import GRADIENT, OWN_DOMAIN, TRAINING, Node
from strida.ir.guards import NeedsValue
from strida.ir.primitives import Input
from strida.ir.tensor import Buffer, Tensor, apply
from strida.ops.context import NeedsHost, current
from strida.ops.library.training.backward import Backward
from strida.ops.library.training.views import Part
from strida.ops.registry import lowering_of, operator


@operator(GRADIENT, domain=OWN_DOMAIN)
def gradient(y: Tensor, *xs: Tensor, node: Node) -> tuple[Tensor, ...]:
    """Of the sum of y. Each x has been watched since it was lowered."""
    if wrong := [x.dtype for x in (y, *xs) if not is_float(x.dtype)]:
        raise ModelError(f"only floats have gradients, and not {wrong[0]}")
    graphs = current().graphs
    try:
        backward = Backward([Part(y, build.full(y.shape, 1, y.widen().dtype))], {x.buffer for x in xs})
    except (NeedsHost, NeedsValue) as need:  # the next plan would see nothing of the forward pass
        raise UnsupportedError(f"there is no gradient, as {need}") from need
    nodes = [each for graph in reversed(graphs) for each in graph.nodes]
    if failures := [*_out_of_reach(node, nodes, backward.order), *reversed(backward.failures)]:
        raise UnsupportedError(f"there is no gradient through {'; '.join(failures)}")
    return tuple(backward.gradient_of(x).cast(x.dtype) for x in xs)


def _out_of_reach(node: Node, nodes: Sequence[Node], history: Sequence[Buffer]) -> list[str]:
    """The nodes between the xs and y whose results this plan was given, and so cannot look behind."""
    given = {buffer.name for buffer in history if isinstance(buffer, Input) and is_float(buffer.dtype)}
    dependent, between = set(node.inputs[1:]), []
    for each in nodes:
        if not dependent.isdisjoint(each.reads()):
            dependent.update(filter(None, each.outputs))
            between.append(each)
    if not (cut := [each for each in between if given.intersection(each.outputs)]):
        return []
    on_host = [each for each in between[: between.index(cut[-1]) + 1] if not lowering_of(each)]
    return [f"{each.label}, which runs on the host" for each in on_host] or [
        f"{each.label}, after which the model's plan ends (`strida inspect` says why)" for each in cut
    ]


def _for_each(tensors: Sequence[Tensor], kinds: int, step: Callable[..., Sequence[Tensor]]) -> tuple[Tensor, ...]:
    """The inputs are all the weights, then all their gradients, and so on; the outputs likewise."""
    count, extra = divmod(len(tensors), kinds)
    if extra or not count:
        raise ModelError(f"each weight takes {kinds} tensors, but there are {len(tensors)}")
    results = [step(*tensors[number::count]) for number in range(count)]
    return tuple(x for kind in zip(*results, strict=True) for x in kind)


@operator("Momentum", domain=TRAINING)
def momentum(
    rate: Tensor, count: Tensor, *tensors: Tensor, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> tuple[Tensor, ...]:
    if mode not in ("standard", "nesterov"):
        raise ModelError(f'mode must be "standard" or "nesterov", not "{mode}"')

    def step(x: Tensor, g: Tensor, velocity: Tensor) -> tuple[Tensor, Tensor]:
        g = g + x * norm_coefficient
        velocity = velocity * alpha + build.where(count > 0, g * beta, g)
        return x - rate.cast(x.dtype) * (g + velocity * alpha if mode == "nesterov" else velocity), velocity

    return _for_each(tensors, 3, step)


@operator("Adagrad", domain=TRAINING)
def adagrad(
    rate: Tensor,
    count: Tensor,
    *tensors: Tensor,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> tuple[Tensor, ...]:
    decayed = rate / (count.cast(rate.dtype) * decay_factor + 1)

    def step(x: Tensor, g: Tensor, squares: Tensor) -> tuple[Tensor, Tensor]:
        g = g + x * norm_coefficient
        squares = squares + g * g
        return x - decayed.cast(x.dtype) * g / (apply("sqrt", squares) + epsilon), squares

    return _for_each(tensors, 3, step)


@operator("Adam", domain=TRAINING)
def adam(
    rate: Tensor,
    count: Tensor,
    *tensors: Tensor,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> tuple[Tensor, ...]:
    first, second = (1 - apply("pow", decay, count.cast(rate.dtype)) for decay in (alpha, beta))
    corrected = build.where(count > 0, rate * apply("sqrt", second) / first, rate)

    def step(x: Tensor, g: Tensor, mean: Tensor, squares: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        g = g + x * norm_coefficient
        mean, squares = mean * alpha + g * (1 - alpha), squares * beta + g * g * (1 - beta)
        x = x - corrected.cast(x.dtype) * mean / (apply("sqrt", squares) + epsilon)
        return x * (1 - norm_coefficient_post), mean, squares

    return _for_each(tensors, 4, step)
