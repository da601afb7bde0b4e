"""Times WebAssembly exports beside onnxruntime-web, in Node on one thread. Needs node and npm."""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import tempfile
from pathlib import Path

from models import FOLDER, MODELS, path_of

from strida.tools import export

NAMES = ["mobilenetv2_torch", "minilm", "minilm_int8", "ppocr_rec", "magika", "silero_vad"]
PEER = "onnxruntime-web@1.31.1"


def race(name: str, node: str) -> float:
    path, feeds = path_of(f"{name}.onnx"), MODELS[f"{name}.onnx"].feeds()
    with tempfile.TemporaryDirectory() as folder:
        export(path, folder, target="wasm32", examples=[feeds])
        given = {key: {"type": x.dtype.name, "shape": x.shape, "data": x.ravel().tolist()} for key, x in feeds.items()}
        Path(folder, "feeds.json").write_text(json.dumps(given), encoding="utf-8")
        printed = subprocess.check_output([node, Path(__file__).with_suffix(".mjs"), FOLDER, folder, path])
        ours, theirs, gap, is_relaxed = json.loads(printed)
        code = Path(folder, "model.relaxed.wasm" if is_relaxed else "model.wasm").stat().st_size
    print(f"{name:18} {ours:8.3f} / {theirs:8.3f} ms  {theirs / ours:5.2f}x  {code // 1000:4} KB  differs by {gap:.0e}")
    return float(theirs / ours)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--node", default="node", help="from version 22, it has relaxed SIMD")
    args = parser.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    subprocess.run(["npm", "install", "--silent", "--prefix", FOLDER, PEER], check=True)
    print(f"Geometric mean: {statistics.geometric_mean(race(name, args.node) for name in args.names):.2f}x")


if __name__ == "__main__":
    main()
