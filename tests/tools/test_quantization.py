from collections import Counter

import ml_dtypes
import numpy as np
import onnx
import pytest

import strida
from strida import expr as E
from strida.tools import quantize
from tests.support import assert_same, check, onnxruntime_answers, parse, random


def quantized(folder, model, **options):
    """The report, the bytes that were written, and their graph."""
    report = quantize(model, folder / "small.onnx", **options)
    data = (folder / "small.onnx").read_bytes()
    onnx.checker.check_model(data, full_check=True)
    assert (report.original_bytes, report.quantized_bytes) == (len(model), len(data))
    return report, data, onnx.load_from_string(data).graph


def operators(graph):
    return Counter(node.op_type for node in graph.node)


def cosine(first, second):
    return np.vdot(first, second) / np.linalg.norm(first) / np.linalg.norm(second)


def assert_close_to_original(data, model, feeds, least_cosine):
    for got, want in zip(onnxruntime_answers(data, feeds), onnxruntime_answers(model, feeds), strict=True):
        assert cosine(got, want) > least_cosine


@pytest.mark.parametrize(("bits", "share", "least_cosine"), [(8, 0.31, 0.9995), (4, 0.2, 0.98)])
def test_weights_shrink(tmp_path, bits, share, least_cosine):
    model = parse(
        """g (float[n, 40, 3, 3] x) => (float[n, 50] y) {
            c = Conv(x, k)  f = Flatten(c)  h = MatMul(f, w)  s = Softmax(h)  y = Gemm<transB=1>(h, v, b) }""",
        opset=11, k=random(70, 40, 3, 3), w=random(70, 96), v=random(50, 96), b=random(50),
    )  # fmt: skip
    feeds = {"x": random(3, 40, 3, 3)}
    report, data, _ = quantized(tmp_path, model, bits=bits, samples=[feeds], mixed=False)
    got, want = check(data, feeds, atol=1e-2)(**feeds), onnxruntime_answers(model, feeds)[0]
    assert len(data) < share * len(model) and cosine(got, want) > least_cosine
    (change,) = report.outputs
    assert (report.weights, report.integer_layers, report.measured_on, change.name) == (3, 0, "samples", "y")
    assert change.cosine == pytest.approx(cosine(got, want), abs=1e-5)
    assert change.max_error == pytest.approx(np.abs(got - want).max(), rel=1e-2)


def test_an_outlier_coarsens_only_its_block(tmp_path):
    w, x = random(1000, 8), random(4, 1000)
    w[0], x[:, 0] = 100, 0
    text = "g (float[n, 1000] x) => (float[n, 8] y) { v = MatMul(x, plain)  h = MatMul(x, w)  y = Add(h, v) }"
    model = parse(text, opset=12, plain=random(1000, 8, seed=1), w=w)
    _, data, graph = quantized(tmp_path, model)
    assert {tuple(t.dims) for t in graph.initializer if t.name.endswith("_scale")} == {(8,), (32, 8)}
    check(data, {"x": x}, atol=1e-3)
    assert_close_to_original(data, model, {"x": x}, 0.999)


def test_a_tied_table_is_stored_once_and_looked_up_as_codes(tmp_path):
    model = parse(
        """g (int64[b, n] ids) => (float[b, n, 200] y) {
            rows = Gather(table, ids)  t = Transpose(table)  y = MatMul(rows, t) }""",
        table=random(200, 128) * random(200, 1),
    )
    report, data, graph = quantized(tmp_path, model)
    assert len(data) < 0.3 * len(model) and report.measured_on == "made-up inputs"
    assert {node.input[0] for node in graph.node if node.op_type == "Gather"} == {"table_codes", "table_scale"}
    feeds = {"ids": np.array([[0, 199, -3]])}
    check(data, feeds, atol=1e-3)
    assert_close_to_original(data, model, feeds, 0.9999)


def test_branches_are_quantised_and_state_is_not(tmp_path):
    x, memory = E.input("x", (1, 32)), E.parameter(random(32, 32), name="memory")
    y = E.cond(x.sum() > 0, lambda: x @ random(32, 32, seed=1), lambda: x @ memory)
    model = strida.build({"y": y}, updates={memory: memory + 1}).to_bytes()
    report, data, _ = quantized(tmp_path, model)
    assert report.weights == 1
    assert_same(strida.load(data).state["memory"], random(32, 32))
    assert_close_to_original(data, model, {"x": np.abs(random(1, 32))}, 0.9999)


