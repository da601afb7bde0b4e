"""A random ONNX graph under construction, with the expected value of each tensor in each of several calls."""

from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as onnxruntime_errors

from tests.support import onnxruntime_answers

CALLS = 6
_LARGEST = 60_000  # elements
_REFUSALS = (onnxruntime_errors.Fail, onnxruntime_errors.InvalidArgument, onnxruntime_errors.NotImplemented)


class Unfit(Exception):
    """The step that was drawn does not suit its operands, so another is drawn."""


def require(condition):
    if not condition:
        raise Unfit


@dataclass(eq=False)
class Known:
    name: str
    values: list  # one for each call
    exact: bool  # no rounding has touched it, so it may be compared, rounded or truncated

    @property
    def dtype(self):
        return self.values[0].dtype

    @property
    def rank(self):
        return self.values[0].ndim

    @property
    def shapes(self):
        return [value.shape for value in self.values]

    @property
    def shape(self):
        """None stands for a size that differs between the calls."""
        return [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*self.shapes, strict=True)]

    @property
    def declaration(self):
        return helper.make_tensor_value_info(self.name, helper.np_dtype_to_tensor_dtype(self.dtype), None)


class Sketch:
    def __init__(self, rng, outer=None):
        self.rng, self.outer, self.top = rng, outer, outer.top if outer else self
        self.nodes, self.tensors = [], list(outer.tensors) if outer else []
        self.inputs, self.declared, self.weights, self.known = [], [], [], {}
        self.accepted = self.refused = 0  # steps

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def chance(self, probability=0.5):
        return self.rng.random() < probability

    def recent(self, accepts=lambda x: True):
        """Mostly one of the newest tensors, which makes chains; the others make diamonds."""
        fitting = [x for x in self.tensors if accepts(x)]
        require(fitting)
        return fitting[-min(self.rng.geometric(0.6), len(fitting))]

    def numbers(self, shape, dtype=np.float32):
        """Floats are small multiples of a quarter, whose sums and products are exact in any order."""
        whole, kind = self.rng.integers(-8, 9, shape), np.dtype(dtype).kind
        return np.asarray(whole / 4 if kind == "f" else whole > 0 if kind == "b" else whole).astype(dtype)

    def register(self, values, exact=True):
        x = Known(f"t{len(self.top.known)}", [np.asarray(value) for value in values], exact)
        self.top.known[x.name] = x
        return x

    def constant(self, value, dtype=None):
        x = self.register([np.asarray(value, dtype)] * CALLS)
        self.top.weights.append(numpy_helper.from_array(x.values[0], x.name))
        return x

    def integers(self, values):
        return self.constant(values, np.int64)

    def feed(self, values):
        """A new input. Sizes that change alike over the calls get the same name."""
        x = self.register(values)
        by_axis = zip(*x.shapes, strict=True)
        shape = [sizes[0] if len(set(sizes)) == 1 else "n" + "_".join(map(str, sizes)) for sizes in by_axis]
        self.top.inputs.append(x)
        self.top.declared.append(helper.make_tensor_value_info(x.name, x.declaration.type.tensor_type.elem_type, shape))
        return x

    def settings(self, draw):
        """The integers that `draw` gives: mostly a constant, else an input that is drawn again for each call."""
        if self.chance(0.7):
            return self.integers(draw())
        return self.feed([np.array(draw(), np.int64) for _ in range(CALLS)])

    def fresh(self, shapes, dtype=np.float32):
        """An input with these shapes, or sometimes a weight if they are all the same."""
        if len(set(map(tuple, shapes))) == 1 and self.chance():
            return self.constant(self.numbers(shapes[0], dtype))
        return self.feed([self.numbers(shape, dtype) for shape in shapes])

    def add(self, op, inputs, numpy=None, exact=True, outputs=1, captures=(), **attributes):
        """Adds a node. Its expected values come from the function `numpy`, or else from onnxruntime."""
        names = [f"out{number}" for number in range(outputs)]
        node = helper.make_node(op, [x.name if x else "" for x in inputs], names, **attributes)
        given = [x for x in (*inputs, *captures) if x]
        rows = [self._evaluate(node, given, numpy, call) for call in range(CALLS)]
        exact = exact and all(x.exact for x in given)
        results = [self.register(values) for values in zip(*rows, strict=True)]
        for x in results:
            require(x.rank <= 6 and all(value.size <= _LARGEST and value.ndim == x.rank for value in x.values))
            if x.dtype.kind == "f":
                require(all((np.abs(value) < 200).all() for value in x.values))
                x.exact = exact and not any((value * 64 % 1).any() for value in x.values)
        node.output[:] = [x.name for x in results]
        self.nodes.append(node)
        self.tensors += results
        return results[0] if outputs == 1 else results

    def _evaluate(self, node, given, numpy, call):
        try:
            if numpy:
                with np.errstate(all="ignore"):
                    result = numpy(*(x.values[call] for x in given))
                return result if isinstance(result, list) else [result]
            require(all(x.values[call].size for x in given))  # onnxruntime is not reliable on empty tensors
            inputs = {x.name: x for x in given}.values()
            results = list(map(helper.make_empty_tensor_value_info, node.output))
            model = _model(helper.make_graph([node], "step", [x.declaration for x in inputs], results))
            return onnxruntime_answers(model, {x.name: x.values[call] for x in inputs})
        except (ValueError, IndexError, *_REFUSALS) as error:
            raise Unfit from error

    def grow(self, steps, count):
        for _ in range(count):
            for _attempt in range(20):
                nodes, tensors = len(self.nodes), len(self.tensors)
                try:
                    self.pick(*steps)(self)
                    self.top.accepted += 1
                    break
                except Unfit:
                    del self.nodes[nodes:], self.tensors[tensors:]
                    self.top.refused += 1

    def model(self, outputs):
        results = [x.declaration for x in outputs]
        return _model(helper.make_graph(self.nodes, "random", self.declared, results, self.weights))


def _model(graph):
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10).SerializeToString()
