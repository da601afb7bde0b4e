"""Random layers, quantisation and control flow. onnxruntime gives their expected values."""

import numpy as np
from onnx import helper

from tests.properties import arithmetic, views
from tests.properties.arithmetic import partner
from tests.properties.sketch import CALLS, Sketch, require


def is_single(x):
    return x.dtype == np.float32


def image(s):
    return s.recent(lambda x: is_single(x) and 3 <= x.rank <= 5 and x.shape[1])


def weight(s, *shape):
    return s.constant(s.numbers(shape) / 4) if s.chance(0.85) else s.feed([s.numbers(shape) / 4] * CALLS)


def window(s, x):
    rank = x.rank - 2
    kernel = s.rng.choice([1, 2, 3, 3, 5], rank) if s.chance(0.7) else np.ones(rank, int)
    pads, gaps = s.rng.integers(0, kernel, (2, rank)), s.rng.choice([1, 1, 1, 2], rank)
    require(all((shape[2:] + pads.sum(0) > (kernel - 1) * gaps).all() for shape in x.shapes))
    parts = {"kernel_shape": kernel, "pads": pads, "dilations": gaps, "strides": s.rng.choice([1, 1, 2, 3], rank)}
    return {name: part.ravel().tolist() for name, part in parts.items()}


def groups_of(s, x):
    """The number of groups, and each one's inputs and outputs."""
    groups = s.pick(1, 1, x.shape[1], s.pick(*(n for n in range(1, 5) if x.shape[1] % n == 0)))
    return groups, x.shape[1] // groups, s.pick(1, 3, 8, 17, 32, 70) if groups == 1 else s.pick(1, 1, 2, 5)


def conv(s):
    x = image(s)
    (groups, depth, outputs), attributes = groups_of(s, x), window(s, x)
    w = weight(s, groups * outputs, depth, *attributes["kernel_shape"])
    s.add("Conv", [x, w, weight(s, groups * outputs)][: s.pick(2, 3)], exact=False, group=groups, **attributes)


def wide_conv(s):
    """The kind that Winograd's method takes."""
    x, outputs = s.recent(lambda x: is_single(x) and x.rank == 4 and (x.shape[1] or 0) >= 32), s.pick(32, 40, 64)
    require(all(min(shape[2:]) > 2 for shape in x.shapes))
    w = s.constant(s.numbers((outputs, x.shape[1], 3, 3)) / 16)
    s.add("Conv", [x, w, weight(s, outputs)], exact=False, pads=s.rng.choice([1, 1, 0], 4).tolist())


def conv_transpose(s):
    x = image(s)
    (groups, _, outputs), attributes = groups_of(s, x), window(s, x)
    w = weight(s, x.shape[1], outputs, *attributes["kernel_shape"])
    y = s.add("ConvTranspose", [x, w], exact=False, group=groups, **attributes)
    require(all(value.size for value in y.values))


def pool(s):
    x = image(s)
    attributes = window(s, x) | {"dilations": None}
    if s.chance():
        s.add("MaxPool", [x], **attributes)
    else:
        s.add("AveragePool", [x], exact=False, count_include_pad=s.pick(0, 1), **attributes)


def batch_norm(s):
    x = image(s)
    statistics = [s.constant(s.numbers(x.shape[1])) for _ in range(3)]
    s.add("BatchNormalization", [x, *statistics, s.constant(abs(s.numbers(x.shape[1])) + 1)], exact=False)


def layer_norm(s):
    x = s.recent(lambda x: is_single(x) and x.rank and x.shape[-1])
    s.add("LayerNormalization", [x, weight(s, x.shape[-1]), weight(s, x.shape[-1])], exact=False, epsilon=0.1)


def matmul(s):
    x = s.recent(lambda x: arithmetic.is_real(x) and x.rank)
    first, columns = s.between(0, x.rank), s.pick(1, 2, 7, 16, 33, 80)
    other = s.fresh([(*shape[first:-2], shape[-1], columns) for shape in x.shapes], x.dtype)
    s.add("MatMul", [x, other], np.matmul, exact=False)


