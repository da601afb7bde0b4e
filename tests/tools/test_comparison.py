import math

import numpy as np
import pytest

from strida.codegen.cpu.pipeline import CpuPipeline
from strida.tools import compare
from strida.tools.comparison import _error
from tests.support import parse, random

MODEL = parse(
    """g (float[4, 8] x) => (float[4, 8] y) {
        a = MatMul(x, w)  b = Relu(a)  c = MatMul(b, w)  d = Sin(c)  e = Abs(d)
        f = MatMul(e, w)  g = Add(f, b)  y = Softmax(g) }""",
    w=random(8, 8),
)


def plant_fault(monkeypatch, *nodes):
    """The kernel that has all of `nodes` fused into it computes a cosine in place of a sine."""
    generate = CpuPipeline.generate

    def faulty(pipeline, group):
        if set(nodes) <= set(group.origins):
            terms = group.formula.terms
            terms[:] = [term._replace(op="cos") if term.op == "sin" else term for term in terms]
        return generate(pipeline, group)

    monkeypatch.setattr(CpuPipeline, "generate", faulty)


def test_a_sound_model_agrees():
    found = compare(MODEL, threads=1)
    assert found.first is None
    assert [(each.tensor, each.agrees) for each in found.outputs] == [("y", True)]


def test_a_planted_fault_is_found(monkeypatch):
    plant_fault(monkeypatch, 'Sin "d"')
    found = compare(MODEL, threads=1)
    assert (found.first.tensor, found.first.node) == ("d", 'Sin "d"')
    assert not found.outputs[0].agrees


def test_a_fault_is_found_that_fetching_every_tensor_would_hide(monkeypatch):
    plant_fault(monkeypatch, 'Sin "d"', 'Abs "e"')
    first = compare(MODEL, threads=1).first
    assert first.tensor == "e"
    assert any('Sin "d"' in nodes for nodes in first.kernels.values())


@pytest.mark.parametrize(
    ("got", "want", "error"),
    [
        ([1.0, 9.0], [1.0, 10.0], 0.1),
        ([2.0, -3e38], [1.0, -3e38], 1),
        ([np.nan, -np.inf], [np.nan, -np.inf], 0),
        ([np.nan], [1.0], math.inf),
        ([1e-8], [0.0], 0),
        ([1000001], [1000000], math.inf),
        (np.int8([5]), np.int8([4]), 0),
        ([1.0], [[1.0]], math.inf),
        ([], [], 0),
    ],
)
def test_the_measure_of_error(got, want, error):
    assert _error(np.asarray(got), np.asarray(want)) == pytest.approx(error)
