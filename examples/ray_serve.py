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

from strida.serve import Limits, Server


def deployment(models: dict[str, str], replicas: int, threads: int) -> serve.Application:
    api_key = os.getenv("STRIDA_API_KEY")

    def application() -> Server:
        """Each replica makes its own, and gets no request until that has compiled."""
        return Server(models, threads=threads, api_key=api_key).prepare()

    @serve.deployment(
        num_replicas=replicas, max_ongoing_requests=Limits().queue, ray_actor_options={"num_cpus": threads}
    )
    @serve.ingress(application)
    class Strida:
        pass

    return Strida.bind()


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
