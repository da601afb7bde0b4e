"""The printer, the verifier, and the reasons that `inspect` gives."""

import re

import pytest

import strida
from strida.ir.dtypes import FLOAT32, INT32
from strida.ir.primitives import Input
from strida.ir.tensor import Map, Scope, placed
from strida.ir.verifier import verify
from strida.tools.inspection import PlanBreak, breaks_of
from strida.tools.stages import stages_of
from tests.support import parse, random

LAYER = parse(
    """g (float[n, 8] x) => (float[] y, float[] z) {
        p = MatMul(x, w) a = Add(p, b) y = Relu(a) e = Exp(x) z = MatMul(e, w) }""",
    w=random(8, 4),
    b=random(4),
)


def test_each_stage_is_shown():
    texts = stages_of(strida.load(LAYER), ["graph", "lowered", "simplify", "fused", "executable"], {"x": random(3, 8)})
    assert "a = Add(p, b)" in texts["graph"]
    assert '%2: float32[n, 4] = MatMul(%0, %1)  # MatMul "p"' in texts["lowered"]
    assert "add(%2, %3[n:0, 4:1])" in texts["simplify"]
    assert re.search(r'= max\(add\(anchor, .*MatMul "p", Add "a", Relu "y"', texts["fused"])
    assert re.search(r'Missed fusions:\n%\d+ of Exp "e": its reader needs it in memory', texts["fused"])
    assert texts["executable"].count("launch gemm") == 2 and "require 2 <= n" in texts["executable"]


def test_an_unknown_stage_lists_the_others():
    with pytest.raises(strida.InputError, match=r"no stage 'fuse'.* lowered, .* fused, executable"):
        stages_of(strida.load(LAYER), ["fuse"])


def test_a_host_step_has_a_reason():
    model = strida.load(parse("g (float[2] x) => (string[2] y) { r = Relu(x) y = Cast<to=8>(r) }"))
    model(random(2))
    assert breaks_of(model) == [PlanBreak('Cast "y"', True, "it makes strings")]


def test_the_verifier_finds_broken_primitives():
    x = Input(FLOAT32, (4,), (), "x").tensor
    with placed(scope=Scope()):
        stray = -x
    broken = {
        "elements 1 to 4 of 4": Map(FLOAT32, (4,), (x.view([(4, 1)], 1),), "neg").tensor,
        "shapes of its operands": Map(FLOAT32, (5,), (x,), "neg").tensor,
        "it is int32": Map(INT32, (4,), (x, x), "add").tensor,
        "no branch or loop runs it": stray,
    }
    verify([x + x], "a pass")
    for message, root in broken.items():
        with pytest.raises(AssertionError, match=f"after a pass.*{message}"):
            verify([root], "a pass")
