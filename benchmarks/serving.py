"""The server under load on the loopback address: beside llama.cpp's server, beside onnxruntime, and for a long time.

serving.py text MODEL.gguf --llama-server PATH    # built for this processor
serving.py embeddings FOLDER                      # of sentence-transformers, with onnx/model.onnx
serving.py endurance MODEL.gguf FOLDER
"""

from __future__ import annotations

import argparse
import base64
import http.client
import json
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

import strida

THREADS, TOKENS, ROUNDS = 2, 128, 3
SENTENCES = [x for x in " ".join(" ".join(topics.values()).split()).split(". ") if 20 < len(x) < 300 and x.isascii()]


@contextmanager
def started(*command: object) -> Iterator[int]:
    """A server that takes --port and answers /health. Gives its port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([*map(str, command), "--port", str(port)]) as process:
        try:
            while not is_ready(port):
                assert process.poll() is None, "the server has ended"
                time.sleep(0.3)
            yield port
        finally:
            process.terminate()


def strida_serving(*arguments: object) -> Any:
    return started(sys.executable, "-m", "strida", "serve", "--threads", THREADS, *arguments)


def connect(port: int) -> closing[http.client.HTTPConnection]:
    return closing(http.client.HTTPConnection("127.0.0.1", port))


def ask(connection: http.client.HTTPConnection, path: str, body: Any = None) -> tuple[int, bytes]:
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, data, {"Content-Type": "application/json"})
    return (response := connection.getresponse()).status, response.read()


def is_ready(port: int) -> bool:
    with suppress(OSError), connect(port) as connection:
        return ask(connection, "/health")[0] == 200
    return False


def rate(clients: int, work: Callable[[int], int]) -> float:
    """Of whatever each client's work counts."""
    time.sleep(0.2)
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(work, range(clients))) / (time.perf_counter() - start)


def race(unit: str, entrants: dict[str, Callable[[int], float]]) -> None:
    turns = [{name: run(number) for name, run in entrants.items()} for number in range(1 + ROUNDS)][1:]
    (ours, theirs) = rates = [statistics.median(turn[name] for turn in turns) for name in entrants]
    print(
        f"{unit}: {', '.join(f'{a} {b:.1f}' for a, b in zip(entrants, rates, strict=True))}; {ours / theirs:.2f}x",
        flush=True,
    )


def text(args: argparse.Namespace) -> None:
    """Each request streams 128 tokens after a new prompt of one sentence."""

    def through(port: int, clients: int) -> Callable[[int], float]:
        def stream(sentence: str) -> int:
            request = {"model": "m", "prompt": sentence, "max_tokens": TOKENS, "ignore_eos": True, "temperature": 0}
            with connect(port) as connection:
                events = ask(
                    connection, "/v1/completions", request | {"stream": True, "stream_options": {"include_usage": True}}
                )[1]
            return json.loads(events.split(b"data: ")[-2])["usage"]["completion_tokens"]

        return lambda turn: rate(clients, lambda n: stream(SENTENCES[100 * clients + turn * clients + n]))

    model = strida.llm.load(args.model, threads=THREADS)

    def in_process(turn: int) -> float:
        return rate(
            1,
            lambda _: len(
                model.submit(SENTENCES[100 + turn], max_tokens=TOKENS, ignore_eos=True, temperature=0).result().tokens
            ),
        )

    peer = args.llama_server, "-m", args.model, "-t", THREADS, "-np", 8, "-c", 8192, "--log-disable"
    with strida_serving(f"m={args.model}") as ours, started(*peer) as theirs:
        race("8 clients, tokens/s", {"Strida": through(ours, 8), "llama.cpp": through(theirs, 8)})
        race("1 client, tokens/s", {"served": through(ours, 1), "in a process": in_process})


def embed(connection: http.client.HTTPConnection, sentence: str) -> Any:
    status, body = ask(connection, "/v1/embeddings", {"model": "e", "input": sentence, "encoding_format": "base64"})
    assert status == 200, body
    return np.frombuffer(base64.b64decode(json.loads(body)["data"][0]["embedding"]), "<f4")


def embeddings(args: argparse.Namespace) -> None:
    """16 clients each send one sentence after another. The peer runs with whichever split of the cores suits it."""

    def through(*ports: int) -> Callable[[int], float]:
        def client(port: int, first: int) -> int:
            with connect(port) as connection:
                return len([embed(connection, sentence) for sentence in SENTENCES[first : first + 30]])

        return lambda turn: max(rate(16, lambda n, port=port: client(port, 30 * n + turn)) for port in ports)

    peer = sys.executable, __file__, "onnxruntime", args.folder, "--threads"
    with strida_serving(f"e={args.folder}") as ours, started(*peer, 1) as narrow, started(*peer, THREADS) as wide:
        with connect(ours) as first, connect(wide) as second:
            np.testing.assert_allclose(embed(first, SENTENCES[0]), embed(second, SENTENCES[0]), atol=1e-4)
        race("16 clients, requests/s", {"Strida": through(ours), "onnxruntime": through(narrow, wide)})


