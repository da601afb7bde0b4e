"""Gradients of whole graphs: against PyTorch, through control flow, in files, and where there are none."""

import numpy as np
import onnx
import pytest

import strida
from strida import expr as E
from strida.runtime.model import session_of
from tests.support import DEVICES, parse, random

torch = pytest.importorskip("torch")
F = torch.nn.functional


def weights(rng, *shape):
    return rng.standard_normal(shape).astype("f4") / np.float32(np.sqrt(np.prod(shape[1:])))


def convolution(rng, x, t, new):
    groups = int(rng.choice([n for n in (1, 1, 2, t.shape[1]) if t.shape[1] % n == 0]))
    taps, stride, pad, gap = (
        int(rng.choice(options)) for options in ((1, 2, 3, 3), (1, 1, 2, 3), (0, 1, 2), (1, 1, 2))
    )
    options = {"stride": stride, "padding": max(pad, (taps - 1) * gap // 2 + 1), "dilation": gap, "groups": groups}
    w, tw = new(groups * int(rng.choice([1, 2, 16 // groups or 1])), t.shape[1] // groups, taps, taps)
    return E.conv(x, w, **options), F.conv2d(t, tw, **options)


def transposed(rng, x, t, new):
    w, tw = new(t.shape[1], 3, 3, 3)
    return E.conv_transpose(x, w, stride=2, padding=1), F.conv_transpose2d(t, tw, stride=2, padding=1)


def pool(rng, x, t, new):
    window = int(rng.integers(2, 4)), int(rng.integers(1, 4)), 1
    if rng.random() < 0.5:
        return E.max_pool(x, *window), F.max_pool2d(t, *window)
    return E.avg_pool(x, *window, count_include_pad=True), F.avg_pool2d(t, *window)


def dense(rng, x, t, new):
    (w, tw), (b, tb) = new(5, t.shape[1]), new(5)
    return (x.swapaxes(1, 3) @ w.T + b).swapaxes(1, 3), (t.swapaxes(1, 3) @ tw.T + tb).swapaxes(1, 3)


def attention(rng, x, t, new):
    return E.softmax(x @ x.swapaxes(2, 3) * 0.3) @ x, F.scaled_dot_product_attention(t, t, t, scale=0.3)


def norm(rng, x, t, new):
    w, tw = new(t.shape[1])
    y, ty = E.layer_norm(x.swapaxes(1, 3), w, eps=0.1), F.layer_norm(t.swapaxes(1, 3), tw.shape, tw, eps=0.1)
    return y.swapaxes(1, 3), ty.swapaxes(1, 3)


def picked(rng, x, t, new):
    order = rng.integers(0, t.shape[1], 4)
    return x[:, order], t[:, order]


STEPS = [
    *[convolution] * 3, transposed, pool, dense, attention, norm, picked,
    lambda rng, x, t, new: (E.relu(x) + 0.1 * x, F.relu(t) + 0.1 * t),
    lambda rng, x, t, new: (E.silu(x), F.silu(t)),
    lambda rng, x, t, new: (E.gelu(x) * E.tanh(x), F.gelu(t) * t.tanh()),
    lambda rng, x, t, new: (x[:, :, ::2, ::-1], t[:, :, ::2].flip(3)),
    lambda rng, x, t, new: (E.concat([x[:, 1:] * 2, x[:, :1]], 1), torch.cat([t[:, 1:] * 2, t[:, :1]], 1)),
    lambda rng, x, t, new: (x - x.mean((0, 2), keepdims=True), t - t.mean((0, 2), keepdim=True)),
    lambda rng, x, t, new: (x.swapaxes(2, 3).cumsum(2) / 4, t.swapaxes(2, 3).cumsum(2) / 4),
]  # fmt: skip


@pytest.mark.parametrize("seed", range(24))
def test_a_random_graph_at_two_sizes_agrees_with_pytorch(seed):
    model = None
    for shape in ((2, 16, 9, 8), (3, 16, 6, 11))[: 1 + seed % 2]:
        rng, leaves = np.random.default_rng(seed), {}

        def new(*sizes, rng=rng, leaves=leaves):
            x = E.parameter(value := weights(rng, *sizes))
            leaves[x] = torch.tensor(value, dtype=torch.float64, requires_grad=True)
            return x, leaves[x]

        x = E.input("x", ("n", 16, "h", "w") if seed % 2 else shape)
        leaves[x] = t = torch.tensor(value := random(*shape), dtype=torch.float64, requires_grad=True)
        for step in rng.choice(len(STEPS), 4):
            x, t = STEPS[step](rng, x, t, new)
        gradients = {f"d{n}": g for n, g in enumerate(E.grad(E.sin(x).sum(), list(leaves)))}
        model = model or strida.build(gradients, device=DEVICES[0])
        for got, want in zip(
            model.run({"x": value}).values(), torch.autograd.grad(t.sin().sum(), list(leaves.values())), strict=True
        ):
            np.testing.assert_allclose(got, want, rtol=1e-3, atol=2e-4 * max(float(want.abs().max()), 1))


@pytest.mark.parametrize("device", [device for device in DEVICES if device != "reference"])
def test_branches_and_loops_whose_course_depends_on_the_data(device):
    def trip(h, total):
        return E.cond(h[0] > 0, lambda: E.tanh(h @ w), lambda: h * w[0] + 0.3), total + (h * h).sum() + 1

    x, w = E.input("x", (3,)), E.input("w", (3, 3))
    h, total = E.while_loop(lambda h, total: total < 9, trip, (x, 0.0))
    model = strida.build(dict(zip(("dx", "dw"), E.grad(h.sum() * total, [x, w]), strict=True)), device=device)
    for seed in range(4):
        arrays = random(3, seed=seed) * (1 + 9 * (seed == 3)), random(3, 3, seed=seed)
        tx, tw = (torch.tensor(each, requires_grad=True) for each in arrays)
        th, ttotal = tx, 0
        while ttotal < 9:
            th, ttotal = (th @ tw).tanh() if th[0] > 0 else th * tw[0] + 0.3, ttotal + (th * th).sum() + 1
        for got, want in zip(model(*arrays), torch.autograd.grad(th.sum() * ttotal, [tx, tw]), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-4)


def test_a_gradient_of_a_gradient_of_an_intermediate_and_inside_a_loop():
    x = E.input("x", (3,))
    inner = x * x
    first, of_inner, unused = E.grad(E.sin(inner), [x, inner, E.const([1.0, 2.0])])
    (_, descended) = E.while_loop(
        lambda n, v: n < 50, lambda n, v: (n + 1, v - 0.1 * E.grad((v - x) ** 2, v)), (0, x * 0)
    )
    results = {"second": E.grad(first, x), "inner": of_inner, "unused": unused, "descended": descended}
    v = random(3)
    for model in (built := strida.build(results), strida.load(built.to_bytes())):
        wanted = 2 * np.cos(v * v) - 4 * v * v * np.sin(v * v), np.cos(v * v), [0, 0], v
        for got, want in zip(model(v), wanted, strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)
    onnx.checker.check_model(onnx.load_from_string(built.to_bytes()))


def test_kinks_and_ties_follow_pytorch():
    x, values = E.input("x", (5,)), np.array([0, 0, 2, 2, -1], "f4")
    pairs = [
        (E.relu(x), F.relu), (abs(x), torch.abs), (E.softplus(x), F.softplus), (x.max(), torch.amax),
        (x.prod(), torch.prod),
        (E.maximum(x, x[::-1]), lambda t: torch.maximum(t, t.flip(0))), (x[1:].prod(), lambda t: t[1:].prod()),
        (E.log_softmax(x)[2], lambda t: t.log_softmax(0)[2]),
        (E.op("CumProd", x[::-1], 0), lambda t: t.flip(0).cumprod(0)),
        (E.max_pool(x[None, None], 2, 1), lambda t: F.max_pool1d(t[None, None], 2, 1)),
    ]  # fmt: skip
    found = strida.build({str(n): E.grad(y, x) for n, (y, _) in enumerate(pairs)})(values)
    for got, (_, function) in zip(found, pairs, strict=True):
        t = torch.tensor(values, requires_grad=True)
        np.testing.assert_allclose(got, torch.autograd.grad(function(t).sum(), t)[0], atol=1e-6)


def test_attention_keeps_no_scores_for_the_backward_pass():
    def memory(layers):
        x = h = E.input("x", (4, 256, 8))
        for _ in range(layers):
            h = E.softmax(h @ h.swapaxes(1, 2)) @ h
        model = strida.build({"y": h, "dx": E.grad((h * h).sum(), x)})
        model(random(4, 256, 8))
        assert (
            sum(step.kernel.startswith("attention") for step in session_of(model).compiled.programs()[0].steps)
            == layers
        )
        return model.last_run.memory_bytes

    assert memory(6) - memory(2) < 4 * 256 * 256 * 4


def test_one_error_names_all_that_has_no_gradient():
    x = E.input("x", (4,))
    codes = [E.op("QuantizeLinear", y, 0.1) for y in (x, x * 2)]
    y = E.op("DequantizeLinear", codes[0], 0.1).named("first") + E.op("DequantizeLinear", codes[1], 0.2).named("second")
    with pytest.raises(
        strida.UnsupportedError, match=r'"first", which reads quantised.*"second", which reads quantised'
    ):
        strida.build({"dx": E.grad(y, x)})(random(4))
    called = E.call_python(np.sin, x * 2, like=x).named("sine")
    with pytest.raises(strida.UnsupportedError, match='"sine", which runs on the host'):
        strida.build({"dx": E.grad(called * x, x)})(random(4))
    with pytest.raises(strida.ModelError, match="only expressions of floats"):
        E.grad(x.argmax(), x)


def test_onnx_gives_its_gradient_other_values_than_the_graph_has():
    data = parse("""g (float[3] a, float[3] b, float[3] other) => (float[3] da) {
        c = Mul(a, b)  d = Mul(c, a)
        da = ai.onnx.preview.training.Gradient <xs = ["a"], zs = ["b"], y = "d"> (other, b) }""")
    a, b, other = (random(3, seed=seed) for seed in range(3))
    np.testing.assert_allclose(strida.load(data)(a, b, other), 2 * other * b, rtol=1e-5)


def test_a_loop_may_quantise_what_needs_no_gradient():
    def trip(row, total):
        return row + 1, total + (E.op("DequantizeLinear", E.op("QuantizeLinear", x[row], 0.5), 0.5) * w).sum()

    x, w = E.input("x", (2, 2)), E.input("w", (2,))
    model = strida.build({"dw": E.grad(E.while_loop(lambda row, _: row < 2, trip, (0, 0.0))[1], w)})
    assert list(model([[1.1, 2], [3, 4.4]], [1, 1])) == [4, 6.5]
