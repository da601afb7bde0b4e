import io
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from strida.cli import app, main, terminal
from tests.support import assert_same, onnxruntime_answers, parse, random

A, B, W = random(2, 3), random(2, 3, seed=1), random(64, 64)
MODELS = {
    "sub.onnx": parse("g (float[n, 3] a, float[n, 3] b) => (float[n, 3] file) { file = Sub(a, b) }"),
    "dense.onnx": parse("g (float[n, 64] x) => (float[n, 64] y) { h = MatMul(x, w)  y = Relu(h) }", w=W),
    "colour.onnx": parse("g (float[n, 3, h, w] x) => (float[n, 3, 1, 1] y) { y = GlobalAveragePool(x) }"),
    "lacking.onnx": parse("g (float[3] x) => (float[3] y) { r = Relu(x)  y = com.microsoft.Unheard(r) }"),
    "loop.onnx": parse(
        """g (int64 trips, float x) => (float y) { y = Loop(trips, , x) <body =
            b (int64 i, bool on, float v) => (bool again, float next) { again = Identity(on)  next = Add(v, v) }> }"""
    ),
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, model in MODELS.items():
        Path(name).write_bytes(model)
    np.save("a.npy", A)
    np.save("b.npy", B)
    np.savez("named.npz", b=B, a=A)
    np.savez("listed.npz", A, B)
    Image.new("RGB", (40, 30), (0, 255, 51)).save("green.png")
    Path("labels.txt").write_bytes(b"\xef\xbb\xbfred\r\ngreen\r\nblue\r\n\r\n")
    Path("config.json").write_text('{"id2label": {"2": "blue", "0": "red", "1": "green"}}')


@pytest.fixture
def strida(capsys):
    """Runs a command line, checks its exit status, and gives what it printed."""

    def command(line, status=0):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        printed = capsys.readouterr()
        assert stop.value.code == status, printed.err
        return json.loads(printed.out) if "--json" in line else printed.out + printed.err

    return command


@pytest.mark.parametrize("inputs", ["a.npy b.npy", "b=b.npy a=a.npy", "b.npy a=named.npz", "named.npz", "listed.npz"])
def test_inputs_by_position_and_by_name(strida, inputs):
    printed = strida(f"run sub.onnx {inputs} --threads 1 -o out.npz --json")
    assert_same(np.load("out.npz")["file"], A - B)
    assert_same(np.float32(printed["outputs"]["file"]["values"]), A - B)


def test_inputs_are_made_up_and_said_to_be(strida):
    printed = strida("run sub.onnx --size n=5")
    assert "Made up: a [n=5, 3], b [n=5, 3]" in printed and "[5, 3]  from" in printed


@pytest.mark.parametrize("labels", ["labels.txt", "config.json"])
def test_a_picture_gets_its_label(strida, labels):
    (classes,) = strida(f"run colour.onnx green.png --labels {labels} --json")["classes"]
    assert [guess["label"] for guess in classes] == ["green", "blue", "red"]
    assert sum(guess["score"] for guess in classes) == pytest.approx(1)
    assert "blue" not in strida(f"run colour.onnx green.png --labels {labels} --top 1")


@pytest.mark.parametrize(
    ("declared", "options", "corner"),
    [
        ("float[1, 3, 2, 5]", "", [-0.485 / 0.229, 0.544 / 0.224, -0.206 / 0.225]),
        ("float[1, 2, 5, 3]", "--mean 0.5 --std 0.5", [-1, 1, -0.6]),
        ("float[1, 1, 2, 5]", "--mean 0 --std 1", [156 / 255]),
        ("uint8[1, 2, 5, 3]", "", [0, 255, 51]),
        ("int8[3, 2, 5]", "", [-128, 127, -77]),
    ],
)
def test_a_picture_is_fitted_to_the_input(strida, declared, options, corner):
    Path("same.onnx").write_bytes(parse(f"g ({declared} x) => ({declared} y) {{ y = Identity(x) }}"))
    pixels = np.array(strida(f"run same.onnx green.png {options} --device reference --json")["outputs"]["y"]["values"])
    first = pixels[0, 0, 0] if pixels.shape[-1] == 3 else pixels[..., 0, 0].ravel()
    assert first == pytest.approx(corner, abs=0.005)


def test_flow_is_traced_and_a_long_run_stopped(strida):
    assert "Call to $1 (body)\nReturn from $1" in strida("run loop.onnx --trace-flow")
    np.save("trips.npy", np.int64(2**60))
    assert "timeout" in strida("run loop.onnx trips.npy --timeout 0.2", status=2)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run absent.onnx", "cannot read absent.onnx"),
        ("run a.npy", "a NumPy array, not a model"),
        ("run lacking.onnx", "com.microsoft.Unheard"),
        ("run sub.onnx absent.npy", "absent.npy: No such file"),
        ("run sub.onnx c=a.npy", "no input 'c'; it takes 'a', 'b'"),
        ("run sub.onnx a=a.npy a=b.npy", "given twice"),
        ("run sub.onnx a.npy b.npy a.npy", "none left for a.npy"),
        ("run dense.onnx a.npy", "expected float32 [n, 64]"),
        ("run dense.onnx named.npz", "which named.npz holds"),
        ("run sub.onnx green.png", "is a picture, but the input 'a'"),
        ("run colour.onnx labels.txt", "cannot read the picture"),
        ("run colour.onnx green.png --mean 0,1", "--mean has 2 numbers"),
        ("run colour.onnx green.png --std 0", "must not be 0"),
        ("run dense.onnx --labels labels.txt", "3 labels, but no output"),
        ("run sub.onnx --size m=2", "no open size 'm'; it has 'n'"),
        ("run sub.onnx --size n=many", "NAME=N"),
        ("run sub.onnx --size n=99999999999999", "does not fit in memory"),
        ("run sub.onnx -o absent/out.npz", "out.npz: No such file"),
        ("run sub.onnx --device gpu", "no device 'gpu'"),
        ("bench sub.onnx --runs 0", "1 or more"),
        ("convert sub.onnx -o sub.onnx", "the model itself"),
        ("convert sub.onnx -o sub.tflite", "call it sub.onnx"),
        ("quantize dense.onnx -o small.MNN", "call it small.onnx"),
        ("run sub.onnx -o out.npy", "call it out.npz"),
        ("profile sub.onnx --trace trace.html", "call it trace.json"),
        ("export sub.onnx -o model.c", "would be a folder"),
        ("run colour.onnx green.png --mean 127.5 --std 127.5", "pass --mean 0.5 --std 0.5"),
        ("run green.png colour.onnx", "swapped"),
        ("bench a.npy sub.onnx", "swapped"),
        ("quantize . --calibration dense.onnx -o small.onnx", "swapped"),
        ("convert new.onnx -o sub.onnx", "swapped"),
        ("run colour.onnx labels.txt --labels green.png", "swapped"),
        ("run sub.onnx --shape a=-1,3", "--shape takes"),
        ("run dense.onnx a.npy", "Here that is --shape"),
        ("run green.png", "a picture, not a model"),
        ("run sub.onnx dense.onnx", "which is a model"),
        ("run sub.onnx . .", "only one input can come from a folder"),
        ("compare dense.onnx sub.onnx", "inputs cannot be paired"),
        ("compare dense.onnx colour.onnx", "do not fit the second"),
    ],
)
def test_mistakes_get_a_message(strida, line, message):
    assert message in strida(line, status=2)


