import numpy as np

from strida import ModelError
from tests.ops.tables import answers, case, check_case, check_refused, floats, table
from tests.support import assert_same, random

X = random(2, 6, 3, 5)
SCALE, BIAS, MEAN = (random(6, seed=seed) for seed in range(3))
VARIANCE = SCALE**2 + 0.1


@table(
    case("BatchNormalization", X, SCALE, BIAS, MEAN, VARIANCE, epsilon=0.01, opset=9),
    case("BatchNormalization", random(1, 6), SCALE, BIAS, MEAN, VARIANCE),
    case("BatchNormalization", X, X[0], X[1], X[0], X[1] ** 2, spatial=0, opset=7),
    case("BatchNormalization", X, SCALE, BIAS, MEAN, VARIANCE, training_mode=1, momentum=0.7, outputs=3),
    case("InstanceNormalization", X, SCALE, BIAS),
    case("InstanceNormalization", random(1, 6, 1), SCALE, BIAS),
    case("GroupNormalization", X, SCALE, BIAS, num_groups=2),
    case("LayerNormalization", X, random(3, 5), random(3, 5, seed=1), axis=2, outputs=3),
    case("LayerNormalization", random(0, 6), SCALE),
    case("RMSNormalization", X, random(5), opset=23),
    case("LpNormalization", X, axis=1, p=1),
    case("LpNormalization", floats(0, 0, 3, 4).reshape(2, 2)),
    case("MeanVarianceNormalization", X, axes=[1, 3]),
    case("LRN", X, size=5, alpha=0.3),
    case("LRN", X, size=3, alpha=0.5, beta=0.6, bias=2.0),
    case("Dropout", X, ratio=0.3, opset=7),
    case("Dropout", X, np.float32(0), np.True_, outputs=2),
)
def test_agrees_with_onnxruntime(op, inputs, options):
    check_case(op, inputs, options)


def test_variance_survives_a_large_mean():
    x = random(3, 64) + 3000
    exact = x.astype(np.float64)
    want = (exact - exact.mean(1, keepdims=True)) / exact.std(1, keepdims=True)
    for (y,) in answers("LayerNormalization", x, np.ones(64, np.float32)):
        assert_same(y, want.astype(np.float32), atol=2e-3)


def test_old_group_normalization_scales_whole_groups():
    per_channel = answers("GroupNormalization", X, SCALE[:2].repeat(3), BIAS[:2].repeat(3), num_groups=2)[0][0]
    for (y,) in answers("GroupNormalization", X, SCALE[:2], BIAS[:2], num_groups=2, opset=18):
        assert_same(y, per_channel)


def test_dropout_in_training_drops_its_share_and_rescales_the_rest():
    x = random(100, 100)
    for y, mask in answers("Dropout", x, np.float32(0.25), np.True_, outputs=2, seed=1):
        assert 0.72 < mask.mean() < 0.78
        assert_same(y, x * mask / 0.75)


@table(
    case("GroupNormalization", X, SCALE, BIAS, num_groups=4),
    case("LayerNormalization", X, SCALE),
    case("InstanceNormalization", X, SCALE[:5], BIAS),
)
def test_invalid_models_are_refused(op, inputs, options):
    check_refused(ModelError, op, inputs, options)
