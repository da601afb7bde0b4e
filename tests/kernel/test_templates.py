"""Each template against onnxruntime, at sizes that reach its edges. CI runs this folder for each kind of processor."""

import ml_dtypes
import numpy as np
import pytest

import strida
from strida.codegen.cpu.processors import native_target
from strida.runtime.model import session_of
from strida.tools import profile
from tests.support import assert_same, onnxruntime_answers, parse, random, single


def kinds(model):
    steps = (step for program in session_of(model).compiled.programs() for step in program.steps)
    return [step.kernel.rsplit("_", 1)[0] for step in steps]


def agree(data, *calls, tolerance=2e-5):
    """Errors are relative to the largest value, as long sums cancel. Returns the model."""
    model = strida.load(data, threads=2)
    for feeds in calls:
        for got, want in zip(model.run(feeds).values(), onnxruntime_answers(data, feeds), strict=True):
            assert_same(got, want, 0, tolerance * np.abs(want).max())
    return model


@pytest.mark.parametrize(
    ("kind", "image", "weights", "attributes"),
    [
        ("winograd", (2, 64, 27, 29), (70, 64, 3, 3), {"pads": [1, 0, 1, 2]}),
        ("winograd", (1, 67, 40, 33), (64, 67, 3, 3), {"pads": [2] * 4, "dilations": [2, 2]}),
        ("winograd", (1, 128, 301), (96, 128, 5), {"pads": [6, 6], "dilations": [3]}),
        ("winograd", (1, 128, 250), (128, 128, 7), {"pads": [3, 3]}),
        ("winograd", (1, 128, 200, 2), (128, 128, 3, 1), {}),
        ("winograd", (2, 35, 5, 18, 17), (40, 35, 3, 3, 3), {"pads": [1, 1, 0, 2, 1, 1]}),
        ("winograd", (1, 32, 9, 20, 20), (32, 32, 2, 3, 3), {"strides": [2, 1, 1], "dilations": [3, 1, 2]}),
        ("gemm", (1, 3, 23, 21), (24, 3, 5, 5), {"pads": [2] * 4, "strides": [2, 2]}),
        ("gemm", (2, 36, 9, 9), (42, 18, 3, 3), {"pads": [1] * 4, "group": 2}),
        ("gemm", (1, 1024, 7, 7), (65, 1024, 3, 3), {"pads": [1] * 4, "strides": [2, 2]}),
        ("gemm", (1, 17, 4, 5, 6), (9, 17, 2, 3, 3), {"pads": [0, 1, 1, 1, 1, 1], "strides": [1, 2, 1]}),
        ("depthwise", (2, 37, 11, 13), (37, 1, 3, 3), {"pads": [1] * 4, "group": 37}),
        ("depthwise", (1, 16, 17, 15), (32, 1, 5, 5), {"pads": [2] * 4, "strides": [2, 2], "group": 16}),
        ("depthwise", (2, 44, 9, 11), (44, 4, 3, 3), {"pads": [1] * 4, "strides": [1, 2], "group": 11}),
        ("depthwise", (1, 22, 30), (22, 2, 5), {"pads": [4, 1], "dilations": [2], "group": 11}),
    ],
)
@pytest.mark.parametrize("open_sizes", [False, True])
def test_convolutions(kind, image, weights, attributes, open_sizes):
    inputs = random(*image), random(*weights), random(weights[0])
    data, feeds = single("Conv", *inputs, constants=[1, 2], open_sizes=open_sizes, **attributes)
    larger = {"in0": random(*image[:2], *(size + 3 for size in image[2:]))}
    assert kind in kinds(agree(data, feeds, *[larger] * open_sizes))


