"""A plan serves every size that its guards let in, so its kernels must not depend on the call that came first."""

import numpy as np
import pytest

import strida
from strida.runtime.model import session_of
from tests.gpu.support import H100, kernels_for
from tests.support import assert_same, onnxruntime_answers, parse, random

TRANSFORMER = parse(
    """g (float[b, s, 64] x, float[b, s] seen) => (float[] y) {
        n = LayerNormalization(x, scale) a = MatMul(n, w) split = Reshape(a, heads)
        q = Transpose<perm=[0, 2, 1, 3]>(split) k = Transpose<perm=[0, 2, 3, 1]>(split)
        scores = MatMul(q, k) mask = Unsqueeze(seen, middle) masked = Add(scores, mask) p = Softmax(masked)
        o = MatMul(p, q) back = Transpose<perm=[0, 2, 1, 3]>(o) joined = Reshape(back, rows) r = Add(joined, x)
        wide = MatMul(r, up) on = Relu(wide) narrow = MatMul(on, down) y = ReduceMean(narrow, tokens) }""",
    scale=random(64),
    w=random(64, 64) / 16,
    up=random(64, 512) / 8,
    down=random(512, 64) / 16,
    heads=np.array([0, 0, 4, 16]),
    rows=np.array([0, 0, 64]),
    middle=np.array([1, 2]),
    tokens=np.array([1]),
)
CONVOLUTIONS = parse(
    """g (float[1, 3, h, w] x) => (float[] y) {
        a = Conv<pads=[1, 1, 1, 1]>(x, stem) on = Relu(a) b = Conv<pads=[1, 1, 1, 1]>(on, full)
        c = Conv<group=32, pads=[1, 1, 1, 1]>(b, depthwise) d = Conv<strides=[2, 2], pads=[0, 0, 1, 1]>(c, full)
        mean = GlobalAveragePool(d) y = Mul(d, mean) }""",
    stem=random(32, 3, 3, 3) / 4,
    full=random(32, 32, 3, 3) / 16,
    depthwise=random(32, 1, 3, 3) / 3,
)
MATMUL = parse("g (float[m, k] a, float[k, n] b) => (float[] y) { y = MatMul(a, b) }")
TRANSPOSE = parse("g (float[m, n] x) => (float[] y) { y = Transpose(x) }")
CASES = {
    "transformer": (TRANSFORMER, {"x": (2, 3, 64), "seen": (2, 3)}, {"x": (5, 300, 64), "seen": (5, 300)}),
    "convolutions": (CONVOLUTIONS, {"x": (1, 3, 4, 5)}, {"x": (1, 3, 81, 100)}),
    "matmul": (MATMUL, {"a": (2, 3), "b": (3, 4)}, {"a": (300, 700), "b": (700, 500)}),
    "transpose": (TRANSPOSE, {"x": (2, 3)}, {"x": (700, 900)}),
}


def feeds_of(shapes):
    return {name: random(*shape) for name, shape in shapes.items()}


def kernels(model):
    return [step.kernel for program in session_of(model).compiled.programs() for step in program.steps]


@pytest.mark.parametrize(("data", "tiny", "large"), CASES.values(), ids=CASES)
def test_cpu_kernels_do_not_depend_on_the_first_call(data, tiny, large, monkeypatch):
    monkeypatch.setenv("STRIDA_CACHE_LIMIT", "0")
    found = []
    for calls in ((tiny, large), (large, tiny)):
        model = strida.load(data, threads=2)
        for feeds in map(feeds_of, calls):
            (want,) = onnxruntime_answers(data, feeds)
            assert_same(model(**feeds), want, 0, 2e-5 * np.abs(want).max())
            found.append(kernels(model))
    assert all(each == found[0] for each in found)


@pytest.mark.parametrize("half", [None, "float16"])
@pytest.mark.parametrize(("data", "tiny", "large"), CASES.values(), ids=CASES)
def test_gpu_kernels_do_not_depend_on_the_first_call(data, tiny, large, half):
    first, second = ([name for name, _ in kernels_for(H100, data, feeds_of(shapes), half)] for shapes in (tiny, large))
    assert first and first == second