def residual_network():
    x = E.input("x", ("n", 3, 12, 12))
    statistics = random(8), 20 + random(8, seed=1), random(8, seed=2), random(8, seed=3)
    stem = E.max_pool(E.relu(E.batch_norm(E.conv(x, random(8, 3, 3, 3), padding=1), *statistics)), 2)
    faint = random(8, 8, 1, 1) * np.float32([0, 1e-20, *[0.3] * 6]).reshape(8, 1, 1, 1)
    branch = E.conv(E.conv(stem, random(8, 1, 3, 3), padding=1, groups=8).clip(0, 6), faint, random(8))
    pooled = E.avg_pool(E.relu(stem + branch), 3).flatten(1)
    return strida.build({"y": pooled @ random(32, 10) + random(10)}).to_bytes()


def test_activations_stay_8_bit_from_layer_to_layer(tmp_path):
    model, calibration = residual_network(), ({"x": random(4, 3, 12, 12, seed=seed)} for seed in range(4))
    report, data, graph = quantized(tmp_path, model, calibration=calibration)
    assert (report.integer_layers, report.measured_on) == (4, "calibration")
    assert not operators(graph).keys() & {"Relu", "Clip", "BatchNormalization"}
    makers = {name: node for node in graph.node for name in node.output}
    residual = next(node for node in graph.node if node.op_type == "Add")
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type in ("Conv", "MatMul", "MaxPool", "AveragePool") or node == residual:
            assert {makers[name].op_type for name in node.input} == {"DequantizeLinear"}
        if node.op_type == "Conv":
            stored = [types[makers[name].input[0]] for name in node.input[1:]]
            assert stored == [onnx.TensorProto.INT8, onnx.TensorProto.INT32][: len(stored)]
    feeds = {"x": random(2, 3, 12, 12, seed=9)}
    assert_close_to_original(data, model, feeds, 0.999)
    assert cosine(strida.load(data)(**feeds), onnxruntime_answers(data, feeds)[0]) > 0.9999


def test_a_weight_is_found_behind_casts_and_transposes(tmp_path):
    text = "g (float[n, 32] x) => (float[n, 64] y) { c = Cast<to=1>(w)  t = Transpose(c)  y = MatMul(x, t) }"
    model, feeds = parse(text, w=random(64, 32, dtype=np.float16)), {"x": random(9, 32)}
    report, data, graph = quantized(tmp_path, model, calibration=[feeds])
    assert report.integer_layers == 1 and not operators(graph).keys() & {"Cast", "Transpose"}
    assert_close_to_original(data, model, feeds, 0.999)


def test_a_clip_stays_where_saturation_cannot_replace_it(tmp_path):
    model = parse(
        """g (float[n, 16] x) => (float[n, 16] y, float[n, 16] r) {
            h = MatMul(x, w)  c = Clip<min=2.0, max=5.0>(h)  p = MatMul(c, w)  r = Relu(p)  y = Gemm(r, w, b) }""",
        opset=10, w=random(16, 16), b=random(1, 16),
    )  # fmt: skip
    feeds = {"x": random(20, 16)}
    _, data, graph = quantized(tmp_path, model, calibration=[feeds])
    assert (operators(graph)["Clip"], operators(graph)["Relu"]) == (1, 1)
    assert_close_to_original(data, model, feeds, 0.999)


def test_calibration_copes_with_zeros_and_infinities(tmp_path):
    model = parse("g (float[n, 16] x) => (float[n, 16] y) { y = Gemm(x, w, b) }", w=random(16, 16), b=random(16))
    with pytest.warns(UserWarning, match="NaNs or infinities"):
        _, data, _ = quantized(tmp_path, model, calibration=[{"x": np.full((1, 16), value)} for value in (0, np.inf)])
    assert_same(strida.load(data)(np.zeros((1, 16))), random(16)[None], atol=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"bits": 3},
        {"bits": 4, "calibration": [{"x": random(1, 3, 12, 12)}]},
        {"calibration": []},
        {"calibration": {"x": random(1, 3, 12, 12)}},
        {"calibration": [{"wrong": random(1, 3, 12, 12)}]},
        {"samples": [{"x": random(1, 3)}]},
    ],
)
def test_mistakes_are_refused_and_nothing_is_written(tmp_path, options):
    with pytest.raises(strida.InputError):
        quantize(residual_network(), tmp_path / "small.onnx", **options)
    assert not list(tmp_path.iterdir())


def test_the_source_is_never_overwritten_nor_quantised_twice(tmp_path):
    quantized(tmp_path, residual_network())
    with pytest.raises(strida.InputError, match="the model itself"):
        quantize(tmp_path / "small.onnx", tmp_path / "small.onnx")
    with pytest.raises(strida.UnsupportedError, match="quantised already"):
        quantize(tmp_path / "small.onnx", tmp_path / "smaller.onnx")


