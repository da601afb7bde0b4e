"""torch.compile with Strida, beside eager PyTorch, PyTorch's own back end, and Strida on the network's ONNX export."""

from __future__ import annotations

import argparse
import copy
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from latency import is_right, turn

import strida

PICTURE, LARGER_PICTURE, NARROW = (1, 3, 224, 224), (1, 3, 256, 256), {"hidden_size": 384, "intermediate_size": 1536}
RESNET18 = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
RELATIVE = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 256, "vocab_size": 30000}
# The type of each network's configuration, its input's shape, and its settings. The weights are random.
NETWORKS: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "ResNet-18": ("resnet", PICTURE, RESNET18),
    "ConvNeXt": ("convnext", PICTURE, {}),
    "Swin": ("swin", PICTURE, {"attn_implementation": "eager"}),
    "MobileViT": ("mobilevit", LARGER_PICTURE, {}),
    "SegFormer": ("segformer", LARGER_PICTURE, {}),
    "DINOv2": ("dinov2", PICTURE, {"hidden_size": 384, "num_attention_heads": 6}),
    "DistilBERT": ("distilbert", (4, 64), {}),
    "MiniLM": ("bert", (16, 64), NARROW | {"num_hidden_layers": 6}),
    "DeBERTa": ("deberta-v2", (1, 128), NARROW | RELATIVE | {"num_hidden_layers": 6, "num_attention_heads": 6}),
    "GPT-2": ("gpt2", (1, 128), {"n_layer": 6, "use_cache": False}),
    "wav2vec2": ("wav2vec2", (1, 32000), {"num_hidden_layers": 4}),
    "Mamba": ("mamba", (1, 32), {"hidden_size": 256, "num_hidden_layers": 4, "vocab_size": 8000, "use_cache": False}),
}


class FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x)[0]


def network(name: str) -> tuple[torch.nn.Module, torch.Tensor]:
    """And an input for it."""
    kind, shape, settings = NETWORKS[name]
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **settings))
    x = torch.randint(5, 5000, shape) if model.main_input_name == "input_ids" else torch.randn(shape)
    module = FirstOutput(model).eval().requires_grad_(False)
    for vector in (parameter for parameter in module.parameters() if parameter.ndim == 1):
        vector += torch.randn_like(vector) / 20  # the exporter would drop biases of 0 and scales of 1
    for norm in module.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):  # so that activations keep an ordinary size
            norm.train().momentum = 1.0
    module(x)
    return module.eval(), x


def through_onnx(module: torch.nn.Module, x: torch.Tensor) -> Callable[[torch.Tensor], Any]:
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(module, (x,), verbose=False).save(path := Path(folder, "model.onnx"), external_data=False)
        model = strida.load(path.read_bytes(), threads=torch.get_num_threads())
    return lambda x: model(x.numpy())


ROUTES = {
    "Eager": lambda module, x: module,
    "Inductor": lambda module, x: torch.compile(module, fullgraph=True),
    "ONNX in Strida": through_onnx,
    "Strida": lambda module, x: torch.compile(module, backend="strida", fullgraph=True),
}


@torch.no_grad()
def race(name: str, routes: list[str], rounds: int) -> dict[str, float]:
    """Median seconds for each route."""
    torch.compiler.reset()
    module, x = network(name)
    runners = {route: ROUTES[route](copy.deepcopy(module), x) for route in routes}
    for route, run in runners.items():
        if not is_right([np.asarray(run(x))], [module(x).numpy()], 1e-3):
            raise SystemExit(f"{route} is wrong on {name}")
    turns = [{route: turn(run, x) for route, run in runners.items()} for _ in range(rounds)]
    return {route: statistics.median(each[route] for each in turns) for route in runners}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=list(NETWORKS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--without", nargs="+", default=[], choices=list(ROUTES)[:-1], help="routes to leave out")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    routes = [route for route in ROUTES if route not in options.without]
    print(f"| Network | {' | '.join(routes)} |\n|{'---|' * (len(routes) + 1)}")
    ratios: dict[str, list[float]] = {route: [] for route in routes[:-1]}
    for name in options.networks:
        times = race(name, routes, options.rounds)
        print(f"| {name} | {' | '.join(f'{seconds * 1e3:.3g}' for seconds in times.values())} |", flush=True)
        for route, row in ratios.items():
            row.append(times[route] / times["Strida"])
    print("\nIn ms. Each route's time over Strida's:")
    for route, row in ratios.items():
        print(f"{route}: geometric mean {statistics.geometric_mean(row):.2f}, least {min(row):.2f}")


if __name__ == "__main__":
    main()
