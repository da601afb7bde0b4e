import numpy as np
import pytest

import strida
from tests.support import check, random, single


@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize(
    ("count", "limit", "overlap", "least"),
    [(200, 30, 0.3, 0.0), (60, 2**62, 0.0, None), (1, 5, 0.5, 9.0), (9, 0, 1, 0)],
)
def test_non_max_suppression(centred, count, limit, overlap, least):
    boxes = np.abs(random(2, count, 4))
    boxes[:, ::7] = 1  # repeated, and as corners without area
    thresholds = np.float32([overlap]), None if least is None else np.float32([least])
    inputs = boxes, random(2, 3, count), np.int64([limit]), *thresholds
    check(*single("NonMaxSuppression", *inputs, center_point_box=centred))


def test_suppression_keeps_its_plans_as_the_counts_change():
    def call(count):
        rng = np.random.default_rng(count)
        corners = rng.uniform(0, 20, (1, count, 2))
        boxes = np.concatenate([corners, corners + rng.uniform(1, 6, corners.shape)], 2, dtype=np.float32)
        return {"in0": boxes, "in1": rng.integers(-3, 9, (1, 4, count)).astype(np.float32)}  # with many ties

    inputs = *call(300).values(), np.int64([70]), np.float32([0.25]), np.float32([-1])
    model, _ = single("NonMaxSuppression", *inputs, constants=[2, 3, 4], open_sizes=True)
    last = check(model, call(300), call(75), call(1000)).last_run
    assert (last.resize, last.host_steps) == ("resized", 0)


@pytest.mark.parametrize("ordered", [0, 1])
@pytest.mark.parametrize("axis", [{}, {"axis": 0}, {"axis": -1}])
@pytest.mark.parametrize("text", [False, True])
def test_unique(ordered, axis, text):
    x = random(9, 2, dtype=np.int64) % 2
    check(*single("Unique", x.astype(str).astype(object) if text else x, outputs=4, sorted=ordered, **axis))


def test_suppression_within_one_class_can_be_stopped():
    corners = np.random.default_rng(0).random((1, 1_000_000, 2), np.float32) * 1e6
    boxes, scores = np.concatenate([corners, corners + 1], 2), corners[None, :, :, 0]
    data, feeds = single("NonMaxSuppression", boxes, scores, [10**6], np.float32([0.5]), open_sizes=True)
    model = strida.load(data)
    model.run(feeds | {"in0": boxes[:, :9], "in1": scores[..., :9], "in2": [9]})
    with pytest.raises(strida.Stopped):  # it would take minutes
        model.run(feeds, timeout=0.2)