def test_pickled_arrays_are_refused(strida):
    np.save("objects.npy", np.array([{}]))
    assert "cannot read the arrays" in strida("run sub.onnx objects.npy", status=2)


def test_inspect_shows_the_plan_and_its_code(strida):
    found = strida("inspect dense.onnx --plan --source --json")
    assert found["inputs"][0].items() >= {"name": "x", "dtype": "float32", "shape": ["n", 64], "kind": "tensor"}.items()
    (step,) = found["plan"]
    assert step["nodes"] == ['MatMul "h"', 'Relu "y"'] and "define" in found["source"][step["kernel"]]
    assert 'MatMul "h", Relu "y"' in strida("inspect dense.onnx --plan")


def test_inspect_marks_what_is_missing(strida):
    lines = [line.split() for line in strida("inspect lacking.onnx --plan", status=1).splitlines()]
    assert ["com.microsoft.Unheard", "1", "1", "MISSING"] in lines and ["Relu", "21", "1"] in lines


def test_names_cannot_steer_the_terminal(strida):
    proto = onnx.load_from_string(MODELS["sub.onnx"])
    proto.graph.output[0].name = proto.graph.node[0].output[0] = "[/red]\x1b[2J"
    onnx.save(proto, "odd.onnx")
    assert r"[/red]\x1b[2J" in strida("inspect odd.onnx")