@pytest.mark.parametrize(
    ("image", "weights", "attributes"),
    [
        ((2, 11, 4, 5, 9), (11, 1, 3, 3, 3), {"pads": [1, 0, 1, 2, 1, 1], "strides": [1, 1, 2], "group": 11}),
        ((1, 19, 70), (19, 1, 35), {"pads": [17, 3], "group": 19}),
        ((2, 13, 9, 21), (1, 13, 3, 2), {"pads": [1] * 4, "dilations": [2, 1]}),
        ((1, 10, 6, 7), (5, 2, 3, 3), {"group": 5}),
    ],
)
def test_convolutions_with_one_output_to_a_group(image, weights, attributes):
    agree(*single("Conv", random(*image), random(*weights), constants=[1], open_sizes=True, **attributes))
    codes = (np.random.default_rng(0).integers(0, 256, shape, np.uint8) for shape in (image, weights))
    agree(*single("ConvInteger", *codes, np.uint8(9), constants=[1, 2], **attributes), tolerance=0)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize(
    ("image", "attributes"),
    [
        ((2, 9, 12, 14), {"kernel_shape": [7, 5], "pads": [3, 0, 1, 2], "strides": [2, 1], "ceil_mode": 1}),
        ((2, 1, 11, 37), {"kernel_shape": [3, 3], "pads": [1] * 4, "strides": [1, 2]}),
        ((1, 2, 20, 45), {"kernel_shape": [5, 35], "dilations": [2, 1]}),
        ((2, 5, 6, 7, 9), {"kernel_shape": [3, 2, 3], "pads": [1, 0, 1, 0, 1, 2], "strides": [2, 1, 2]}),
    ],
)
def test_pools_that_are_large_deep_or_have_few_channels(op, image, attributes):
    data, feeds = single(op, random(*image), open_sizes=True, **attributes)
    agree(data, feeds, {"in0": random(*image[:2], *(size + 3 for size in image[2:]))})


@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 131, 67), (7, 5, 3), (50, 8192, 33), (260, 64, 200)])
@pytest.mark.parametrize("constants", [[1], []])
def test_matrix_products(rows, depth, columns, constants):
    agree(*single("MatMul", random(2, rows, depth), random(depth, columns), constants=constants))


@pytest.mark.parametrize("left", [np.int8, np.uint8])
def test_integer_products_are_exact_over_the_full_range(left):
    rng = np.random.default_rng(0)
    a = rng.choice([np.iinfo(left).min, np.iinfo(left).max, 7], (13, 131)).astype(left)
    b = rng.choice([-128, 127, -5], (131, 37)).astype(np.int8)
    data, feeds = single("MatMulInteger", a, b, left(3), constants=[1, 2])
    assert_same(strida.load(data)(**feeds), (a.astype(np.int32) - 3) @ b.astype(np.int32))


@pytest.mark.parametrize("depth", [2, 4, 8, 16])
def test_integer_convolutions_in_narrow_groups_are_exact(depth):
    rng = np.random.default_rng(0)
    image = rng.integers(0, 256, (1, 3 * depth, 6, 7), np.uint8)
    weights = rng.integers(0, 256, (3 * depth, depth, 3, 3), np.uint8)
    agree(*single("ConvInteger", image, weights, np.uint8(9), constants=[1, 2], group=3, pads=[1] * 4), tolerance=0)