def attention(s):
    q = s.recent(lambda x: is_single(x) and x.rank > 1)
    k = s.recent(lambda x: is_single(x) and x.shapes == q.shapes)
    if s.chance():
        k = s.fresh([(*shape[:-2], 150 if q.rank < 4 else 9, shape[-1]) for shape in q.shapes])
    order = [*range(q.rank - 2), q.rank - 1, q.rank - 2]
    scores = s.add("MatMul", [q, s.add("Transpose", [k], lambda a: a.transpose(order), perm=order)], np.matmul, False)
    scores = s.add("Mul", [scores, s.constant(0.25, np.float32)], np.multiply)
    if s.chance():
        scores = s.add("Add", [scores, partner(s, scores)], np.add)
    weights = s.add("Softmax", [scores], exact=False)
    s.add("MatMul", [weights, s.pick(k, s.fresh([(*shape[:-1], 19) for shape in k.shapes]))], np.matmul)


def group_norm(s):
    """As PyTorch exports it, or with one channel to a group."""
    x = image(s)
    groups = s.pick(*(count for count in range(1, x.shape[1] + 1) if x.shape[1] % count == 0))
    grouped = s.add("Reshape", [x, s.integers([0, groups, -1])]) if groups < x.shape[1] else x
    y = s.add("InstanceNormalization", [grouped, weight(s, groups), weight(s, groups)], exact=False, epsilon=0.1)
    s.add("Reshape", [y, s.add("Shape", [x])])


def quantize(s, x):
    require(x.exact)
    scale, zero = s.constant(s.pick(0.5, 0.125), np.float32), s.constant(s.pick(0, 3, 127), s.pick(np.int8, np.uint8))
    return s.add("QuantizeLinear", [x, scale, zero]), scale, zero


def codes(s, *shape):
    """Within 7 bits, as onnxruntime saturates beyond that on some processors."""
    return s.constant(s.rng.integers(-60, 60, shape), np.int8)


def round_trip(s):
    s.add("DequantizeLinear", quantize(s, s.recent(is_single)))


def quantized_activation(s):
    x = s.add("DequantizeLinear", quantize(s, s.recent(is_single)))
    gate = s.add("DequantizeLinear", quantize(s, s.add("Sqrt", [s.add("Mul", [x, x])])))
    s.add("DequantizeLinear", quantize(s, s.add(s.pick("Add", "Max", "Sub"), [x, gate])))


def quantized_conv(s):
    """Its scales are powers of two, so the float and the integer way round alike."""
    x = s.add("DequantizeLinear", quantize(s, image(s)))
    (groups, depth, outputs), attributes = groups_of(s, x), window(s, x)
    weights = codes(s, groups * outputs, depth, *attributes["kernel_shape"])
    w = s.add("DequantizeLinear", [weights, s.constant(1 / 64, np.float32)])
    y = s.add("Conv", [x, w], group=groups, **attributes)
    y.exact = True
    s.add("DequantizeLinear", quantize(s, y))


def compressed_matmul(s):
    x, columns = s.recent(lambda x: is_single(x) and x.rank and x.shape[-1]), s.pick(1, 5, 16, 70)
    w = s.add("DequantizeLinear", [codes(s, x.shape[-1], columns), s.constant(s.numbers(columns) / 64)], axis=1)
    s.add("MatMul", [x, w], np.matmul, exact=False)


def integer_matmul(s):
    x, _, zero = quantize(s, s.recent(lambda x: is_single(x) and x.rank and x.shape[-1]))
    s.add("MatMulInteger", [x, codes(s, x.shape[-1], s.pick(1, 5, 16, 70)), zero])


def integer_conv(s):
    x, _, zero = quantize(s, image(s))
    (groups, depth, outputs), attributes = groups_of(s, x), window(s, x)
    w = codes(s, groups * outputs, depth, *attributes["kernel_shape"])
    s.add("ConvInteger", [x, w, zero], group=groups, **attributes)


def top_k(s):
    x, axis = views.with_axis(s, lambda x: x.exact and is_single(x))
    count = s.between(1, max(1, min(shape[axis] for shape in x.shapes)))
    s.add("TopK", [x, s.integers([count])], outputs=2, axis=axis, largest=s.pick(0, 1))


