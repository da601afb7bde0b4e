"""Fits the costs by which a GPU's product tiles are chosen: GPU_PLAIN_COSTS and GPU_TENSOR_COSTS in strida/tuning.py.

    python scripts/fit_gpu_tiles.py cuda
    python scripts/fit_gpu_tiles.py opencl --seconds 30 --rows 16 128 --copies 2

It times every tile on the layers below, for as many layers as the time allows. The regret is how much longer the tile
that some costs choose takes than the best one that was timed.
"""

import argparse
import os
import time
from collections import defaultdict
from unittest import mock

import numpy as np
from onnx import numpy_helper, parser

import strida
from strida import tuning
from strida.codegen.gpu.templates import tiling
from strida.runtime.devices import open_gpu

# The depth and columns of layers of transformers and convolutional networks, the most different ones first.
LAYERS = [(384, 384), (2304, 256), (64, 256), (768, 3072), (1536, 384), (576, 64), (3072, 768), (384, 1536), (144, 32)]
SPLITS = (1, 3, 8)
ITEMSIZES = {"fp32": 4, "fp16": 2}


def layer_model(depth, columns, copies):
    """Products that run one after another. Their input is made on the device, and only one number comes back."""
    products = "".join(
        f"s{n} = Constant<value_ints=[{n}]>() e{n} = Constant<value_ints=[{n - copies}]>() "
        f"x{n} = Slice(x, s{n}, e{n}) y{n} = MatMul(x{n}, w) "
        for n in range(copies)
    )
    parts = ", ".join(f"y{n}" for n in range(copies)) or "x"
    model = parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        g (float[rows, 1] column, int64[1, 2] pick) => (float[] y) {{
            x = Add(column, row) {products} all = Concat<axis=0>({parts}) y = GatherND(all, pick) }}""")
    for name, shape in {"row": (1, depth), "w": (depth, columns)}.items():
        model.graph.initializer.append(numpy_helper.from_array(np.random.default_rng(0).random(shape, "f"), name))
    return model.SerializeToString()


def run_microseconds(model, rows, runs=9):
    feeds = {"column": np.ones((rows, 1), "f"), "pick": np.zeros((1, 2), "i8")}
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        model.run(feeds)
        times.append(time.perf_counter() - start)
    return min(times) * 1e6


def time_layer(args, target, precision, depth, columns):
    """For each problem, the microseconds of each tile. One kernel serves all the numbers of rows."""

    def timed(data):
        model = strida.load(data, device=args.device, precision=precision)
        return np.array([run_microseconds(model, rows + args.copies) for rows in args.rows])

    problems = [tiling.Problem(1, rows, columns, depth) for rows in args.rows]
    data, overhead = layer_model(depth, columns, args.copies), timed(layer_model(depth, columns, 0))
    timings = defaultdict(dict)
    for tile in tiling.candidates(target, problems[0], precision == "fp16", ITEMSIZES[precision]):
        if tile.splits in SPLITS:
            with mock.patch.object(tiling, "choose_all", return_value=(tile, ())):
                for problem, each in zip(problems, (timed(data) - overhead) / args.copies, strict=True):
                    timings[problem][tile] = max(each, 0.1)
    return timings


def fit(predict, costs, timings):
    """Least squares on the logarithms of times and of costs, by damped Gauss-Newton steps."""

    def errors(logs):
        trial = tuning.ProductCosts(*np.exp(logs))
        return np.log([predict(trial, *case) / taken for case, taken in cases])

    cases = [((problem, tile), taken) for problem, tiles in timings.items() for tile, taken in tiles.items()]
    logs = np.log(np.maximum(costs, 1e-6))  # a cost of 0 could never grow
    logs -= errors(logs).mean()
    for _ in range(60):
        now = errors(logs)
        slopes = np.stack([(errors(logs + nudge) - now) / 1e-4 for nudge in np.eye(len(logs)) * 1e-4], 1)
        logs -= np.linalg.solve(slopes.T @ slopes + 0.1 * np.eye(len(logs)), slopes.T @ now).clip(-0.5, 0.5)
    return tuning.ProductCosts(*(float(f"{cost:.2g}") for cost in np.exp(logs)))


def regrets(predict, costs, timings):
    for problem, tiles in timings.items():
        chosen = min(tiles, key=lambda tile: predict(costs, problem, tile))
        yield tiles[chosen] / min(tiles.values()) - 1


def calibrate(args, target, precision, seconds):
    family, name = (tiling.TENSOR_CORES, "TENSOR") if precision == "fp16" else (tiling.PLAIN, "PLAIN")

    def predict(costs, problem, tile):
        return tiling.microseconds(target, problem, tile, family._replace(costs=costs), ITEMSIZES[precision])

    timings, start = {}, time.perf_counter()
    for done, layer in enumerate(LAYERS, 1):
        timings |= time_layer(args, target, precision, *layer)
        if (time.perf_counter() - start) * (done + 1.5) / done > seconds:  # the next might not end in time
            break
    print(f"GPU_{name}_COSTS, from {sum(map(len, timings.values()))} timings of {done} layers")
    for label, costs in (("present", family.costs), ("fitted", fit(predict, family.costs, timings))):
        lost = list(regrets(predict, costs, timings))
        print(f"  {label:7}  regret {np.mean(lost):.1%} on average, {max(lost):.1%} at worst  {costs}", flush=True)


def main():
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("device")
    options.add_argument("--seconds", type=float, default=150, help="to spend on timing; one layer is always timed")
    options.add_argument("--rows", type=int, nargs="+", default=[16, 64, 128, 512, 2048, 8192])
    options.add_argument("--copies", type=int, default=16, help="of the product in one run, to drown its overhead")
    args = options.parse_args()
    os.environ["STRIDA_CACHE_LIMIT"] = "0"  # a cached plan would keep the tile before
    target = open_gpu(args.device).target
    precisions = ["fp32", "fp16"] if target.has_tensor_cores else ["fp32"]
    for precision in precisions:
        calibrate(args, target, precision, args.seconds / len(precisions))


if __name__ == "__main__":
    main()
