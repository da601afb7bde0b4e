"""The ASGI application: its models, its routes and its readiness."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any, TypeAlias, TypeVar, Unpack

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from strida.api import Options
from strida.errors import InputError
from strida.serve import open_inference
from strida.serve.completions import ChatCompletions, Completions
from strida.serve.encoders import EncoderService
from strida.serve.exchange import Exchange
from strida.serve.fields import field, parsed
from strida.serve.generating import TextService
from strida.serve.graphs import GraphService
from strida.serve.limits import Limits, Refusal
from strida.serve.metrics import Metrics
from strida.serve.service import Service
from strida.serve.sources import Source, service_for
from strida.version import VERSION

_Handler: TypeAlias = Callable[[Exchange], Awaitable[Any]]
_Kind = TypeVar("_Kind", bound=Service)

_PATHS = {TextService: "/v1/chat/completions", EncoderService: "/v1/embeddings", GraphService: "/v2/models"}


class Server:
    """An ASGI application for some models, by the names that clients call them. It answers 503 until `prepare` is done.

    `batch` names the graphs whose rows are independent. `sizes` gives the values that open sizes may take, by their
    names. The other options are those of `strida.load`, for the models that are not loaded yet.
    """

    def __init__(
        self,
        models: Mapping[str, Source],
        *,
        api_key: str | None = None,
        batch: Collection[str] = (),
        sizes: Mapping[str, Collection[int]] | None = None,
        limits: Limits | None = None,
        **options: Unpack[Options],
    ) -> None:
        if api_key == "" or not models or not all(models):
            raise InputError("needs at least one model, and neither a name nor the key may be empty")
        self._key, self._limits, self._is_ready = api_key, limits or Limits(), False
        self._services = {
            name: service_for(name, source, self._limits, sizes or {}, name in batch, options)
            for name, source in models.items()
        }
        graphs = {name: x for name, x in self._services.items() if isinstance(x, GraphService)}
        if odd := [name for name in batch if name not in self._services]:
            raise InputError(f"batch names {odd[0]!r}, but the models are {', '.join(map(repr, models))}")
        if odd := [size for size in sizes or () if not any(size in x.sizes for x in graphs.values())]:
            raise InputError(f"no graph has an open size {odd[0]!r}")
        self._metrics, self._created = Metrics(self._services), int(time.time())
        self._router = Router(self._routes(), redirect_slashes=False, default=_Endpoint(self, self._nothing))

    def prepare(self) -> Server:
        """Compiles all the models, in any thread, and gives this server."""
        for service in self._services.values():
            service.prepare()
        self._is_ready = True
        return self

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._router(scope, receive, send)

    def _routes(self) -> list[Route]:
        probes = {"/health": self._ready, "/v2/health/ready": self._ready, "/v2/health/live": self._live}
        gets = {"/metrics": self._scrape, "/v1/models": self._models, "/v1/models/{model:path}": self._model}
        posts = {"/v1/completions": self._complete, "/v1/chat/completions": self._chat, "/v1/embeddings": self._embed}
        for model in ("/v2/models/{model:path}/versions/1", "/v2/models/{model:path}"):
            posts[f"{model}/infer"] = self._infer
            gets |= {f"{model}/ready": self._model_ready, model: self._metadata}
        tables = ("GET", probes, False), ("POST", posts, True), ("GET", gets | {"/v2": self._about}, True)
        routes = [
            Route(path, _Endpoint(self, handler, needs_key), methods=[method])
            for method, table, needs_key in tables
            for path, handler in table.items()
        ]
        return [*routes, Route("/{rest:path}", _Endpoint(self, self._nothing))]

    def _service(self, exchange: Exchange, name: str, kind: type[_Kind], needs_ready: bool = True) -> _Kind:
        """Names are only ever looked up here, so no request can have a file or an address opened."""
        if (service := self._services.get(name)) is None:
            known = ", ".join(map(repr, self._services))
            raise Refusal(404, f"there is no model {name!r:.100}; this server has {known}", "model_not_found")
        exchange.model = name
        if not isinstance(service, kind):
            raise InputError(f"{name} is served at {_PATHS[type(service)]}")
        if needs_ready and not self._is_ready:
            raise Refusal(503, "the server is still compiling its models", "not_ready")
        return service

    def _named_in_body(self, exchange: Exchange, kind: type[_Kind]) -> tuple[_Kind, dict[str, Any]]:
        request = parsed(exchange.body)
        return self._service(exchange, field(request, "model", str), kind), request

    def _graph(self, exchange: Exchange, needs_ready: bool = True) -> GraphService:
        return self._service(exchange, exchange.request.path_params["model"], GraphService, needs_ready)

    async def _nothing(self, exchange: Exchange) -> None:
        raise Refusal(404, f"there is no {exchange.request.method} {exchange.request.url.path:.200}", "unknown_url")

    async def _live(self, exchange: Exchange) -> Any:
        return {"live": True}

    async def _ready(self, exchange: Exchange) -> Any:
        if not self._is_ready:
            raise Refusal(503, "the server is still compiling its models", "not_ready")
        return {"ready": True}

    async def _scrape(self, exchange: Exchange) -> Any:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def _card(self, name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": self._created, "owned_by": "strida"}

    async def _models(self, exchange: Exchange) -> Any:
        names = [name for name, service in self._services.items() if not isinstance(service, GraphService)]
        return {"object": "list", "data": list(map(self._card, names))}

    async def _model(self, exchange: Exchange) -> Any:
        return self._card(self._service(exchange, exchange.request.path_params["model"], Service, False).name)  # type: ignore[type-abstract]

    async def _complete(self, exchange: Exchange, form: type[Completions] = Completions) -> Any:
        completions = form(*self._named_in_body(exchange, TextService))
        return completions.chunks() if completions.streams else await completions.whole()

    async def _chat(self, exchange: Exchange) -> Any:
        return await self._complete(exchange, ChatCompletions)

    async def _embed(self, exchange: Exchange) -> Any:
        service, request = self._named_in_body(exchange, EncoderService)
        return await service.embeddings(request)

    async def _about(self, exchange: Exchange) -> Any:
        return {"name": "strida", "version": VERSION, "extensions": open_inference.EXTENSIONS}

    async def _metadata(self, exchange: Exchange) -> Any:
        return open_inference.metadata(self._graph(exchange, needs_ready=False))

    async def _model_ready(self, exchange: Exchange) -> Any:
        service = self._service(exchange, exchange.request.path_params["model"], Service)  # type: ignore[type-abstract]
        return {"name": service.name, "ready": True}

    async def _infer(self, exchange: Exchange) -> Any:
        length = exchange.request.headers.get(open_inference.HEADER_LENGTH)
        return await open_inference.infer(self._graph(exchange), exchange.body, length)


class _Endpoint:
    def __init__(self, server: Server, handler: _Handler, needs_key: bool = True) -> None:
        self.server, self.handler, self.key = server, handler, server._key if needs_key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        exchange, started = Exchange(Request(scope, receive), send), time.perf_counter()

        async def admit() -> None:
            if self.key is not None:
                exchange.check_key(self.key)
            await exchange.read(self.server._limits.body_bytes)

        await exchange.answer(admit, lambda: self.handler(exchange))
        if scope["method"] == "POST":
            self.server._metrics.latency.labels(exchange.model, exchange.status).observe(time.perf_counter() - started)
        return None
