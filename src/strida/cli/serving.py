"""The command that serves models over HTTP."""

from __future__ import annotations

import ipaddress
import logging
import socket
import threading
from pathlib import PurePath
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from strida.api import Options
from strida.cli import options, terminal
from strida.errors import InputError, UnsupportedError, how_to_install
from strida.formats.sources import is_language_model

if TYPE_CHECKING:
    from strida.serve import Server

_GRACE_SECONDS = 120  # that SIGTERM leaves the requests under way


def serve(
    models: Annotated[list[str], Argument(metavar="NAME=MODEL...", help="Without NAME=, a model has its file's name.")],
    host: Annotated[str, Option(help="0.0.0.0 opens it to the network.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    api_key: Annotated[str | None, Option(envvar="STRIDA_API_KEY", help="That clients must send as a bearer.")] = None,
    batch: Annotated[
        list[str] | None, Option(metavar="NAME", help="A graph whose rows are independent, so requests can be joined.")
    ] = None,
    size: Annotated[
        list[str] | None, Option(metavar="NAME=LOW:HIGH", help="Compile for this range of an open size; refuse others.")
    ] = None,
    max_body: Annotated[int, Option(min=1, metavar="MB", help="The largest request.")] = 32,
    max_queue: Annotated[int, Option(min=1, help="The most requests that one model holds.")] = 128,
    weights: options.Weights = None,
    context: options.Context = None,
    device: options.Device = "cpu",
    threads: options.Threads = None,
    precision: options.AnyPrecision = None,
) -> None:
    """Serve models with OpenAI's interface and the Open Inference Protocol."""
    from strida.serve import Limits, Server
    from strida.serve.sources import Source, find_encoder

    sources: dict[str, Source] = {}
    sizes = dict(map(_size_range, size or ()))
    with _listener(host, port) as listener, terminal.showing("strida.serve", terminal.Notes(logging.INFO)):
        for item in models:
            name, _, source = item.partition("=") if "=" in item else (PurePath(item).stem, "", item)
            if name in sources:
                raise InputError(f"two models are called {name!r}; name them as in NAME=MODEL")
            sources[name] = source
            if (weights or context) and is_language_model(source) and not find_encoder(source):
                sources[name] = options.load_language_model(source, weights, context, device, threads, precision)
        given = Options(device=device, threads=threads) | (Options(precision=precision) if precision else Options())
        limits = Limits(body_bytes=max_body << 20, queue=max_queue)
        server = Server(sources, api_key=api_key, batch=batch or (), sizes=sizes, limits=limits, **given)
        if api_key is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            terminal.note("WARNING: anyone who can reach this machine can use the server; set --api-key")
        _run(server, listener)


def _size_range(item: str) -> tuple[str, range]:
    name, _, bounds = item.rpartition("=")
    low, _, high = bounds.partition(":")
    if not (name and low.isdecimal() and (high or low).isdecimal() and int(low) <= int(high or low)):
        raise InputError(f"--size takes a name and a range, as in length=1:512, not {item!r}")
    return name, range(int(low), int(high or low) + 1)


def _listener(host: str, port: int) -> socket.socket:
    """Made first, so that a port which is taken is found before any model loads."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"cannot listen on port {port} of {host}: {error.strerror}") from error


def _run(server: Server, listener: socket.socket) -> None:
    """Health checks are answered while the models compile."""
    try:
        import uvicorn
    except ImportError as error:
        raise UnsupportedError(f"serving needs uvicorn; {how_to_install('serve')}") from error
    running = uvicorn.Server(uvicorn.Config(server, log_level="warning", timeout_graceful_shutdown=_GRACE_SECONDS))
    (host, port, *_), failures = listener.getsockname(), []
    address = f"http://{f'[{host}]' if ':' in host else host}:{port}"

    def prepare() -> None:
        try:
            server.prepare()
            terminal.note(f"Ready at {address}")
        except Exception as error:
            failures.append(error)
            running.should_exit = True

    terminal.note(f"Listening at {address}, and compiling")
    threading.Thread(target=prepare, daemon=True).start()
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # which its connections inherit
    running.run([listener])
    if failures:
        raise failures[0]
