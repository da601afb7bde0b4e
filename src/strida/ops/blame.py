"""Names the node in errors, and says whose fault each is."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from strida.errors import ModelError, StridaError, UnsupportedError
from strida.ir.graph import Node, TensorInfo
from strida.ops import functions


@contextmanager
def blaming(node: Node, inputs: Callable[[], Sequence[TensorInfo | None]]) -> Iterator[None]:
    """Operators trust their attributes, so a damaged one surfaces as a Python error. So does a bug of Strida's."""
    try:
        yield
    except StridaError as error:
        if not str(error).startswith(node.label):
            error.args = (f"{node.label}: {error}",)
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        if violation := functions.violation(node, inputs()):
            raise ModelError(f"{node.label}: invalid inputs or attributes: {violation}") from error
        raise UnsupportedError(
            f"{node.label}: Strida failed on this node ({type(error).__name__}: {error}). It found nothing invalid "
            "in the node, so this may well be a bug in Strida; please report it"
        ) from error
