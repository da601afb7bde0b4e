"""One request from its arrival to its answer: the key, the body's limit, errors, and a client that goes away."""

from __future__ import annotations

import asyncio
import json
import logging
import secrets
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Send

from strida.errors import DeviceError, StridaError
from strida.serve.completions import event
from strida.serve.limits import Refusal

logger = logging.getLogger("strida.serve")

ABANDONED = 499
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def as_json(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, as a request may bring lone surrogates that an error then quotes."""
    return Response(json.dumps(content), status, headers, "application/json")


class Exchange:
    def __init__(self, request: Request, send: Send) -> None:
        self.request, self.send = request, send
        self.body, self.model, self.status = b"", "", ABANDONED

    def check_key(self, key: str) -> None:
        scheme, _, given = self.request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(given.strip().encode("latin-1"), key.encode()):
            raise Refusal(401, "needs the server's key, as in `Authorization: Bearer KEY`", "invalid_api_key")

    async def read(self, limit: int) -> None:
        headers, parts, size = self.request.headers, [], 0
        too_large = Refusal(413, f"the body may have at most {limit:,} bytes", "request_too_large")
        if headers.get("content-encoding", "identity") != "identity":
            raise Refusal(415, "the body must not be compressed")
        if int(headers.get("content-length", 0)) > limit:
            raise too_large
        async for part in self.request.stream():
            parts.append(part)
            if (size := size + len(part)) > limit:
                raise too_large
        self.body = b"".join(parts)

    async def answer(self, admit: Callable[[], Awaitable[None]], handle: Callable[[], Awaitable[Any]]) -> None:
        """`handle` gives a response, JSON or a stream of events. It is cancelled if the client leaves."""
        try:
            await admit()
            work, departure = asyncio.ensure_future(self._deliver(handle)), asyncio.ensure_future(self._departure())
            try:
                await asyncio.wait([work, departure], return_when=asyncio.FIRST_COMPLETED)
                if work.done():
                    work.result()
            finally:
                work.cancel()
                departure.cancel()
        except ClientDisconnect:
            pass
        except Exception as error:
            status, content = self._problem(error)
            headers = {401: {"WWW-Authenticate": "Bearer"}, 413: {"Connection": "close"}, 503: {"Retry-After": "1"}}
            await self._respond(as_json(content, status, headers.get(status)))

    async def _departure(self) -> None:
        while (await self.request.receive())["type"] != "http.disconnect":
            pass

    async def _deliver(self, handle: Callable[[], Awaitable[Any]]) -> None:
        if isinstance(result := await handle(), AsyncGenerator):
            await self._stream(result)
        else:
            await self._respond(result if isinstance(result, Response) else as_json(result))

    async def _respond(self, response: Response) -> None:
        self.status = response.status_code
        await response(self.request.scope, self.request.receive, self.send)

    async def _stream(self, chunks: AsyncGenerator[str]) -> None:
        """What fails before the first chunk still gets a status of its own."""
        async with aclosing(chunks):
            await anext(chunks)
            await self.send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
            try:
                async for chunk in chunks:
                    await self.send({"type": "http.response.body", "body": chunk.encode(), "more_body": True})
                self.status, last = 200, ""
            except OSError:  # some servers tell of a departure in this way
                return
            except Exception as error:
                self.status, content = self._problem(error)
                last = event(content)
        await self.send({"type": "http.response.body", "body": last.encode()})

    def _problem(self, error: Exception) -> tuple[int, dict[str, Any]]:
        """The status, and the body in the form of the path's protocol."""
        if isinstance(error, Refusal):
            status, message, code = error.status, str(error), error.code
        elif isinstance(error, StridaError):
            status, message, code = 503 if isinstance(error, DeviceError) else 400, str(error), None
        else:
            logger.error("Failed on %r", self.request.url.path, exc_info=error)
            status, message, code = 500, "the server failed; its log says why", None
        # Its frames hold the request, in a cycle that could wait long for the garbage collector.
        error.__traceback__ = error.__context__ = error.__cause__ = None
        if "/v2" in self.request.url.path[: len(self.request.scope.get("root_path", "")) + 3]:
            return status, {"error": message}
        kind = "server_error" if status >= 500 else "invalid_request_error"
        return status, {"error": {"message": message, "type": kind, "param": None, "code": code}}