def onnxruntime(args: argparse.Namespace) -> None:
    """The peer: mean pooling and a norm behind Starlette, with each request in a thread of its pool."""
    import onnxruntime as ort
    import uvicorn
    from starlette.applications import Starlette
    from starlette.concurrency import run_in_threadpool
    from starlette.responses import JSONResponse
    from starlette.routing import Route

    from strida.llm.text.tokenizer import Tokenizer

    tokenizer, options = Tokenizer((args.folder / "tokenizer.json").read_text(), "the folder"), ort.SessionOptions()
    options.intra_op_num_threads = args.threads
    session = ort.InferenceSession(args.folder / "onnx/model.onnx", options)

    def vector(sentence: str) -> bytes:
        ids = np.array([tokenizer.encode(sentence, framed=True)])
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        mean = session.run(None, {x.name: feeds[x.name] for x in session.get_inputs()})[0][0].mean(0)
        return (mean / np.linalg.norm(mean)).tobytes()

    async def answer(request: Any) -> JSONResponse:
        data = await run_in_threadpool(vector, (await request.json())["input"])
        return JSONResponse({"data": [{"embedding": base64.b64encode(data).decode()}]})

    routes = [Route("/v1/embeddings", answer, methods=["POST"]), Route("/health", lambda _: JSONResponse({}))]
    uvicorn.run(Starlette(routes=routes), port=args.port, log_level="warning")


class Mixture:
    """Clients that check each answer against what the same request got alone, among clients that misbehave."""

    def __init__(self, port: int) -> None:
        self.port, self.outcomes = port, Counter[str]()
        with connect(port) as connection:
            self.vectors = [embed(connection, sentence) for sentence in SENTENCES[:50]]

    def completion(self, connection: http.client.HTTPConnection, rng: random.Random) -> bool:
        wanted = {"const": str(rng.getrandbits(20))}  # which only this request's reply can be
        request = {"model": "m", "messages": [{"role": "user", "content": rng.choice(SENTENCES)}]}
        request["response_format"] = {"type": "json_schema", "json_schema": {"schema": wanted}}
        reply = json.loads(ask(connection, "/v1/chat/completions", request)[1])
        return json.loads(reply["choices"][0]["message"]["content"]) == wanted["const"]

    def embedding(self, connection: http.client.HTTPConnection, rng: random.Random) -> bool:
        return np.allclose(embed(connection, SENTENCES[number := rng.randrange(50)]), self.vectors[number], atol=1e-4)

    def tensor(self, connection: http.client.HTTPConnection, rng: random.Random) -> bool:
        data = [rng.randrange(1000) for _ in range(4 * rng.randint(1, 9))]
        inputs = [{"name": "x", "datatype": "FP32", "shape": [len(data) // 4, 4], "data": data}]
        return json.loads(ask(connection, "/v2/models/g/infer", {"inputs": inputs})[1])["outputs"][0]["data"] == [
            2 * x for x in data
        ]

    def malformed(self, connection: http.client.HTTPConnection, rng: random.Random) -> bool:
        bodies = rng.randbytes(99), b"[" * 9999, {"model": rng.choice("me"), "prompt": [-1], "input": 5, "inputs": [{}]}
        return (
            ask(
                connection, rng.choice(["/v1/completions", "/v1/embeddings", "/v2/models/g/infer"]), rng.choice(bodies)
            )[0]
            == 400
        )

    def oversized(self, connection: http.client.HTTPConnection, rng: random.Random) -> bool:
        if rng.random() < 0.5:
            return ask(connection, "/v1/completions", {"model": "m", "prompt": "word " * 100_000})[0] == 400
        connection.request("POST", "/v1/completions", None, {"Content-Length": str(2**30)})
        return connection.getresponse().status == 413

    def abandoned(self, connection: http.client.HTTPConnection, rng: random.Random) -> bool:
        request = {"model": "m", "prompt": rng.choice(SENTENCES), "max_tokens": 4000, "stream": rng.random() < 0.5}
        body = json.dumps(request | {"ignore_eos": True})
        connection.request("POST", "/v1/completions", body[: rng.choice([9, 9999])], {"Content-Length": str(len(body))})
        time.sleep(rng.random())
        return True

    def run(self, seed: int, end: float) -> int:
        rng, kinds = random.Random(seed), "completion embedding tensor malformed oversized abandoned".split()  # noqa: SIM905
        while time.time() < end:
            with connect(self.port) as connection:
                self.outcomes[(kind := rng.choice(kinds)) + " WRONG" * (not getattr(self, kind)(connection, rng))] += 1
        return 0


def endurance(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        strida.build({"y": strida.expr.input("x", ("rows", 4)) * 2}).save(graph := Path(folder, "g.onnx"))
        with strida_serving(f"m={args.model}", f"e={args.folder}", graph, "--batch", "g") as port:
            mixture = Mixture(port)
            for minute in range(args.minutes):
                rate(12, lambda n, minute=minute, end=time.time() + 60: mixture.run(12 * minute + n, end))  # noqa: B008
                with connect(port) as connection:
                    metrics = ask(connection, "/metrics")[1].decode()
                resident = float(metrics.partition("\nprocess_resident_memory_bytes ")[2].split()[0])
                print(f"minute {minute + 1}: {resident / 2**20:,.0f} MB, {dict(mixture.outcomes)}", flush=True)
                assert 'status="500"' not in metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    for run, paths in {
        text: ["model"],
        embeddings: ["folder"],
        onnxruntime: ["folder"],
        endurance: ["model", "folder"],
    }.items():
        (command := commands.add_parser(run.__name__)).set_defaults(run=run)
        for path in paths:
            command.add_argument(path, type=Path)
    commands.choices["text"].add_argument("--llama-server", default="llama-server")
    commands.choices["endurance"].add_argument("--minutes", type=int, default=10)
    for name in ("--port", "--threads"):
        commands.choices["onnxruntime"].add_argument(name, type=int)
    (args := parser.parse_args()).run(args)


if __name__ == "__main__":
    main()
