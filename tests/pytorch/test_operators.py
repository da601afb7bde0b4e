"""ATen's operators against eager PyTorch. Each group is exported once with open sizes, and then run at other sizes."""

import io
import math

import numpy as np
import pytest

import strida

torch = pytest.importorskip("torch")
F, nn = torch.nn.functional, torch.nn


def arithmetic(x, i):
    y, half = x.flip(0) + 0.1, x.half()
    yield from (x.abs().sqrt(), x.abs().rsqrt(), x.sigmoid(), x.tanh(), x.erf(), x.expm1(), x.abs().log1p())
    yield from (x.abs().log2(), x.exp2(), (x * 3).trunc(), (x * 3).round(), x.frac(), x.sign(), i.sin(), i.floor())
    yield from (x.add(y, alpha=2), 2 - x, x.sub(i), i / 3, i // -3, i % -3, i.fmod(3), x % -0.7, x // 0.3)
    yield from (i.div(3, rounding_mode="trunc"), x**2, 2**x, i**2, x.atan2(y), x.lerp(y, 0.3), x.addcmul(x, y, value=2))
    yield from (i & 5, i | 5, ~i, i << 2, i >> 1, (x > 0) ^ (i > 0), (x > 0) + (i > 0), (x > 0) * (i > 0))
    yield from (i > 1.5, i == x.round(), (x > 0) >= (i > 0), x != y, x.logical_and(i), i.to(torch.uint8) * 3)
    yield from (x.clamp(-0.5), x.clamp(y, y + 1), i.clamp(max=2.5), x.maximum(y), torch.where(x > 0, 1, y))
    yield from (x.masked_fill(i > 0, -math.inf).isfinite(), x.log().isnan(), x.log().nan_to_num(), half * 1e-3 + half)
    yield from (F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.mish(x), F.elu(x, 0.5), F.selu(x), F.celu(x))
    yield from (F.relu6(x * 9), F.hardswish(x), F.hardsigmoid(x), F.leaky_relu(x, 0.2), F.softplus(x, 2, 1))
    yield from (F.logsigmoid(x), F.glu(x), F.threshold(x, 0.1, 5), F.prelu(x, x[0].abs()), F.softshrink(x))
    n = x.shape[0]
    yield from (x * n**-0.5, x[: (n + 1) // 2], x[: -n % 3 + 1], x / torch.sym_max(n, 6), n * 2)


def movement(x, i):
    n = x.shape[0]
    yield from (x.view(-1), x.reshape(n, 2, -1).transpose(0, 2).flatten(1), x.T, x.unflatten(1, (3, 2)).movedim(0, 2))
    yield from (x[None, :, None].squeeze(0), x[:, None].expand(-1, 2, 6), x[1:, ::2], x[-1], x.narrow(1, -3, 2))
    yield from (*x.chunk(4, 1), *x.split([1, 5], 1), *x.split(4, 1), x.unbind(1)[2], x.unfold(0, 2, 1))
    yield from (torch.cat([x, i, torch.empty(0)]), torch.stack([x, x], -1), x.repeat(2, 1, 2), x.roll((1, -2), (0, 1)))
    yield from (x.repeat_interleave(2, 0), x.tril(1), x.triu(), x.diagonal(1), x.diagonal(-1), x.roll(2))
    yield from (
        F.pad(x, (1, -2, 0, 3), value=2),
        *(F.pad(x, (2, 1), mode) for mode in ("reflect", "replicate", "circular")),
    )
    yield from (
        x.as_strided((n, 2, 2), (6, 1, 2), 1),
        torch.hstack([x, x]),
        torch.meshgrid(x[0], x[:, 0], indexing="xy")[0],
    )
    yield from (torch.arange(n), torch.arange(1, n, 0.5), torch.linspace(0, 1, 5), torch.eye(n), x.new_full((n, 2), 3))
    yield from (torch.ones_like(i), torch.tensor([1, 2]) * n, torch.full((2,), n), torch.zeros(n, dtype=torch.bool))


def indexing(x, i):
    n, columns, cube = x.shape[0], i.abs() % 6, x.view(-1, 2, 3)
    rows, pair = torch.arange(n).flip(0), torch.tensor([2, 0])
    yield from (x[rows], x[:, columns], x[rows[:, None], columns], cube[rows, :, columns[:, 0] % 3], x[x > 0])
    yield from (cube[:, pair // 2, pair], x[i[:, 0] > 0], x.gather(1, columns), x.index_select(1, pair), x.take(pair))
    yield from (F.embedding(columns, x.T), F.one_hot(columns, 6), x[:2].take_along_dim(columns[:1], 1), i.nonzero())
    yield from (x.masked_select(i > 0), torch.where(i > 0)[1], torch.bucketize(x, torch.tensor([-1.0, 0, 1])))
    yield from (x.scatter(1, columns[:, :1], x * 2), x.scatter(1, columns, 7), x.scatter_add(1, columns, x))
    yield from (x.scatter_reduce(1, columns, x, kind, include_self=False) for kind in ("amax", "mean"))
    yield from (x.index_add(1, pair, x[:, :2], alpha=2), x.index_fill(1, pair, 3), x.masked_scatter(i > 0, x * 2))
    yield from (x.index_put((rows[:, None], columns), x, accumulate=True), x.repeat_interleave(columns[0], 1))


def writes(x, i):
    y = x.clone()
    column, flat, copy = y[:, 1], y.view(-1), y.T.reshape(-1)
    y[1:, ::2] += 1
    y[0] = 5
    y.T[3].mul_(2)
    y.chunk(2, 1)[1].relu_()
    y[i > 2] = -1
    y[:, torch.tensor([4, 0])] = x[:, :2]
    y.view(-1, 2, 3)[:, torch.tensor([1, 0]), torch.tensor([0, 2])] = x[:, 2:4]
    y.diagonal().zero_()
    y.T.contiguous().add_(1)
    y.contiguous().add_(1)
    y.double().add_(1)
    y.float().sub_(0.5)
    mask = i > 0
    mask &= x > 0
    yield from (y, column, flat, copy, mask, torch.add(x, 1, out=torch.empty_like(x)), (x + 1).unsqueeze_(0))


def reductions(x, i):
    yield from (
        x.sum(),
        (i > 0).sum(0),
        x.mean((0, 1), True),
        x.prod(1),
        x.amax(0),
        x.min(),
        *x.max(1),
        *i.min(0, True),
    )
    yield from (x.argmax(), i.argmin(1), (i > 3).any(1), (i > -4).all(0), i.count_nonzero(), x.logsumexp(0))
    yield from (
        x.var(0),
        x.std(),
        x.var(1, unbiased=False),
        *torch.std_mean(x, 1),
        x.norm(dim=1),
        x.norm(1),
        x.norm(math.inf),
    )
    yield from (
        F.normalize(x),
        x.softmax(0),
        x.log_softmax(-1),
        i.cumsum(0),
        x.cumprod(0),
        *x.topk(2),
        *x.sort(0, True),
    )
    yield from (i.argsort(stable=True), F.cosine_similarity(x, x.flip(0)), x.diff(dim=0), torch.cdist(x, x + 1))
    yield from (
        x @ x.T,
        x @ x[0],
        torch.addmm(x[0], x.T, x, beta=2),
        torch.einsum("ab, cb -> ca", x, x),
        x[0].outer(x[1]),
    )


def spectra(x, i):
    z, window = torch.view_as_complex(x.view(-1, 3, 2)), x[0].abs() + 1
    turned = (z * torch.polar(window[:3], x[1, :3]) / (z.conj() + 2j)).transpose(0, 1)[1:]
    yield from (torch.view_as_real(turned), z.abs(), z.angle(), torch.exp(1j * x).imag, torch.fft.fftn(x).real)
    yield from (torch.fft.irfft(torch.fft.rfft(x, norm="ortho") * 2, 5), torch.fft.irfft2(torch.fft.rfft2(x, (4, 8))))
    spectrum = torch.stft(x.flatten(), 8, 2, 6, window, normalized=True, return_complex=True)
    yield from (spectrum.abs(), torch.fft.ifft(z, dim=0).imag)


def pictures(x, w):
    line = x[:, :, 0]
    yield from (F.conv2d(x, w, w[:, 0, 0, 0], 2, 1), F.conv2d(x[0], w[..., :2], padding="same", dilation=(2, 1)))
    yield from (F.conv_transpose2d(x, w, None, 2, 1, 1), F.conv1d(line, w[:, :2, 0], groups=2), F.unfold(x, 2, 2, 1, 3))
    yield from (
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        *F.max_pool2d(x, 2, return_indices=True),
        F.max_pool1d(line, 2),
    )
    yield from (F.avg_pool2d(x, 3, 2, 1, True, False), F.avg_pool2d(x, 2, divisor_override=3), F.pixel_shuffle(x, 2))
    yield from (F.adaptive_avg_pool2d(x, size) for size in (1, (3, 5), (1, 4)))
    yield from (*F.adaptive_max_pool2d(x, (3, 5), True), F.fold(line, (3, 5), 2), F.pixel_unshuffle(x[:, :, :6], 2))
    for mode in ("nearest", "nearest-exact", "bilinear", "bicubic"):
        yield from (F.interpolate(x, (5, 11), mode=mode), F.interpolate(x, scale_factor=1.7, mode=mode))
    yield F.interpolate(x, scale_factor=1.5, mode="bilinear", align_corners=True)
    yield from (F.interpolate(x, (3, 5), mode=mode, antialias=True) for mode in ("bilinear", "bicubic"))
    grid = F.affine_grid(x[:, 0, :2, :3], [x.shape[0], 4, 3, 5], align_corners=False)
    yield F.grid_sample(x, grid, padding_mode="border", align_corners=False)
    scale, shift = w[:, 0, 0, 0], w[:, 1, 0, 0]
    yield from (
        F.batch_norm(x, shift, scale.abs(), scale),
        F.batch_norm(x, None, None, training=True),
        F.instance_norm(x),
    )
    yield from (
        F.group_norm(x, 2, scale, shift),
        F.layer_norm(x, [8]),
        F.rms_norm(x, [8]),
        torch._weight_norm(w, w[:, :1, :1, :1]),
    )


def attention(x, w):
    attend, shared, visible = F.scaled_dot_product_attention, x[:, :2].flip(2), x[:, :1, :, :1] > -1
    yield from (attend(x, x, x, is_causal=True), attend(x, shared, shared, enable_gqa=True, scale=0.3))
    yield from (attend(x, x, x, visible), attend(x, x, x, x[:, :1, None, :, 0]), attend(x[0], x[1], x[1]))
    yield attend(x[:, :, None], x[:, None], x[:, None], is_causal=True)


def matrices(rows):
    return torch.randn(rows, 6), torch.randint(-5, 6, (rows, 6))


def picture(size):
    return torch.randn(size - 2, 4, size + 3, 8), torch.randn(4, 4, 3, 3)


class Group(nn.Module):
    def __init__(self, results):
        super().__init__()
        self.results = results

    def forward(self, a, b):
        return list(self.results(a, b))


def saved(program):
    torch.export.save(program, file := io.BytesIO())
    return file.getvalue()


def check(model, module, inputs):
    with torch.no_grad():
        expected = [np.asarray(x) for x in module(*inputs)]
    wrong = []
    for number, (got, want) in enumerate(zip(model(*(x.numpy() for x in inputs)), expected, strict=True)):
        tolerance = 2e-3 if want.dtype == np.float16 else 2e-5
        is_alike = (got.shape, got.dtype) == (want.shape, want.dtype)
        if not (is_alike and np.allclose(got, want, tolerance, tolerance, equal_nan=True)):
            wrong.append((number, got, want))
    assert not wrong


@pytest.mark.parametrize("results", [arithmetic, movement, indexing, writes, reductions, spectra, pictures, attention])
def test_operators_agree_at_other_sizes(results):
    torch.manual_seed(0)
    make, auto = picture if results in (pictures, attention) else matrices, torch.export.Dim.AUTO
    opened = [{0: auto, 2: auto}, None] if make is picture else [{0: auto}] * 2
    program = torch.export.export(Group(results), make(7), dynamic_shapes=opened)
    check(strida.load(saved(program), device="reference"), Group(results), make(8))


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 4, 2, batch_first=True, bidirectional=True)
        self.others = nn.ModuleList([nn.GRU(6, 4, bias=False), nn.RNN(6, 4, nonlinearity="relu")])
        self.cell = nn.LSTMCell(6, 4)
        self.encoder = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)

    def forward(self, x):
        y, states = self.lstm(x)
        others = [y for layer in self.others for y in layer(x)]
        return y, *states, *others, *self.cell(x[0]), self.encoder(x, src_key_padding_mask=x[..., 0] > 1.5)


def test_recurrent_and_transformer_layers():
    torch.manual_seed(0)
    module, x = Sequences().eval(), torch.randn(2, 3, 6)
    program = torch.export.export(module, (x,))
    check(strida.load(program, device="reference"), module, [x])
    check(strida.load(program.run_decompositions(), device="reference"), module, [x])
