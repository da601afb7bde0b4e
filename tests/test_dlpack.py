"""Inputs that come through DLPack in types that NumPy cannot import."""

import ml_dtypes
import numpy as np
import pytest

import strida
from strida import expr as E
from strida.devices.dlpack import from_dlpack, tensor_in
from tests.support import assert_same

# The codes are those of dlpack.h.
CODES = {
    "bfloat16": 4, "float8_e3m4": 7, "float8_e4m3": 8, "float8_e4m3b11fnuz": 9, "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11, "float8_e5m2": 12, "float8_e5m2fnuz": 13, "float8_e8m0fnu": 14,
}  # fmt: skip


class Foreign:
    """Another library's tensor: the memory of an array, under a different description."""

    def __init__(self, array, length=None, **fields):
        self.array, self.length, self.fields = array, length, fields

    def __dlpack__(self, **_):
        tensor = tensor_in(capsule := self.array.__dlpack__())
        for name, value in self.fields.items():
            setattr(tensor, name, value)
        if self.length:
            tensor.shape[0] = self.length
        return capsule


@pytest.mark.parametrize("name", CODES)
@pytest.mark.parametrize("view", [np.s_[...], np.s_[::-1, ::2], np.s_[1, 2, ...], np.s_[:0]])
def test_whole_bytes(name, view):
    values = np.float32([[1, 2, 4], [0.5, 8, 0.25]]).astype(getattr(ml_dtypes, name))[view]
    assert_same(from_dlpack(Foreign(values.view(f"u{values.itemsize}"), code=CODES[name])), values, 0, 0)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32])
def test_a_model_takes_bfloat16(dtype):
    values = np.float32([1.5, -3]).astype(ml_dtypes.bfloat16)
    model = strida.build({"y": E.input("x", (2,), dtype) + 1})
    assert_same(model(Foreign(values.view(np.uint16), code=4)), np.array([2.5, -2], dtype), 0, 0)


@pytest.mark.parametrize(
    ("name", "content", "description", "values"),
    [
        ("int4", [0xF1, 0x08], {"code": 0, "bits": 4, "length": 3}, [1, -1, -8]),
        ("uint2", [0b11100100], {"code": 1, "bits": 2, "length": 4}, [0, 1, 2, 3]),
        ("float4_e2m1fn", [0x72, 0x9C], {"code": 17, "bits": 4, "lanes": 2}, [1, 6, -2, -0.5]),
        ("float6_e2m3fn", [0b00001000, 0b1100], {"code": 15, "bits": 6}, [1, -2]),
    ],
)
def test_packed_elements(name, content, description, values):
    got = from_dlpack(Foreign(np.uint8(content), **description))
    assert (got.dtype.name, got.astype(np.float32).tolist()) == (name, values)


@pytest.mark.parametrize("description", [{"code": 3}, {"code": 4, "device_type": 2}, {"code": 0, "bits": 4}])
def test_what_cannot_be_read_is_refused(description):
    model = strida.build({"y": E.input("x", (2,)) + 1})
    with pytest.raises(strida.InputError, match="is not an array"):
        model(Foreign(np.zeros(4, np.uint16)[::2], **description))
