"""Tables of single-operator cases, each run with its sizes fixed and with them open."""

import os
import zlib

import numpy as np
import pytest

import strida
from tests.support import DEVICES, check, single

# For two devices that compile slowly: each runs every case, one with its sizes fixed and the other with them open.
_ONE_FORM_EACH = "STRIDA_TEST_ONE_FORM_EACH" in os.environ


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


def case(op, *inputs, **options):
    """The arguments of `single`. The inputs after the first are tried both as weights and as run-time inputs."""
    label = "-".join([op, *(str(value) for value in options.values() if isinstance(value, str))])
    return pytest.param(op, inputs, options, id=label)


def table(*cases):
    return pytest.mark.parametrize(("op", "inputs", "options"), cases)


def devices_for(number):
    return DEVICES[number % 2 :: 2] if _ONE_FORM_EACH else DEVICES


def check_case(op, inputs, options):
    weights = [place for place, x in enumerate(inputs) if place and x is not None]
    forms = single(op, *inputs, constants=weights, **options), single(op, *inputs, **({"open_sizes": True} | options))
    first = zlib.crc32(forms[0][0])
    for number, form in enumerate(forms, first):
        check(*form, devices=devices_for(number))


def check_one_plan(op, firsts, *rest, **options):
    """Runs each of `firsts` as the first input, the others being weights. The last must need no new plan."""
    weights = [place for place, x in enumerate(rest, 1) if x is not None]
    model, _ = single(op, firsts[0], *rest, constants=weights, open_sizes=True, **options)
    assert check(model, *({"in0": x} for x in firsts)).last_run.resize == "resized"


def check_refused(error, op, inputs, options):
    model, feeds = single(op, *inputs, **options)
    for device in DEVICES:
        with pytest.raises(error, match=op):
            strida.load(model, device=device).run(feeds)


def answers(op, *inputs, **options):
    """Every device's outputs, for what onnxruntime cannot judge."""
    model, feeds = single(op, *inputs, **options)
    return [list(strida.load(model, device=device).run(feeds).values()) for device in DEVICES]