@pytest.mark.parametrize("dtype", ["f4", "f8", "i1", "u1", "i4", "u4", "i8", "u8"])
@pytest.mark.parametrize("largest", [0, 1])
def test_sorting_is_stable_over_the_full_range(dtype, largest):
    if dtype[0] == "f":
        values = [-np.inf, -3e38, -1, -1e-42, -0.0, 0.0, 1e-42, 2, np.inf, np.nan, -np.nan]
    else:
        values = [np.iinfo(dtype).min, 0, 1, np.iinfo(dtype).max // 2 + 1, np.iinfo(dtype).max]
    x = np.random.default_rng(0).choice(np.array(values, dtype), 60)
    want = 59 - np.argsort(x[::-1], kind="stable")[::-1] if largest else np.argsort(x, kind="stable")
    data, feeds = single("TopK", x, np.int64([57]), constants=[1], outputs=2, largest=largest)
    assert_same(strida.load(data)(**feeds)[1], want[:57])


@pytest.mark.parametrize("image", [(2, 5, 9, 11), (1, 5, 1, 40), (1, 5, 33), (2, 5, 3, 4, 5)])
@pytest.mark.parametrize("groups", [1, 6, 24])
@pytest.mark.parametrize("open_sizes", [False, True])
@pytest.mark.parametrize(
    "norm",
    [
        "y = GroupNormalization<num_groups={}>(wide, scale, bias)",
        "flat = Reshape(wide, split) n = InstanceNormalization(flat, a, b) shape = Shape(wide) y = Reshape(n, shape)",
    ],
)
def test_group_norms_keep_the_channels_last(image, groups, open_sizes, norm):
    sizes = [f"n{axis}" if open_sizes and axis != 1 else size for axis, size in enumerate(image)]
    taps = (1,) * (len(image) - 2)
    data = parse(
        f"""g (float[{", ".join(map(str, sizes))}] x) => (float[{", ".join("?" * len(image))}] z) {{
            wide = Conv(x, widen, bias) {norm.format(groups)} z = Conv(y, narrow)
        }}""",
        widen=random(24, 5, *taps),
        narrow=random(7, 24, *taps),
        scale=random(24),
        bias=random(24, seed=1) + 3,
        a=random(groups),
        b=random(groups, seed=1),
        split=[0, groups, -1],
    )
    larger = {"x": random(3, 5, *(size + 2 for size in image[2:]))}
    model = agree(data, {"x": random(*image)}, *[larger] * open_sizes, tolerance=1e-4)
    assert "columns" in kinds(model)


def test_attention_over_several_blocks_of_keys():
    data = parse(
        """g (float[2, m, 20] q, float[2, n, 20] k, float[2, n, 13] v, float[m, n] mask) => (float[2, m, 13] y) {
            t = Transpose<perm=[0, 2, 1]>(k) s = MatMul(q, t) masked = Add(s, mask) p = Softmax(masked) y = MatMul(p, v)
        }"""
    )

    def call(m, n):
        mask = np.where(np.arange(n) < n - 1 - np.arange(m)[:, None], -np.inf, 0).astype(np.float32)
        return {"q": random(2, m, 20), "k": random(2, n, 20, seed=1), "v": random(2, n, 13), "mask": mask}

    assert set(kinds(agree(data, call(37, 700), call(5, 3), call(64, 9)))) - {"transpose", "copy", "fill"} == {
        "attention"
    }


@pytest.mark.parametrize("low", [-np.inf, np.finfo("f").min, -1e4])
@pytest.mark.parametrize("formula", ["Add(s, mask)", "Where(seen, s, low)", "Mul(s, mask)"])
def test_attention_skips_only_keys_that_cannot_count(low, formula):
    data = parse(
        f"""g (float[m, 8] q, float[8, n] k, float[n, 5] v, bool[m, n] seen) => (float[m, 5] y) {{
            s = MatMul(q, k) mask = Where(seen, zero, low) masked = {formula} p = Softmax(masked) y = MatMul(p, v)
        }}""",
        zero=np.float32(0),
        low=np.float32(low),
    )
    model, rng = strida.load(data), np.random.default_rng(0)
    rows, keys = np.ogrid[:70, :600]
    causal, padded, blind_rows = keys <= 8 * rows, (keys < 333) & (rows >= 0), (keys < 9) & (rows % 50 != 3)
    # Small whole numbers make the scores exact, so a row without any key has one right answer.
    q, k = (rng.integers(-1, 2, shape).astype(np.float32) for shape in ((70, 8), (8, 600)))
    for seen in causal, padded, blind_rows, np.zeros_like(causal):
        with np.errstate(all="ignore"):
            s, mask = q @ k, np.where(seen, 0, low).astype(np.float32)
            masked = {"Add": s + mask, "Whe": np.where(seen, s, mask), "Mul": s * mask}[formula[:3]]
            weights = np.exp(masked - masked.max(1, keepdims=True))
            want = weights / weights.sum(1, keepdims=True) @ random(600, 5)
        assert_same(model(q, k, random(600, 5), seen), want)
    assert "attention" in kinds(model)


@pytest.mark.parametrize("height", ["96", "h"])
def test_an_inverted_residual_runs_in_strips(height):
    data = parse(
        f"""g (float[1, 16, {height}, 96] x) => (float[1, 16, a, 96] y) {{
            wide = Conv(x, expand) on = Relu(wide) filtered = Conv<group=96, pads=[1, 1, 1, 1]>(on, depthwise)
            kept = Relu(filtered) narrow = Conv(kept, project) y = Add(narrow, x)
        }}""",
        expand=random(96, 16, 1, 1),
        depthwise=random(96, 1, 3, 3),
        project=random(16, 96, 1, 1),
    )
    model = agree(data, *({"x": random(1, 16, size, 96)} for size in ([96, 101, 3] if height == "h" else [96])))
    traced = profile(model, {"x": random(1, 16, 96, 96)}, runs=1).steps
    assert sum(step.calls for step in traced if step.kernel.startswith("depthwise")) > 2


def test_a_quantised_convolution_runs_on_integers_within_one_step():
    rng = np.random.default_rng(0)
    data = parse(
        """g (int8[1, 19, 9, 9] x) => (int8[1, 21, 9, 9] y) {
            real = DequantizeLinear(x, xs, xz) w = DequantizeLinear<axis=0>(codes, ws)
            b = DequantizeLinear<axis=0>(bias, bs)
            sums = Conv<pads=[1, 1, 1, 1]>(real, w, b) on = Relu(sums) y = QuantizeLinear(on, ys, yz)
        }""",
        xs=np.float32(0.03),
        xz=np.int8(-7),
        codes=rng.integers(-127, 128, (21, 19, 3, 3), np.int8),
        ws=(scales := rng.uniform(0.001, 0.002, 21).astype(np.float32)),
        bias=rng.integers(-9999, 9999, 21, np.int32),
        bs=scales * np.float32(0.03),
        ys=np.float32(0.02),
        yz=np.int8(-101),
    )
    feeds, model = {"x": rng.integers(-128, 128, (1, 19, 9, 9), np.int8)}, strida.load(data)
    (want,) = onnxruntime_answers(data, feeds)
    assert np.abs(model(**feeds).astype(int) - want).max() <= 1
    (program,) = session_of(model).compiled.programs()
    assert sum(block.size for block in program.constants.values()) < 4 * 21 * 19 * 9 * 1.3  # padded, yet below floats


@pytest.mark.parametrize("zero", [np.int8(-128), np.int8(-3), np.int8(0), np.uint8(128), np.uint8(255)])
def test_requantising_rounds_ties_to_even_before_it_adds_the_zero_point(zero):
    codes, x = np.arange(-19, 19, dtype=np.int8)[None], np.arange(-128, 128, dtype=np.int8)[:, None]
    data = parse(
        f"""g (int8[256, 1] x) => ({zero.dtype}[256, 38] y) {{
            real = DequantizeLinear(x, one) w = DequantizeLinear(codes, one) sums = MatMul(real, w)
            y = QuantizeLinear(sums, four, zero)
        }}""",
        one=np.float32(1),
        four=np.float32(4),
        codes=codes,
        zero=zero,
    )
    limits = np.iinfo(zero.dtype)
    want = np.clip(np.rint(x.astype(int) * codes / 4) + zero, limits.min, limits.max)
    assert_same(strida.load(data)(x), want.astype(zero.dtype))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("columns", [1, 5, 48, 130, "n"])
@pytest.mark.parametrize("outputs", ["y", "y, gate", "y, real"])
def test_a_quantised_activation_is_looked_up_in_a_table(dtype, columns, outputs):
    name, zero = np.dtype(dtype).name, dtype(9)
    declared = ", ".join(
        f"{'float' if each == 'real' else name}[256, {columns}] {each}" for each in outputs.split(", ")
    )
    data = parse(
        f"""g ({name}[256, {columns}] x) => ({declared}) {{
            real = DequantizeLinear(x, scale, zero) s = Sigmoid(real) gate = QuantizeLinear(s, fine, zero)
            g = DequantizeLinear(gate, fine, zero) product = Mul(real, g) y = QuantizeLinear(product, coarse, zero)
        }}""",
        scale=np.float32(0.0437),
        fine=np.float32(0.0091),
        coarse=np.float32(0.0331),
        zero=zero,
    )
    x = np.add.outer(np.arange(256), 37 * np.arange(23 if columns == "n" else columns)).astype(dtype)
    real, limits = (x - 9.0) * 0.0437, np.iinfo(dtype)
    gate = np.rint(1 / (1 + np.exp(-real)) / 0.0091)
    want = np.clip(np.rint(real * gate * 0.0091 / 0.0331) + 9, limits.min, limits.max)
    model = strida.load(data)
    assert_same(model.run({"x": x})["y"], want.astype(dtype))
    if outputs == "y" and "avx2" in native_target().features:
        (program,) = session_of(model).compiled.programs()
        assert not any("float" in step.source for step in program.steps)


def test_bounds_that_are_not_whole_are_not_taken_for_a_quantiser():
    data = parse(
        """g (int8[9, 1] x) => (int8[9, 2] y) {
            real = DequantizeLinear(x, scale) w = DequantizeLinear(codes, scale) sums = MatMul(real, w)
            whole = Round(sums) bounded = Clip(whole, low, high) y = Cast<to=3>(bounded)
        }""",
        scale=np.float32(2),
        codes=np.int8([[1, -1]]),
        low=np.float32(-5.7),
        high=np.float32(10.7),
    )
    x = np.arange(9, dtype=np.int8)[:, None]
    assert_same(strida.load(data)(x), np.clip(x * np.int8([4, -4]), -5, 10))


@pytest.mark.parametrize(
    ("dtype", "span", "depth", "block", "bytes_each"),
    [
        (np.int8, (-128, 128), 768, 0, 1),
        (np.uint8, (0, 256), 512, 256, 1),
        (np.uint8, (0, 17), 100, 20, 1),
        (np.int8, (-2, 2), 512, 128, 0.25),
        (ml_dtypes.int4, (-8, 8), 256, 32, 0.5),
        (ml_dtypes.uint4, (0, 16), 240, 24, 0.5),
        (np.int8, (-128, 128), 131, 0, 1),  # no whole words
    ],
)
@pytest.mark.parametrize("minima", [False, True])
def test_codes_of_every_width(dtype, span, depth, block, bytes_each, minima):
    """Against float64. The inputs have a large mean, which the zero points must not turn into an error."""
    rng, runs = np.random.default_rng(0), depth // (block or depth)
    codes, zeros = rng.integers(*span, (depth, 190)), rng.integers(*span, (runs, 190))
    scales, offsets = random(runs, 190), random(runs, 1, 190) * minima
    data = parse(
        f"""g (float[n, {depth}] x) => (float[n, 190] y) {{
            w = DequantizeLinear<axis=0, block_size={block or depth}>(codes, scales, zeros)
            runs = Reshape(w, split) moved = Add(runs, offsets) m = Reshape(moved, whole) y = MatMul(x, {"wm"[minima]})
        }}""",
        codes=codes.astype(dtype),
        scales=scales,
        zeros=zeros.astype(dtype),
        offsets=offsets,
        split=[runs, -1, 190],
        whole=[-1, 190],
    )
    weights = (codes.reshape(runs, -1, 190) - zeros[:, None]) * scales[:, None].astype(float) + offsets
    model = strida.load(data, threads=2)
    for x in random(9, depth) + 3, random(1, depth) + 3:
        want = x @ weights.reshape(depth, 190)
        assert_same(model(x), want.astype(np.float32), 0, 3e-6 * np.abs(want).max())
    for program in session_of(model).compiled.programs():
        stored = sum(block.size for block in program.constants.values())
        assert stored < 1.1 * (bytes_each * codes.size + 9 * scales.size)


@pytest.mark.parametrize("block", [0, 32])
def test_quantised_weights_stay_compressed(block):
    codes = np.random.default_rng(0).integers(-127, 128, (256, 190), np.int8)
    data = parse(
        f"""g (float[n, 256] x) => (float[n, 190] y) {{
            w = DequantizeLinear<axis={0 if block else 1}, block_size={block}>(codes, scales) y = MatMul(x, w)
        }}""",
        codes=codes,
        scales=random(8, 190) if block else random(190),
    )
    model = agree(data, {"x": random(9, 256)}, {"x": random(1, 256)})
    for program in session_of(model).compiled.programs():
        assert sum(stored.size for stored in program.constants.values()) < 1.3 * codes.size
