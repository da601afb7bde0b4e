import numpy as np
import pytest

import strida
from tests.ops.tables import answers
from tests.support import DEVICES, assert_same, check, random, single


def as_complex(x):
    return x[..., 0] + (1j * x[..., 1] if x.shape[-1] == 2 else 0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("length", "sizes"), [(None, (7, 8)), (5, (7, 8)), (12, (7, 8)), (525, (200, 600))])
@pytest.mark.parametrize(
    ("parts", "inverse", "onesided", "oracle"),
    [(2, 0, 0, np.fft.fft), (2, 1, 0, np.fft.ifft), (1, 0, 1, np.fft.rfft), (2, 1, 1, np.fft.irfft)],
)
def test_dft_at_changing_sizes(device, length, sizes, parts, inverse, onesided, oracle):
    given = None if length is None else np.int64(length)
    options = {"inverse": inverse, "onesided": onesided, "axis": 1, "opset": 17}
    model, feeds = single("DFT", random(2, 7, 3, parts), given, open_sizes=True, **options)
    model = strida.load(model, device=device)
    for points in sizes:
        x = random(2, points, 3, parts)
        want = oracle(as_complex(x).real if parts == 1 else as_complex(x), length, axis=1)
        want = np.stack([want.real, want.imag] if np.iscomplexobj(want) else [want], -1)
        assert_same(model(**feeds | {"in0": x}), want.astype(np.float32))


@pytest.mark.parametrize("length", [1024, 2 * 521, 523])  # equal factors, unequal ones, and a prime
def test_long_transforms(length):
    x = random(3, length, 1)
    want = np.fft.rfft(x[..., 0].astype(float))
    for (got,) in answers("DFT", x, onesided=1, axis=1, opset=17):
        assert np.abs(as_complex(got) - want).max() < 2e-6 * np.abs(want).max()


@pytest.mark.parametrize("windowed", [False, True])
def test_stft_keeps_its_plan_for_longer_signals(windowed):
    inputs = random(2, 40, 1), np.int64(3), random(16) if windowed else None, np.int64(16)
    model, feeds = single("STFT", *inputs, constants=[1, 2, 3] if windowed else [1, 3], open_sizes=True)
    loaded = check(model, {"in0": random(1, 16, 1)}, feeds, {"in0": random(2, 57, 1)})
    assert loaded.last_run.resize == "resized"


@pytest.mark.parametrize("op", ["HannWindow", "HammingWindow", "BlackmanWindow"])
@pytest.mark.parametrize("periodic", [0, 1])
def test_windows(op, periodic):
    model, feeds = single(op, np.int64(9), periodic=periodic)
    check(model, feeds, {"in0": np.array(400)})


@pytest.mark.parametrize("constants", [(), range(5)])
def test_mel_weights(constants):
    inputs = np.int64(40), np.int64(256), np.int64(16_000), np.float32(20), np.float32(7600)
    check(*single("MelWeightMatrix", *inputs, constants=constants))
