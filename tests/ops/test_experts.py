"""onnxruntime's mixtures of experts, against its own kernels and, where its CPU has none, against NumPy."""

import numpy as np
import pytest

import strida
from tests.support import DEVICES, assert_same, check, random, single

EXPERTS, WIDTH, INNER = 5, 32, 64
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
CLAMPED = SWIGLU | {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.7}


def mixture(op, *weights, shape=(2, 3, WIDTH), **attributes):
    constants = [place for place, x in enumerate(weights, 2) if x is not None]
    tokens = random(*shape), random(int(np.prod(shape[:-1])), EXPERTS)
    return single(op, *tokens, *weights, constants=constants, domain="com.microsoft", **attributes)


def layer(outputs, inputs, seed=0):
    return random(EXPERTS, outputs, inputs, seed=seed) / 6, random(EXPERTS, outputs, seed=seed)


def coded(outputs, inputs, bits, block):
    """The codes, scales, bias and zero points."""
    rng, shape = np.random.default_rng(bits), (EXPERTS, outputs, *([inputs // block] if block else []))
    codes = rng.integers(0, 256, (EXPERTS, outputs, inputs * bits // 8), np.uint8)
    zeros = rng.integers(0, 256, (*shape[:-1], -(-shape[-1] * bits // 8)), np.uint8)
    return codes, np.abs(random(*shape)) / 2 ** (bits + 1), random(EXPERTS, outputs), zeros


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"k": 2, "activation_type": "gelu", "normalize_routing_weights": 1},
        {"k": 3, "activation_type": "silu"},
        {"k": 2} | CLAMPED,
    ],
)
def test_floats(attributes):
    first = layer(INNER * (1 + attributes.get("swiglu_fusion", 0)), WIDTH)
    check(*mixture("MoE", *first, *layer(WIDTH, INNER), **attributes), devices=DEVICES if attributes else ["reference"])


@pytest.mark.parametrize("normalizes", [0, 1])
@pytest.mark.parametrize("has_shares", [0, 1])
@pytest.mark.parametrize(("bits", "block", "has_zeros"), [(4, 0, 0), (8, 0, 1), (4, 0, 1), (4, 16, 1), (2, 0, 0)])
def test_integers(bits, block, has_zeros, has_shares, normalizes):
    first, second = coded(2 * INNER, WIDTH, bits, block), coded(WIDTH, INNER, bits, block)
    zeros = [first[3], second[3]] if has_zeros else [None] * 2
    shares = np.abs(random(6, EXPERTS, seed=1)) if has_shares else None
    attributes = {"k": 2, "expert_weight_bits": bits, "normalize_routing_weights": normalizes} | CLAMPED
    attributes |= {"block_size": block} if block else {}
    model = mixture("QMoE", *first[:3], *second[:3], None, None, None, *zeros, None, shares, **attributes)
    check(*model, atol=1e-4, devices=DEVICES if block == 16 and normalizes > has_shares else ["reference"])


@pytest.mark.parametrize("fusion", [0, 2])
def test_gates_that_are_not_interleaved(fusion):
    gate, up, down = layer(INNER, WIDTH), layer(INNER, WIDTH, 1), layer(WIDTH, INNER)
    weights = [*(np.concatenate(pair, 1) for pair in zip(gate, up, strict=True)), *down] if fusion else gate + down + up
    model, feeds = mixture("MoE", *weights, shape=(4, WIDTH), activation_type="swiglu", swiglu_fusion=fusion)
    want = []
    for x, scores in zip(*feeds.values(), strict=True):
        g, u = (matrices[scores.argmax()] @ x + biases[scores.argmax()] for matrices, biases in (gate, up))
        y = down[0][scores.argmax()] @ (g / (1 + np.exp(-g)) * u) + down[1][scores.argmax()]
        want.append(y * np.exp(scores.max()) / np.exp(scores).sum())
    assert_same(strida.load(model, device="reference").run(feeds)["out0"], want)


def test_an_expert_that_nobody_chose_is_not_computed():
    first, second = layer(INNER, WIDTH), layer(WIDTH, INNER)
    first[0][0] = np.nan
    model, feeds = mixture("MoE", *first, *second, k=2)
    feeds["in1"][:, 0] = -9
    check(model, feeds, devices=["reference"])


@pytest.mark.parametrize(
    ("attributes", "error", "message"),
    [
        ({"k": 6}, strida.ModelError, "cannot pick 6"),
        ({"use_sparse_mixer": 1}, strida.UnsupportedError, "use_sparse_mixer"),
        ({"activation_type": "mish"}, strida.UnsupportedError, "mish"),
        ({"quant_type": "fp4"}, strida.UnsupportedError, "fp4"),
        ({"expert_weight_bits": 3}, strida.UnsupportedError, "3 bits"),
    ],
)
def test_refusals(attributes, error, message):
    model, feeds = mixture("QMoE", *coded(INNER, WIDTH, 4, 0)[:3], *coded(WIDTH, INNER, 4, 0)[:3], **attributes)
    with pytest.raises(error, match=message):
        strida.load(model, device="reference").run(feeds)
