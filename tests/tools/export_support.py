"""Links exported models into C programs and runs them, under QEMU if they are for another architecture."""

import ctypes
import platform
import re
import shutil
import subprocess

import numpy as np
import pytest

from strida.codegen.cpu.processors import PRESETS, native_target
from strida.ir.dtypes import named
from strida.tools import export

# Without libgcc, so that code which needs one of its helpers fails to link.
FLAGS = ["-std=c11", "-Wall", "-Wextra", "-pedantic", "-Werror", "-nodefaultlibs"]
LIBRARIES = ["-lm", "-lpthread", "-lc"]


def toolchain(cpu):
    """The compiler and the command that runs its programs. Skips the test if there are none."""
    architecture, _, features = PRESETS.get(cpu, (platform.machine(), "", frozenset()))
    if architecture == platform.machine():
        if not features <= native_target().features:
            pytest.skip(f"this processor cannot run {cpu} code")
        compiler, emulator = "gcc", []
    else:
        compiler = f"{architecture}-linux-gnu-gcc"
        processor = "cortex-a53" if cpu == "neon" else "max"  # the first has no dot product
        emulator = [f"qemu-{architecture}", "-cpu", processor, "-L", f"/usr/{architecture}-linux-gnu"]
    for tool in [compiler, *emulator[:1]]:
        if not shutil.which(tool):
            pytest.skip(f"{tool} is not installed")
    return compiler, emulator


def link(folder, cpu, *files):
    """The command that runs the program."""
    compiler, emulator = toolchain(cpu)
    subprocess.run([compiler, *FLAGS, *files, *LIBRARIES, "-o", "program"], cwd=folder, check=True)
    return [*emulator, "./program"]


class Program:
    """The example program of an export."""

    def __init__(self, model, folder, cpu="native", **options):
        toolchain(cpu)
        self.model, self.folder = model, folder
        self.export = export(model, folder, cpu=cpu, **options)
        self.command = link(folder, cpu, "model_example.c", "model.o")

    def start(self, feeds, *flags):
        files = []
        for number, info in enumerate(self.model.inputs):
            array = np.asarray(feeds[info.name], info.dtype)
            array.tofile(self.folder / f"in{number}.bin")
            files.append(f"in{number}.bin:{'x'.join(map(str, array.shape))}")
        command = [*self.command, "-o", "out", *flags, *files]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True, timeout=600)

    def run(self, feeds, *flags):
        finished = self.start(feeds, *flags)
        assert finished.returncode == 0, finished.stderr
        lines = re.findall(r"^(.*): (\w+) \[(.*)\]$", finished.stdout, re.MULTILINE)
        return {
            name: np.fromfile(self.folder / f"out{number}.bin", named(dtype)).reshape(
                [int(size) for size in shape.split(",") if size]
            )
            for number, (name, dtype, shape) in enumerate(lines)
        }

    def error(self, feeds, *flags):
        finished = self.start(feeds, *flags)
        assert finished.returncode == 1
        return finished.stderr


class Library:
    """An export as a shared library, for calls that follow one another on the same state.

    After each it checks the margins around the state, the outputs and the workspace.
    """

    MARGIN, MARK = 4096, 0x5A

    def __init__(self, model, folder, **options):
        compiler, _ = toolchain("native")
        export(model, folder, **options)
        subprocess.run([compiler, "-shared", "model.o", *LIBRARIES, "-o", "model.so"], cwd=folder, check=True)
        self.model, self.c, self.header = model, ctypes.CDLL(folder / "model.so"), (folder / "model.h").read_text()
        self.statuses = {int(n): name for name, n in re.findall(r"MODEL_(\w+) = (-?\d+)", self.header)}
        self.types = re.findall(r'{".*", "(\w+)", ', self.header)[len(model.inputs) :]
        self.weights, self.blocks = np.fromfile(folder / "model.weights", np.uint8), []
        self.state = self.allocate(self.macro("STATE_BYTES"))
        assert self.c.model_reset(self.weights.ctypes, self.state.ctypes) == 0

    def macro(self, name):
        return int(re.search(rf"#define MODEL_{name} \D*(\d+)", self.header)[1])

    def allocate(self, size):
        self.blocks.append(np.full(size + 2 * self.MARGIN, self.MARK, np.uint8))
        return self.blocks[-1][self.MARGIN : -self.MARGIN]

    def call(self, feeds, room=None):
        """The status's name, and on success the outputs. `room` is each output's bytes, if not what was measured."""
        tensor = [("data", "u8"), ("bytes", "u8"), ("rank", "i8"), ("shape", "i8", (self.macro("MAX_RANK"),))]
        arrays = [np.asarray(feeds[info.name], info.dtype, order="C") for info in self.model.inputs]
        inputs, outputs = np.zeros(len(arrays), tensor), np.zeros(len(self.types), tensor)
        for entry, x in zip(inputs, arrays, strict=True):
            entry["data"], entry["bytes"], entry["rank"] = x.ctypes.data, x.nbytes, x.ndim
            entry["shape"][: x.ndim] = x.shape
        size, state = ctypes.c_size_t(), self.state.ctypes
        if status := self.c.model_measure(state, inputs.ctypes, outputs.ctypes, 1, ctypes.byref(size)):
            return self.statuses[status], None
        self.largest = [x["shape"][: x["rank"]].tolist() for x in outputs]
        outputs["bytes"] = outputs["bytes"] if room is None else room
        contents = [self.allocate(int(size)) for size in outputs["bytes"]]
        outputs["data"] = [content.ctypes.data for content in contents]
        self.workspace_bytes, workspace = size.value, self.allocate(size.value).ctypes
        status = self.c.model_run(self.weights.ctypes, state, inputs.ctypes, outputs.ctypes, workspace, size, None)
        for block in self.blocks:
            assert (block[: self.MARGIN] == self.MARK).all() and (block[-self.MARGIN :] == self.MARK).all()
        self.shapes = [x["shape"][: x["rank"]].tolist() for x in outputs]
        if status:
            return self.statuses.get(status, "ERROR_INDEX"), None
        described = zip(self.shapes, map(named, self.types), contents, strict=True)
        return "OK", [np.ndarray(shape, dtype, content) for shape, dtype, content in described]
