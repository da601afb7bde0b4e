"""Strida and its peers, each set up for the lowest latency in float32. Each gives the outputs as a list."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

Runner = Callable[[dict[str, Any]], list[Any]]


def _strida(path: Path, threads: int, precision: str = "fp32") -> Runner:
    import strida

    model = strida.load(path, threads=threads, precision=precision)
    return lambda feeds: list(model.run(feeds).values())


def _onnxruntime(path: Path, threads: int) -> Runner:
    from onnxruntime import InferenceSession, SessionOptions

    settings = SessionOptions()
    settings.intra_op_num_threads = threads
    settings.log_severity_level = 3
    session = InferenceSession(path, settings)
    return lambda feeds: session.run(None, feeds)


def _openvino(path: Path, threads: int, precision: str = "f32") -> Runner:
    from openvino import compile_model

    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision}
    infer = compile_model(path, "CPU", settings).create_infer_request().infer
    return lambda feeds: list(infer(feeds).values())


def _litert(path: Path, threads: int) -> Runner:
    from ai_edge_litert.interpreter import Interpreter

    engine = Interpreter(str(path), num_threads=threads)
    engine.allocate_tensors()
    inputs, outputs = engine.get_input_details(), engine.get_output_details()

    def run(feeds: dict[str, Any]) -> list[Any]:
        for tensor in inputs:
            engine.set_tensor(tensor["index"], feeds[tensor["name"]])
        engine.invoke()
        return [engine.get_tensor(tensor["index"]) for tensor in outputs]

    return run


ENGINES = {"Strida": _strida, "onnxruntime": _onnxruntime, "OpenVINO": _openvino, "LiteRT": _litert}
IN_BFLOAT16 = {"Strida": partial(_strida, precision="bf16"), "OpenVINO": partial(_openvino, precision="bf16")}


def peers_for(name: str) -> list[str]:
    """The format's own engine comes first, and gives the right answers."""
    return ["onnxruntime" if name.endswith(".onnx") else "LiteRT", "OpenVINO"]