def test_the_bias_makes_up_for_rounded_weights(tmp_path):
    def lopsided(*shape):  # each row's first value sets its scale, and the others all round down
        weight = np.full(shape, 0.4, np.float32) + np.abs(random(*shape)).round()
        weight.reshape(len(weight), -1)[:, 0] = 127
        return weight

    model = parse(
        """g (float[n, 8, 5, 5] x, float[n, 3, 16] s, float[16, n] t) => (float[n, 6, 3, 3] c, float[n, 3, 6] m,
            float[n, 6] g) {
            c = Conv<group=2>(x, k, b)  p = MatMul(s, w)  m = Add(p, b)  g = Gemm<transA=1, transB=1>(t, v, b) }""",
        k=lopsided(6, 4, 3, 3), w=lopsided(6, 16).T, v=lopsided(6, 16), b=random(6),
    )  # fmt: skip
    # Whole numbers up to 255 are their own codes, so only the weights are rounded.
    levels = np.arange(15, 256, 16, dtype=np.float32)
    shapes = {"x": (levels[1::2, None, None], (2, 8, 5, 5)), "s": (levels, (2, 3, 16)), "t": (levels[:, None], (16, 2))}
    feeds = {name: np.broadcast_to(values, shape).copy() for name, (values, shape) in shapes.items()}
    _, data, _ = quantized(tmp_path, model, calibration=[feeds])
    for got, want in zip(onnxruntime_answers(data, feeds), onnxruntime_answers(model, feeds), strict=True):
        assert_same(got, want, rtol=0, atol=0.6)  # the bias has steps of 1; uncorrected, the error is in the hundreds


@pytest.mark.parametrize(("ending", "precise"), [("Relu", True), ("Identity", False)])
def test_codes_are_not_spent_on_what_relu_discards(tmp_path, ending, precise):
    model = parse(
        f"""g (float[n, 2] x) => (float[n, 2] y) {{
            a = MatMul(x, w)  b = MatMul(x, v)  s = Add(a, b)  r = {ending}(s)  y = MatMul(r, v) }}""",
        w=np.diag(np.float32([1, -1000])), v=np.eye(2, dtype=np.float32),
    )  # fmt: skip
    feeds = {"x": np.abs(random(200, 2))}
    _, data, _ = quantized(tmp_path, model, calibration=[feeds])
    (got,), (want,) = onnxruntime_answers(data, feeds), onnxruntime_answers(model, feeds)
    assert cosine(got, want) > 0.9999 and (np.abs(got - want).max() < 0.05) == precise


@pytest.mark.parametrize(("size", "exposed", "stretched"), [(48, "", True), (8, "", False), (48, "r", False)])
def test_narrow_channels_are_stretched_in_large_maps_that_only_layers_read(tmp_path, size, exposed, stretched):
    widths = np.float32([1, 1, 0.05, 0.05]).reshape(4, 1, 1, 1)
    model = parse(
        f"""g (float[1, 3, h, w] x) => (float[1, 4, h, w] y {exposed and ", float[1, 4, h, w] r"}) {{
            a = Conv(x, j, bias)  b = Conv(x, k)  s = Add(a, b)  r = Relu(s)  y = Conv<group=2>(r, last) }}""",
        j=random(4, 3, 1, 1) * widths, k=random(4, 3, 1, 1, seed=1) * widths, bias=random(4) * widths.ravel(),
        last=random(4, 2, 1, 1) / widths,
    )  # fmt: skip
    feeds = {"x": random(1, 3, size, size)}
    _, data, _ = quantized(tmp_path, model, calibration=[feeds])
    assert_close_to_original(data, model, feeds, 0.995 if stretched else 0.95)
    got, want = onnxruntime_answers(data, feeds)[0], onnxruntime_answers(model, feeds)[0]
    assert (cosine(got[:, 2:], want[:, 2:]) > 0.995) == stretched


def code_types(graph):
    names = {onnx.TensorProto.INT4: 4, onnx.TensorProto.INT8: 8}
    return {t.name.removesuffix("_codes"): names[t.data_type] for t in graph.initializer if t.name.endswith("_codes")}


def fragile_classifier():
    """`first` has a huge weight in every block for an input that is always zero. The scores share a large offset."""
    first, x = random(64, 64), random(40, 64, seed=3)
    first[::32], x[:, ::32] = 40, 0
    model = parse(
        """g (float[n, 64] x) => (float[n, 64] y) {
            a = MatMul(x, first)  b = MatMul(a, second)  c = MatMul(b, third)  y = Add(c, offset) }""",
        first=first, second=random(64, 128, seed=1) / 64, third=random(128, 64, seed=2) / 11, offset=np.float32(-10),
    )  # fmt: skip
    return model, [{"x": part} for part in np.split(x, 5)], {"x": x}


