"""All of ONNX's node tests. Those that fail are listed, with reasons, in onnx_node_failures.txt."""

import warnings
from collections import deque
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import strida
from strida import onnx_backend
from tests.support import DEVICES, assert_same

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # some cases overflow on purpose while they compute their answers
    CASES = {case.name: case for case in collect_testcases()}


def known_failures():
    """Each name has the reason in the comment above it."""
    reasons, reason = {}, ""
    for line in Path(__file__).with_name("onnx_node_failures.txt").read_text().splitlines():
        if line.startswith("#"):
            reason = line.removeprefix("# ")
        elif line:
            reasons[line] = reason
    return reasons


FAILURES = known_failures()
RECENT = deque(maxlen=300)  # models keep their kernels loaded, and neighbouring cases share many


def marks(name):
    if name not in FAILURES:
        return []
    # A case that compares random draws can pass by chance, so it alone is not held to failing.
    return [pytest.mark.xfail(reason=FAILURES[name], strict=not FAILURES[name].startswith("Random"))]


def plain(value):
    if isinstance(value, list):
        return [plain(item) for item in value]
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def assert_matches(got, want, case):
    if want is None:
        assert got is None
    elif isinstance(want, list):
        for ours, theirs in zip(got, want, strict=True):
            assert_matches(ours, theirs, case)
    else:
        want = np.asarray(want)
        rtol = max(case.rtol, 2**-6) if want.dtype.name == "bfloat16" else case.rtol  # as in ONNX's own runner
        assert_same(got, want.astype(object) if want.dtype.kind == "U" else want, rtol, case.atol)


@pytest.mark.parametrize("name", [pytest.param(name, marks=marks(name)) for name in sorted(CASES)])
@pytest.mark.parametrize("device", [device for device in DEVICES if device != "reference"] or DEVICES)
def test_node(name, device):
    case = CASES[name]
    prepared = onnx_backend.prepare(case.model, runtime=strida.Runtime(device, threads=1))
    RECENT.append(prepared)
    for inputs, outputs in case.data_sets:
        assert_matches(prepared.run(plain(list(inputs))), plain(list(outputs)), case)


def test_every_listed_failure_is_a_case():
    assert FAILURES.keys() <= CASES.keys()
