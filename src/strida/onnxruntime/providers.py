"""Execution providers, which are Strida's devices."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from strida.errors import DeviceError
from strida.onnxruntime import errors
from strida.runtime.devices import open_gpu

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[Any, Any]]]
ProviderOptions: TypeAlias = Sequence[Mapping[Any, Any]]

# The options that do more than tune, unless they are 0.
_REFUSED_CUDA_OPTIONS = {
    "device_id": "Strida uses GPU 0; choose it with CUDA_VISIBLE_DEVICES",
    "user_compute_stream": "Strida works on the default stream",
}


@functools.cache
def _has_cuda() -> bool:
    try:
        return bool(open_gpu("cuda"))
    except DeviceError:
        return False


def get_all_providers() -> list[str]:
    return [CUDA, CPU]


def get_available_providers() -> list[str]:
    return [CUDA, CPU] if _has_cuda() else [CPU]


def get_device() -> str:
    return "GPU" if _has_cuda() else "CPU"


def choose(providers: Providers, provider_options: ProviderOptions | None) -> dict[str, dict[str, str]]:
    """Those that are available, in order and with their options. The first runs the model; the CPU is always there."""
    chosen: dict[str, dict[str, str]] = {}
    for name, options in _with_options(providers, provider_options):
        if name == CPU or (name == CUDA and _has_cuda()):
            chosen.setdefault(name, {str(key): str(value) for key, value in options.items()})
        else:
            warnings.warn(f"{name} is not available; Strida has {', '.join(get_available_providers())}", stacklevel=3)
    if CUDA in chosen:
        for key, reason in _REFUSED_CUDA_OPTIONS.items():
            if chosen[CUDA].setdefault(key, "0") != "0":
                raise errors.NotImplemented(f"{key}={chosen[CUDA][key]} cannot be honoured: {reason}")
    return chosen | {CPU: {}}


def _with_options(providers: Providers, options: ProviderOptions | None) -> list[tuple[str, Mapping[Any, Any]]]:
    if isinstance(providers, str) or not isinstance(providers, Sequence):
        raise ValueError(f"providers is a list of names, not {providers!r}")
    if options is not None and providers and len(options) != len(providers):
        raise ValueError("providers and provider_options must have the same length")
    pairs: list[Any] = [(each, {}) if isinstance(each, str) else each for each in providers]
    if options is not None:
        pairs = list(zip(providers, options, strict=False))
    for pair in pairs:
        match pair:
            case (str(), Mapping()):
                continue
        raise ValueError(f"a provider is a name, or a name and a dict of options, not {pair!r}")
    return pairs