def test_bench_profile_and_compare(strida):
    assert strida("bench dense.onnx --runs 3 --json")["runs"] == 3
    assert "over 3 runs" in strida("bench dense.onnx --runs 3")
    assert 'MatMul "h", Relu "y"' in strida("profile dense.onnx --trace trace.json --html page.html")
    assert Path("trace.json").exists() and Path("page.html").exists()
    assert strida("profile dense.onnx --json")["steps"][0]["gflops_per_second"] > 0
    assert "agree within 0.001" in strida("compare dense.onnx")
    assert strida("compare dense.onnx --json")["first"] is None


def test_compare_fails_when_results_part(strida):
    Path("noise.onnx").write_bytes(parse("g (float[9] x) => (float[9] y) { r = RandomNormalLike(x)  y = Add(r, x) }"))
    assert "part at the tensor 'r'" in strida("compare noise.onnx", status=1)


def test_convert_quantize_and_export(strida):
    x = random(2, 64)
    strida("convert dense.onnx -o copy.onnx")
    assert_same(onnxruntime_answers("copy.onnx", {"x": x})[0], np.maximum(x @ W, 0))
    assert strida("quantize dense.onnx -o small.onnx --json")["quantized_bytes"] < len(MODELS["dense.onnx"]) / 2
    Path("typical").mkdir()
    np.save("typical/x.npy", x)
    assert strida("quantize dense.onnx -o int8.onnx --calibration typical --json")["integer_layers"] == 1
    assert len(strida("export dense.onnx -o out --name dense --size n=1 --size n=8 --json")["plans"]) == 2
    assert "capacity of 1024" in Path("out/dense.h").read_text()
    strida("export dense.onnx -o out --capacity 77")
    assert "capacity of 77" in Path("out/model.h").read_text()


