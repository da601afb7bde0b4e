"""The errors that programs import from onnxruntime's native module. Each is one of Strida's too."""

from strida.errors import DeviceError, InputError, ModelError, Stopped, StridaError, UnsupportedError

__all__ = [
    "EPFail", "EngineError", "Fail", "InvalidArgument", "InvalidGraph", "InvalidProtobuf", "ModelLoaded", "NoModel",
    "NoSuchFile", "NotFound", "NotImplemented", "RuntimeException",
]  # fmt: skip


class Fail(StridaError):
    """Any error that has no class of its own."""


class Terminated(Fail, Stopped):
    """The run's `terminate` was set."""


class InvalidArgument(InputError):
    """A name, type or shape does not fit the model."""


class MissingInput(InvalidArgument, ValueError):
    """onnxruntime finds this in Python, and so raises a ValueError."""


class NoSuchFile(ModelError):
    """The model's file is not there."""


class InvalidProtobuf(ModelError):
    """The file is not an ONNX model."""


class InvalidGraph(ModelError):
    """The model breaks ONNX's rules."""


class NotImplemented(UnsupportedError):
    """The model or an option needs something that Strida lacks."""


class RuntimeException(StridaError):
    """A node failed."""


class RunFailed(InvalidArgument, Fail, RuntimeException):
    """The inputs did not suit the model. Which of these onnxruntime raises depends on the operator that finds out."""


class BoundRunFailed(Fail, RuntimeError):
    """onnxruntime raises a RuntimeError for whatever goes wrong with an IOBinding."""


class InvalidBinding(BoundRunFailed, InvalidArgument):
    """What is bound does not fit the model."""


class EngineError(StridaError):
    """For `except` clauses, as are its other names. Strida has a more exact class for each of its errors."""


ModelLoaded = NoModel = NotFound = EngineError


class EPFail(DeviceError):
    """The device is missing, lost, or out of memory."""


_COUNTERPARTS: dict[type[StridaError], type[StridaError]] = {
    InputError: InvalidArgument,
    ModelError: InvalidGraph,
    UnsupportedError: NotImplemented,
    DeviceError: EPFail,
    Stopped: Terminated,
}


def translated(error: StridaError, in_run: bool = False) -> StridaError:
    if in_run and isinstance(error, InputError | ModelError):
        return RunFailed(*error.args)
    kind = type(error) if type(error).__module__ == __name__ else _COUNTERPARTS.get(type(error), Fail)
    return kind(*error.args)