def test_an_offset_does_not_hide_damage(tmp_path):
    model, samples, everything = fragile_classifier()
    with pytest.warns(UserWarning, match="damaged"):
        report, data, _ = quantized(tmp_path, model, bits=4, samples=samples, mixed=False)
    (got,), (want,), (change,) = *(onnxruntime_answers(x, everything) for x in (data, model)), report.outputs
    assert change.damaged and change.cosine > 0.99 and report.samples == 5 and "WARNING" in str(report)
    assert change.centred_cosine == pytest.approx(
        cosine(*(y - y.mean(1, keepdims=True) for y in (got, want))), abs=1e-3
    )
    assert change.top1_agreement == (got.argmax(1) == want.argmax(1)).mean()


def test_only_the_layer_that_does_the_damage_keeps_8_bits(tmp_path):
    model, samples, everything = fragile_classifier()
    report, data, graph = quantized(tmp_path, model, bits=4, samples=samples)
    assert code_types(graph) == {"first": 8, "second": 4, "third": 4}
    assert (report.kept_at_8_bits, report.four_bit_share, report.warnings) == (["a"], 0.8, [])
    got, want = (onnxruntime_answers(x, everything)[0] for x in (data, model))
    assert cosine(got + 10, want + 10) > 0.98


def test_weights_in_branches_are_tried_at_4_bits_too(tmp_path):
    x, fragile = E.input("x", (8, 32)), random(32, 32)
    fragile[0] = 40
    y = E.cond(x.sum() < 1e9, lambda: (x * (np.arange(32) > 0)) @ fragile, lambda: x) @ random(32, 96, seed=1)
    with pytest.warns(UserWarning, match="made-up inputs only"):
        report, _, _ = quantized(tmp_path, strida.build({"y": y}).to_bytes(), bits=4)
    assert report.four_bit_share == 0.75 and report.outputs[0].centred_cosine > 0.98


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize(
    ("exclude", "left"),
    [("h", "v"), ("v", "v"), ("Gemm", "w"), (["[vw]"], "v w"), ("ta*", "table"), (("h", "y"), "v w")],
)
def test_excluded_layers_stay_in_floats(tmp_path, exclude, left, calibrated):
    weights = {"table": random(100, 16), "v": random(24, 16), "w": random(24, 32), "u": random(32, 32)}
    model = parse(
        """g (int64[n] ids) => (float[n, 32] z) {
            e = Gather(table, ids)  t = Transpose(v)  h = MatMul(e, t)  y = Gemm(h, w)  z = MatMul(y, u) }""",
        **weights,
    )
    feeds = {"ids": np.arange(100)}
    _, data, graph = quantized(tmp_path, model, exclude=exclude, calibration=[feeds] if calibrated else None)
    floats = [t for t in graph.initializer if t.data_type == onnx.TensorProto.FLOAT and len(t.dims) == 2]
    assert sorted(np.prod(t.dims) for t in floats) == sorted(weights[name].size for name in left.split())
    assert_close_to_original(data, model, feeds, 0.999)


def test_a_pattern_must_match_and_leave_something(tmp_path):
    model, _, _ = fragile_classifier()
    with pytest.raises(strida.InputError, match=r"matches no layer.*'second'"):
        quantize(model, tmp_path / "small.onnx", exclude="secnd")
    with pytest.raises(strida.UnsupportedError, match="all are excluded"):
        quantize(model, tmp_path / "small.onnx", exclude="*")


@pytest.mark.parametrize(("dtype", "bits", "least"), [(ml_dtypes.bfloat16, 4, 0.99), (np.float16, 8, 0.9999)])
def test_weights_of_16_bits(tmp_path, dtype, bits, least):
    table, w, ids = random(100, 64).astype(dtype), random(64, 256).astype(dtype), np.arange(9)
    name = np.dtype(dtype).name
    text = f"g (int64[n] ids) => ({name}[n, 256] y) {{ rows = Gather(table, ids)  y = MatMul(rows, w) }}"
    model = parse(text, table=table, w=w)
    report, data, _ = quantized(tmp_path, model, bits=bits, samples=[{"ids": ids}])
    got = strida.load(data)(ids)
    assert report.weights == 2 and got.dtype == dtype and len(data) < len(model) * (0.45 if bits == 4 else 0.6)
    assert cosine(got.astype(float), table[ids].astype(float) @ w.astype(float)) > least


def test_no_layer_is_spared_where_all_harm_alike(tmp_path):
    y = E.input("x", (256, 64))
    for seed in range(10):
        y = y @ np.linalg.qr(random(64, 64, seed=seed))[0]
    report, _, _ = quantized(tmp_path, strida.build({"y": y}).to_bytes(), bits=4, samples=[{"x": random(256, 64)}])
    assert report.outputs[0].centred_cosine < 0.98 and report.four_bit_share == 1
