"""What an export covers, what it refuses, and how its C functions behave."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

import strida
from strida import expr as E
from strida.tools import export
from tests.support import assert_same, parse, random
from tests.tools.export_support import Program, link, toolchain

both_architectures = pytest.mark.parametrize("cpu", ["x86-64", "neon"])
NO_PLAN = "no exported plan covers"
RELU = parse("g (float[n, 4] x) => (y) { y = Relu(x) }")


def load(text, **weights):
    return strida.load(parse(text, **weights), device="reference")


def check(program, **feeds):
    results, wanted = program.run(feeds), program.model.run(feeds)
    assert list(results) == list(wanted)
    for name, want in wanted.items():
        assert_same(results[name], want)


@both_architectures
def test_two_models_link_into_one_program(cpu, tmp_path):
    toolchain(cpu)
    total = E.parameter(np.float32(100), name="total")
    new = total + E.const(np.float32([10, 20, 30]))[E.input("index", (), "int64")]
    export(strida.build({"new": new}, updates={total: new}), tmp_path, cpu=cpu, name="sum")
    product = E.input("x", ("rows", 128)) @ np.ones((128, 128), np.float32)
    export(strida.build({"y": product}), tmp_path, cpu=cpu, name="wide", sizes=[{"rows": 48}])
    command = link(tmp_path, cpu, "-I.", Path(__file__).with_name("export_caller.c"), "sum.o", "wide.o")
    subprocess.run(command, cwd=tmp_path, check=True, timeout=60)


def test_default_plans_cover_every_batch_and_share_weights(tmp_path):
    w = random(64, 64)
    model = load("g (float[batch, seq, 64] x, float[batch, 1, 1] s) => (y) { m = MatMul(x, w) y = Mul(m, s) }", w=w)
    program = Program(model, tmp_path)
    assert program.export.plans == ["x [1, seq, 64], s [1, 1, 1]", "x [batch, seq, 64], s [batch, 1, 1]"]
    assert (tmp_path / "model.weights").stat().st_size < 2 * w.nbytes
    for batch, seq in (1, 2), (1, 300), (5, 7):
        check(program, x=random(batch, seq, 64), s=random(batch, 1, 1))
    for x, s in ((2, 1, 64), (2, 1, 1)), ((2, 3, 63), (2, 1, 1)), ((2, 3, 64), (3, 1, 1)), ((0, 3, 64), (0, 1, 1)):
        assert NO_PLAN in program.error({"x": random(*x), "s": random(*s)})


def test_guards_choose_between_plans(tmp_path):
    model = load("g (float[n] x) => (y) { y = Slice(x, start, end, start, step) }", start=[0], end=[10], step=[3])
    program = Program(model, tmp_path, sizes=[{"n": n} for n in (0, 1, 5, 6, 20)])
    assert len(program.export.plans) < 5
    for n in 0, 1, 4, 8, 11, 50:
        check(program, x=random(n))


def test_inputs_that_decide_shapes_are_checked_in_each_run(tmp_path):
    model = load("g (float[12] x, int64[2] shape) => (y) { y = Reshape(x, shape) }")
    with pytest.raises(strida.InputError, match="content of 'shape' decides a shape"):
        export(model, tmp_path)
    program = Program(model, tmp_path, examples=[{"shape": [3, 4]}, {"shape": [-1, 2]}])
    for shape in [3, 4], [2, 6], [12, 1], [-1, 3]:
        check(program, x=random(12), shape=shape)
    for shape in [5, 5], [-3, -4], [-1, 0], [2**62 + 3, 4]:
        assert NO_PLAN in program.error({"x": random(12), "shape": shape})


def test_floats_that_decide_shapes_must_match(tmp_path):
    model = load("g (float[2, 3] x, float[2] scales) => (y) { y = Resize(x, , scales) }")
    program = Program(model, tmp_path, examples=[{"scales": [1, 2.5]}])
    check(program, x=random(2, 3), scales=[1, 2.5])
    assert NO_PLAN in program.error({"x": random(2, 3), "scales": [1, 3]})


@both_architectures
def test_control_flow(cpu, tmp_path):
    x = E.input("x", ("n",))
    start = E.cond(x.sum() < 0, lambda: abs(x), lambda: x + 1)
    grown, trips = E.while_loop(lambda v, _: v.max() < 100, lambda v, i: (v * 2, i + 1), (start, E.const(0)))
    program = Program(strida.build({"grown": grown, "trips": trips}, device="reference"), tmp_path, cpu)
    for values in [-3, 1, -2], [1, 2], [500]:
        check(program, x=values)


def test_a_flag_without_an_example_keeps_both_branches(tmp_path):
    x = E.input("x", (3,))
    y = E.cond(E.input("flag", (), "bool"), lambda: x + 1, lambda: x * 2)
    program = Program(strida.build({"y": y}, device="reference"), tmp_path)
    for flag in True, False:
        check(program, x=random(3), flag=flag)


def test_outputs_that_are_inputs_weights_or_repeats(tmp_path):
    text = "g (float[3] x, float[2] unused) => (x, w, y, z) { y = Neg(x) z = Identity(y) }"
    check(Program(load(text, w=random(2, 2)), tmp_path), x=random(3), unused=random(2))


def test_random_numbers_differ_from_run_to_run(tmp_path):
    program = Program(load("g () => (y) { y = RandomUniform<shape = [8]>() }"), tmp_path)
    assert (program.run({})["y"] != program.run({})["y"]).any()


def test_names_from_the_model_stay_text_in_c(tmp_path):
    name = 'a*/ "é" ??/ \\ %s $x /*'
    model = strida.build({name + "!": -E.input(name, (2,))}, device="reference")
    check(Program(model, tmp_path), **{name: random(2)})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "g (float[2, 3] x) => (y) { axes = ArgMax(x) y = ReduceSum(x, axes) }",
            'ReduceSum "y".* a value that is computed from data',
        ),
        (
            "g (float[4] x) => (y) { s = SequenceConstruct(x, x) y = ConcatFromSequence<axis = 0>(s) }",
            'SequenceConstruct "s", ConcatFromSequence "y": .* sequences',
        ),
        (
            """g (float[1, 1, 8] x, bool flag) => (y) {
                r = If (flag) <then_branch = p () => (a) { a = Concat<axis = 1>(x, x) },
                               else_branch = q () => (b) { b = Neg(x) }>
                y = MaxPool<kernel_shape = [2], strides = [2]>(r) }""",
            "MaxPool.* An example of 'flag' may settle that",
        ),
        ("g (string[2] x) => (y) { y = Identity(x) }", "'x', which is string"),
    ],
)
def test_models_that_need_the_host_are_refused(text, message, tmp_path):
    with pytest.raises(strida.UnsupportedError, match=message):
        export(parse(text), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "my-model"}, "C symbols"),
        ({"cpu": "pentium"}, "choose from native"),
        ({"target": "aarch64-linux-gnu", "cpu": "avx2"}, "choose from neon, neon-dot"),
        ({"target": "riscv64-linux-gnu"}, "begins with one of x86_64, aarch64"),
        ({"target": "x86_64-unknown-freebsd"}, "must be Linux"),
        ({"target": "arm-linux-gnueabi"}, "must be linux-gnueabihf"),
        ({"weights": "int8"}, "fastest, small, fp16"),
        ({"precision": "fp8"}, "no precision"),
        ({"sizes": [{"m": 2}]}, "no open size 'm'; it has 'n'"),
        ({"sizes": [{"n": -1}]}, "whole number"),
        ({"capacity": 0}, "capacity must be a whole number"),
        ({"sizes": {"n": 2}}, "list of dicts"),
        ({"examples": [{"z": 1}]}, "no input 'z'"),
        ({"examples": [{"x": [1, 2]}]}, "expected float32"),
    ],
)
def test_mistakes_are_explained(options, message, tmp_path):
    with pytest.raises(strida.StridaError, match=message):
        export(RELU, tmp_path, **options)


def test_a_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(strida.InputError, match="cannot write"):
        export(RELU, tmp_path / "file")


@pytest.mark.parametrize(
    ("target", "triple", "cpu", "magic"),
    [
        ("x86_64-linux-gnu", "x86_64-unknown-linux-gnu", "avx2", b"\x7fELF"),
        ("aarch64-linux-android", "aarch64-unknown-linux-android", "neon", b"\x7fELF"),
        ("arm64-apple-macos13", "aarch64-apple-macos13", "neon", b"\xcf\xfa\xed\xfe"),
    ],
)
def test_targets(target, triple, cpu, magic, tmp_path):
    result = export(RELU, tmp_path, target=target)
    assert (result.target, result.cpu) == (triple, cpu)
    assert result.files == {str(path): path.stat().st_size for path in tmp_path.iterdir()}
    assert (tmp_path / "model.o").read_bytes().startswith(magic)
