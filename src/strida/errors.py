"""Every error that Strida raises on purpose."""


class StridaError(Exception):
    """The base of all Strida's errors."""


class ModelError(StridaError):
    """The model is damaged or invalid."""


class UnsupportedError(StridaError):
    """The model or request is valid, but needs something that Strida lacks."""


class InputError(StridaError):
    """An input or argument does not fit the model."""


class DeviceError(StridaError):
    """The device is missing, lost, or out of memory."""


class LimitError(StridaError):
    """The model or run goes past a documented limit."""


class Stopped(StridaError):
    """The run was cancelled or timed out."""


def how_to_install(extra: str) -> str:
    return f'in a clone of Strida, run pip install ".[{extra}]"'


def index_error(origin: str, index: object, size: object) -> InputError:
    """Every device reports a bad index in the same words."""
    return InputError(f"{origin}: the index {index} is out of range for a size of {size}")
