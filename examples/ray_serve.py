"""Runs Strida's server on Ray Serve, which spreads its replicas over a cluster.

    pip install ".[serve]" "ray[serve]"
    python examples/ray_serve.py chat=hf://HuggingFaceTB/SmolLM2-135M-Instruct --replicas 2

It joins the cluster in RAY_ADDRESS, or else starts one on this machine. Each machine must be able to open the models.
Replicas share nothing, so a model with state needs a single one.
"""

from __future__ import annotations

import argparse
import os

import ray
from ray import serve
from starlette.types import Receive, Scope, Send

from strida.serve import Limits, Server


class Replica:
    def __init__(self, models: dict[str, str], threads: int, api_key: str | None) -> None:
        self.server = Server(models, threads=threads, api_key=api_key).prepare()  # Ray sends nothing until this ends


def deployment(models: dict[str, str], replicas: int, threads: int) -> serve.Application:
    async def application(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            await serve.get_replica_context().servable_object.server(scope, receive, send)

    options = {
        "num_replicas": replicas,
        "max_ongoing_requests": Limits().queue,
        "ray_actor_options": {"num_cpus": threads},
    }
    return serve.deployment(**options)(serve.ingress(application)(Replica)).bind(
        models, threads, os.getenv("STRIDA_API_KEY")
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="NAME=MODEL")
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1, help="for each replica")
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()
    ray.init(include_dashboard=False)
    serve.start(http_options={"host": "127.0.0.1", "port": args.port})
    serve.run(deployment(dict(item.split("=", 1) for item in args.models), args.replicas, args.threads), blocking=True)


if __name__ == "__main__":
    main()
