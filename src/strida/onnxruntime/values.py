"""Tensors in the memory of the host or of the GPU."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from strida.devices.cuda_array import CudaArray, borrow
from strida.devices.dlpack import from_dlpack, tensor_in
from strida.devices.gpu import Gpu
from strida.devices.memory import DeviceArray
from strida.ir.dtypes import STRING, Array, DType, is_narrow, of_onnx, onnx_number
from strida.onnxruntime import errors
from strida.onnxruntime.descriptions import tensor_type
from strida.runtime.devices import open_gpu
from strida.runtime.execution import fill

_DLPACK_CUDA = 2


class OrtValue:
    """An array on some device, or what else a model gives: a list of arrays or of dicts, or None."""

    def __init__(self, content: Any) -> None:
        self._content = content

    @classmethod
    def ortvalue_from_numpy(cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0) -> OrtValue:
        """On the CPU, it shares the memory of an array that is dense."""
        return cls(moved(np.asarray(numpy_obj, order="C"), gpu_called(device_type, device_id)))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        """The same bits, as a type that NumPy lacks."""
        dtype = as_dtype(onnx_element_type)
        if dtype.itemsize != data.itemsize:
            raise errors.InvalidArgument(f"an array of {data.dtype} cannot stand for one of {dtype}")
        return cls(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        gpu, dtype = gpu_called(device_type, device_id), as_dtype(element_type)
        return cls(gpu.empty(tuple(shape), dtype) if gpu else np.zeros(shape, dtype))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        """From a tensor, or from the capsule that its `__dlpack__` gave."""
        if not hasattr(data, "__dlpack__"):
            capsule, tensor = data, tensor_in(data)
            device = tensor.device_type, tensor.device_id
            data = SimpleNamespace(__dlpack__=lambda **_: capsule, __dlpack_device__=lambda: device)
        is_on_gpu = data.__dlpack_device__()[0] == _DLPACK_CUDA
        return cls(borrow(open_gpu("cuda"), data) if is_on_gpu else from_dlpack(data))

    def has_value(self) -> bool:
        return self._content is not None

    def is_tensor(self) -> bool:
        return isinstance(self._content, np.ndarray | DeviceArray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._content, list) and all(isinstance(item, np.ndarray) for item in self._content)

    def is_sparse_tensor(self) -> bool:
        return False

    def device_name(self) -> str:
        return "cuda" if isinstance(self._content, DeviceArray) else "cpu"

    def shape(self) -> list[int]:
        return list(self._tensor.shape)

    def element_type(self) -> int:
        return onnx_number(self._tensor.dtype)

    def data_type(self) -> str:
        if self._content is not None and self.is_tensor_sequence() and self._content:
            return f"seq({OrtValue(self._content[0]).data_type()})"
        return tensor_type(self.element_type())

    def tensor_size_in_bytes(self) -> int:
        return self._tensor.nbytes

    def data_ptr(self) -> int:
        tensor = self._tensor
        return tensor.handle if isinstance(tensor, DeviceArray) else tensor.ctypes.data

    def numpy(self) -> Array:
        return np.asarray(self._tensor)

    def update_inplace(self, data: Array | OrtValue) -> None:
        source, target = np.asarray(data), self._tensor
        if (source.dtype, source.size) != (target.dtype, target.size):
            raise errors.InvalidArgument(
                f"the value is {target.dtype} {self.shape()}, and cannot take {source.dtype} {list(source.shape)}"
            )
        fill("value", target, source.reshape(target.shape))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._content.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._content.__dlpack_device__()

    @property
    def _tensor(self) -> Array | DeviceArray:
        if not isinstance(self._content, np.ndarray | DeviceArray):
            raise errors.InvalidArgument("this OrtValue is not a tensor")
        return self._content


def content_of(value: Any) -> Any:
    return value._content if isinstance(value, OrtValue) else value


def gpu_called(device_type: str, device_id: int) -> Gpu | None:
    if device_type == "cpu":
        return None
    if (device_type, device_id) != ("cuda", 0):
        raise errors.NotImplemented(f"a tensor lies on 'cpu' or on 'cuda' 0, not on {device_type!r} {device_id}")
    return open_gpu("cuda")


def moved(content: Any, gpu: Gpu | None) -> Any:
    """On that GPU, or else on the host. It is copied only if it lies elsewhere."""
    if gpu is None:
        return np.asarray(content) if isinstance(content, DeviceArray) else content
    return gpu.array(content) if isinstance(content, np.ndarray) and content.dtype != STRING else content


def as_dtype(element_type: Any) -> DType:
    """From NumPy's type or ONNX's number, for memory that is laid out as onnxruntime has it."""
    dtype = of_onnx(element_type) if isinstance(element_type, int) else np.dtype(element_type)
    if dtype.kind in "OUS" or (is_narrow(dtype) and "8" not in dtype.name):
        raise errors.NotImplemented(f"Strida cannot share the memory of a tensor of {dtype}; pass it as an array")
    return dtype


def tensor_at(address: int, shape: Sequence[int], dtype: DType, gpu: Gpu | None) -> Array | DeviceArray:
    """Memory that the caller owns, and keeps alive."""
    sizes = tuple(map(int, shape))
    if 0 in sizes:
        return np.empty(sizes, dtype)
    if not address:
        raise errors.InvalidArgument(f"a tensor of the shape {list(sizes)} cannot lie at the address 0")
    if gpu:
        return CudaArray(gpu, address, sizes, dtype, None)
    layout = {"shape": sizes, "typestr": f"|V{dtype.itemsize}", "data": (address, False), "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=layout)).view(dtype)