def test_the_cache_is_shown_and_cleared(strida, monkeypatch, tmp_path):
    monkeypatch.setenv("STRIDA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("STRIDA_CACHE_LIMIT", "100000000")
    for _ in "cold", "warm":
        assert len(strida("inspect dense.onnx --plan --json")["plan"]) == 1
    assert strida("cache --json")["entries"] == 1
    assert "0 entries" in strida("cache --clear")


def test_devices(strida):
    assert {"cpu", "reference"} <= {device["name"] for device in strida("devices --json")}


def test_the_module_runs_as_a_program():
    done = subprocess.run([sys.executable, "-m", "strida", "run", "absent.onnx"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert re.fullmatch(r"error: cannot read absent.onnx: [\w .]+\n", done.stderr)  # in the system's words


@pytest.mark.parametrize("command", [command.callback.__name__ for command in app.registered_commands])
def test_every_command_has_help(strida, command):
    assert ("--port" if command == "serve" else "--json") in strida(f"{command} --help")


def test_a_name_neither_begins_a_line_nor_needs_utf8(monkeypatch, capsys):
    proto = onnx.load_from_string(MODELS["sub.onnx"])
    proto.graph.input[0].name = proto.graph.node[0].input[0] = "a\nerror: made up"
    proto.graph.output[0].name = proto.graph.node[0].output[0] = "名\nx"
    onnx.save(proto, "odd.onnx")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii", write_through=True))
    with pytest.raises(SystemExit, match="0"):
        main(["run", "odd.onnx"])
    assert rb"\u540d\nx" in written.getvalue() and r"a\nerror: made up" in capsys.readouterr().err


@pytest.fixture
def photos(symbolic_links):
    Path("photos/warm/.cache").mkdir(parents=True)
    Path("photos/warm/again").symlink_to("..")
    for name, colour in ("b.JPG", "blue"), ("warm/r.png", "red"), ("warm/unnamed", "red"), ("warm/.cache/x.png", "red"):
        Image.new("RGB", (8, 8), colour).save(f"photos/{name}", "JPEG" if "JPG" in name else "PNG")
    Path("photos/Thumbs.db").write_bytes(b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(600))


@pytest.mark.usefixtures("photos")
def test_run_takes_several_pictures_and_folders(strida):
    results = strida("run colour.onnx green.png photos --labels labels.txt -o all.npz --json")
    best = {result["file"]: result["classes"][0][0]["label"] for result in results}
    assert best == {
        "green.png": "green",
        "photos/b.JPG": "blue",
        "photos/warm/r.png": "red",
        "photos/warm/unnamed": "red",
    }
    assert np.load("all.npz")["photos/b.JPG/y"].argmax() == 2
    printed = strida("run colour.onnx x=photos --labels labels.txt --top 1")
    assert "Skipped 1 file(s) in photos" in printed and "Thumbs.db" in printed and printed.count("  red") == 2


def test_the_other_inputs_are_shared_by_a_folders_calls(strida):
    Path("many").mkdir()
    for number in range(2):
        np.save(f"many/{number}.npy", B * number)
    for number, result in enumerate(strida("run sub.onnx a.npy many --json")):
        assert_same(np.float32(result["outputs"]["file"]["values"]), A - B * number)


@pytest.mark.usefixtures("photos")
def test_calibration_searches_subfolders_and_shows_progress(strida, monkeypatch):
    Path("conv.onnx").write_bytes(
        parse("g (float[1, 3, 8, 8] x) => (float[1, 16, 6, 6] y) { y = Conv(x, k) }", k=random(16, 3, 3, 3))
    )
    monkeypatch.setattr(terminal, "_QUIET_SECONDS", 0)
    printed = strida("quantize conv.onnx -o int8.onnx --calibration photos")
    assert "Calibrating: 3 of 3" in printed and "on the calibration (3)" in printed


def test_quantize_warns_and_excludes(strida):
    assert strida("quantize dense.onnx -o small.onnx --bits 4").count("WARNING: 4 bits were judged on made-up") == 1
    assert "all are excluded" in strida("quantize dense.onnx -o small.onnx --exclude h", status=2)


def test_compare_takes_two_models(strida):
    text = "g (float[n, 64] in) => (float[n, 64] out) { h = MatMul(in, w)  out = Relu(h) }"
    Path("renamed.onnx").write_bytes(parse(text, w=W))
    Path("noisy.onnx").write_bytes(parse(text, w=(noisy := W + random(64, 64, seed=1))))
    np.save("x.npy", x := random(1, 64))
    assert "agree within" in strida("compare dense.onnx renamed.onnx")
    assert "differ by more than" in strida("compare dense.onnx noisy.onnx", status=1)
    (found,) = strida("compare dense.onnx noisy.onnx x.npy --json", status=1)["outputs"]
    first, second = np.maximum(x @ W, 0), np.maximum(x @ noisy, 0)
    assert found["error"] == pytest.approx(np.abs(first - second).max() / second.max(), rel=1e-4)
    assert found["centred_cosine"] == pytest.approx(np.corrcoef(first, second)[0, 1], rel=1e-4)


def quantised_colours(**metadata):
    """The mean of each channel, between an input in steps of 1/64 and an output in steps of 1/200."""
    proto = onnx.load_from_string(
        parse(
            """g (uint8[1, 3, 2, 8] x) => (int8[1, 3, 1, 1] y) {
                r = DequantizeLinear(x, step, zero)  m = GlobalAveragePool(r)  y = QuantizeLinear(m, unit, low) }""",
            step=np.float32(1 / 64), zero=np.uint8(100), unit=np.float32(0.005), low=np.int8(-128),
        )
    )  # fmt: skip
    onnx.helper.set_model_props(proto, metadata)
    onnx.save(proto, "coded.onnx")


@pytest.mark.parametrize(
    ("options", "scores"), [("", [0.9, 0.25, 0]), ("--mean 0 --std 1", [1, 0.2, 0]), ("--std 1", [0.9, 0.25, 0])]
)
def test_run_uses_a_models_scales_and_metadata(strida, options, scores):
    quantised_colours(labels="red\ngreen\nblue", mean="[0, 25.5, -12.75]", std="[255]")
    (classes,) = strida(f"run coded.onnx green.png {options} --json")["classes"]
    assert [guess["label"] for guess in classes] == ["green", "blue", "red"]
    assert [guess["score"] for guess in classes] == pytest.approx(scores, abs=1 / 100)


def test_metadata_and_scales_are_shown_and_kept(strida):
    quantised_colours(labels="red\ngreen", mean="oops")
    strida("convert coded.onnx -o copy.onnx")
    printed = strida("inspect copy.onnx")
    assert "scale 0.015625, zero point 100" in printed and "red, green (2 lines)" in printed
    assert strida("run copy.onnx green.png --json")["classes"] is None  # two labels do not name three scores
    proto = onnx.load("dense.onnx")
    onnx.helper.set_model_props(proto, {"labels": "a\nb"})
    onnx.save(proto, "dense.onnx")
    strida("quantize dense.onnx -o small.onnx")
    assert strida("inspect small.onnx --json")["metadata"] == {"labels": "a\nb"}


def test_a_quantised_model_is_compared_by_its_real_values(strida):
    quantised_colours()
    np.save("x.npy", np.linspace(0, 1, 48, dtype=np.float32).reshape(1, 3, 2, 8))
    assert "agree within" in strida("compare colour.onnx coded.onnx x.npy --tolerance 0.01")


def test_a_fixed_size_is_opened(strida):
    Path("fixed.onnx").write_bytes(parse("g (float[1, 64] x) => (float[1, 64] y) { y = MatMul(x, w) }", w=W))
    np.save("x.npy", x := random(5, 64))
    strida("run fixed.onnx x.npy --shape x=rows,64 -o out.npz")
    assert_same(np.load("out.npz")["y"], x @ W, atol=1e-4)
    assert "[rows, 64]" in strida("inspect fixed.onnx --shape x=[rows,64]")
    assert "agree" in strida("compare fixed.onnx fixed.onnx --shape x=rows,64 --size rows=3")
    for command in "convert", "quantize --samples x.npy":
        strida(f"{command} fixed.onnx --shape x=rows,64 -o open.onnx")
        assert_same(onnxruntime_answers("open.onnx", {"x": x})[0], x @ W, atol=0.3)


def test_models_are_compared_across_layouts(strida):
    for name, shape in ("first", "1, 3, 5, 6"), ("last", "1, 5, 6, 3"):
        Path(f"{name}.onnx").write_bytes(parse(f"g (float[{shape}] x) => (float[{shape}] y) {{ y = Relu(x) }}"))
    assert "agree within" in strida("compare first.onnx last.onnx")
    assert "agree within" in strida("compare last.onnx first.onnx green.png")
