"""Runs a server on a free port of the loopback address."""

import http.client
import json
import socket
import threading
import time
from contextlib import closing, contextmanager

import uvicorn


@contextmanager
def listening(server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        running = uvicorn.Server(uvicorn.Config(server, log_level="error"))
        (thread := threading.Thread(target=running.run, args=([listener],))).start()
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}"
        finally:
            running.should_exit = True
            thread.join()


def send(address, path, body=None, **headers):
    """Gives the connection, with its answer still to be read."""
    connection = http.client.HTTPConnection(address, timeout=60)
    data = json.dumps(body) if isinstance(body, dict | list) else body
    connection.request(
        "GET" if body is None else "POST", path, data, {k.replace("_", "-"): v for k, v in headers.items()}
    )
    return connection


def ask(address, path, body=None, **headers):
    with closing(send(address, path, body, **headers)) as connection:
        response = connection.getresponse()
        text = response.read().decode(errors="replace")
    return response.status, json.loads(text) if "json" in response.headers["content-type"] else text


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def damaged(value, rng):
    """The JSON with one of its parts replaced or removed."""
    if isinstance(value, dict | list) and value and rng.random() < 0.8:
        copy, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if rng.random() < 0.15:
            del copy[key]
        else:
            copy[key] = damaged(copy[key], rng)
        return copy
    return rng.choice(
        [None, True, -1, 0, 2, 10**30, 0.5, 1e308, float("nan"), "", "x", "\ud800", [], [[]], [1, "a"], {}, {"a": 1}]
    )
