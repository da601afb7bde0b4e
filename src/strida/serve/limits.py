"""What a server takes on, and how it refuses the rest."""

from __future__ import annotations

from dataclasses import astuple, dataclass

from strida.errors import InputError


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 32 << 20
    schema_bytes: int = 64 << 10  # of a JSON schema, and of all the tools together
    queue: int = 128  # requests that one model holds, running or waiting. Each choice of a completion is one
    rows: int = 64  # of the requests that are joined into one run
    texts: int = 2048  # in one request for embeddings
    sequences: int = 1024  # that one model with state keeps
    sequence_seconds: float = 300  # after which one that is idle is dropped

    def __post_init__(self) -> None:
        if not all(isinstance(value, int | float) and value > 0 for value in astuple(self)):
            raise InputError(f"every limit must be a positive number, unlike in {self}")


class Refusal(Exception):
    """An answer other than a result. `code` is OpenAI's name for the cause."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code