def scatter(s):
    x, axis = views.with_axis(s, is_single)
    require(all(value.size for value in x.values))
    index = s.feed([s.rng.integers(0, shape[axis], shape) for shape in x.shapes])
    updates = s.recent(lambda y: is_single(y) and y.shapes == x.shapes)
    s.add("ScatterElements", [x, index, updates], axis=axis, reduction=s.pick("add", "max"))


def non_zero(s):
    s.add("NonZero", [s.recent(lambda x: x.exact and x.rank)], lambda a: np.array(np.nonzero(a), np.int64))


def inner_steps(s):
    return [*arithmetic.STEPS, *views.STEPS, conv, matmul] + ([] if s.outer and s.outer.outer else [branch, loop] * 2)


def like(body, x):
    """A result of `body` with the shape of `x`, to which the body's newest float contributes."""
    newest = body.recent(is_single)
    if newest.shapes != x.shapes:
        newest = body.add("ReduceSum", [newest], lambda a: a.sum(dtype=np.float64).astype(a.dtype), keepdims=0)
    return body.add("Tanh", [body.add("Add", [x, newest], np.add)], np.tanh, exact=False)


def subgraph(body, inputs, outputs):
    """The graph, and the outer tensors that it reads."""
    graph = helper.make_graph(body.nodes, "body", *([x.declaration for x in side] for side in (inputs, outputs)))
    return graph, [body.top.known[name] for name in sorted(_reads(graph))]


def _reads(graph):
    names = {name for node in graph.node for name in node.input if name}
    names = names.union(*(_reads(a.g) for node in graph.node for a in node.attribute if a.HasField("g")))
    return names - {name for node in graph.node for name in node.output} - {info.name for info in graph.input}


def branch(s):
    x, same_shapes = s.recent(is_single), s.chance(0.7)
    flags = [s.chance() for _ in range(CALLS)]
    sides, results = {}, []
    for name in ("then_branch", "else_branch"):
        body = Sketch(s.rng, s)
        body.grow(inner_steps(body), s.between(0, 3))
        results.append(like(body, x) if same_shapes else body.add("Neg", [body.recent(is_single)], np.negative))
        sides[name], _ = subgraph(body, [], results[-1:])
    picks = iter(results[not flag].values[call] for call, flag in enumerate(flags))
    s.add("If", [s.feed(flags)], lambda _: next(picks), exact=False, **sides)


def loop(s):
    initial = [s.recent(is_single) for _ in range(s.between(1, 2))]
    body = Sketch(s.rng, s)
    counter, going = body.register([0] * CALLS), body.register([True] * CALLS)
    carried = [body.register(x.values, exact=False) for x in initial]
    body.tensors += [counter, *carried]
    body.grow(inner_steps(body), s.between(0, 3))
    updated = [like(body, x) for x in carried]
    if len(carried) == 2 and carried[0].shapes == carried[1].shapes:
        updated[1] = body.add("Identity", carried[:1], np.copy)  # right only if both change together
    stacked = [body.add("Neg", [body.recent(is_single)], np.negative)] if s.chance(0.3) else []
    if s.chance(0.3):
        again = body.add("Less", [counter, s.integers(1)], np.less)
    else:
        again = body.add("Identity", [going], np.copy)
    graph, captures = subgraph(body, [counter, going, *carried], [again, *updated, *stacked])
    trips = s.feed([s.between(len(stacked), 3) for _ in range(CALLS)]) if s.chance() else s.integers(s.between(1, 3))
    for scalar in graph.input[:2]:  # onnxruntime wants to know their rank
        scalar.type.tensor_type.shape.SetInParent()
    inputs, outputs = [trips, s.constant(True), *initial], len(updated + stacked)
    s.add("Loop", inputs, exact=False, outputs=outputs, captures=captures, body=graph)


STEPS = [conv, conv, conv, conv_transpose, pool, batch_norm, layer_norm, matmul, matmul, attention, round_trip]
STEPS += [wide_conv, quantized_conv, compressed_matmul, integer_matmul, integer_conv, top_k, scatter]
STEPS += [group_norm, quantized_activation]
FLOW = [branch, branch, loop, loop, loop, non_zero]
