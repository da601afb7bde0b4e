"""The trace that `enable_profiling` asks for."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from strida.executable.steps import StepInfo


class Profiler:
    """An observer of runs. Each event is a kernel, and lists the nodes that were fused into it."""

    def __init__(self, prefix: str) -> None:
        self.path = f"{prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}_{id(self):x}.json"
        self.started_ns, self.origin = time.time_ns(), time.perf_counter()
        self.events: list[dict[str, Any]] = []

    def observe(self, info: StepInfo, sizes: Mapping[str, int], started: float, seconds: float) -> None:
        place = {"cat": "Node", "ph": "X", "pid": os.getpid(), "tid": threading.get_native_id()}
        span = {"ts": round((started - self.origin) * 1e6), "dur": round(seconds * 1e6)}
        label = next(iter(info.origins), info.kernel)
        details = {"op_name": label.partition(" ")[0], "kernel": info.kernel, "nodes": info.origins}
        self.events.append(place | span | {"name": f"{label}_kernel_time", "args": details})

    def finish(self) -> str:
        """Writes Chrome's trace format, and gives the file's name."""
        Path(self.path).write_text(json.dumps(self.events), encoding="utf-8")
        return self.path
