"""Links exported models into C programs and runs them, under emulation if they are for another system."""

import ctypes
import json
import platform
import re
import shutil
import string
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from strida.codegen.cpu.processors import PRESETS, native_target
from strida.ir.dtypes import named
from strida.tools import export

HERE = Path(__file__).parent
FLAGS = ["-std=c11", "-Wall", "-Wextra", "-pedantic", "-Werror"]
# Without libgcc, so that code which needs one of its helpers fails to link.
LIBRARIES = ["-nodefaultlibs", "-lm", "-lpthread", "-lc"]
# The least processor that has what each name promises.
EMULATED = {"neon": "cortex-a53", "neon-dot": "cortex-a76", "neon-fp16": "cortex-a76", "armv7": "cortex-a7"}
WINDOWS = "x86_64-w64-mingw32"


def require(*tools):
    for tool in tools:
        if not shutil.which(tool):
            pytest.skip(f"{tool} is not installed")


def toolchain(cpu, emulated=None):
    """The compiler and the command that runs its programs. Skips the test if there are none."""
    if sys.platform != "linux":
        pytest.skip("these programs are linked as on Linux")
    architecture, _, features, _ = PRESETS.get(cpu, (platform.machine(), "", frozenset(), 0))
    if cpu == "windows":
        compiler, emulator = f"{WINDOWS}-gcc", ["wine"]
    elif architecture == platform.machine():
        if not (emulated or features <= native_target().features):
            pytest.skip(f"this processor cannot run {cpu} code")
        compiler, emulator = "gcc", [f"qemu-{architecture}", "-cpu", emulated] * bool(emulated)
    else:
        system = "arm-linux-gnueabihf" if cpu == "armv7" else f"{architecture}-linux-gnu"
        processor = emulated or EMULATED.get(cpu, "max")
        compiler, emulator = (
            f"{system}-gcc",
            [f"qemu-{system.split('-')[0]}", "-cpu", processor, "-L", f"/usr/{system}"],
        )
    require(compiler, *emulator[:1])
    return compiler, emulator


def link(folder, cpu, *files):
    """The command that runs the program."""
    compiler, emulator = toolchain(cpu)
    libraries = {"windows": [], "armv7": [*LIBRARIES, "-lgcc"]}.get(cpu, LIBRARIES)  # 32 bits divide 64 in libgcc
    subprocess.run([compiler, *FLAGS, *files, *libraries, "-o", "program.exe"], cwd=folder, check=True)
    return [*emulator, "./program.exe"]


def exported(model, folder, cpu, **options):
    """Something whose `run` takes feeds, and gives the outputs of the export for that processor."""
    kind = Firmware if cpu.startswith("cortex-m") else WebModule if "simd" in cpu else Program
    return kind(model, folder, cpu, **options)


class Program:
    """The example program of an export."""

    def __init__(self, model, folder, cpu="native", **options):
        toolchain(cpu)
        self.model, self.folder = model, folder
        where = {"target": WINDOWS, "cpu": "x86-64"} if cpu == "windows" else {"cpu": cpu}
        self.export = export(model, folder, **where, **options)
        self.command = link(folder, cpu, "model_example.c", "model.obj" if cpu == "windows" else "model.o")

    def start(self, feeds, *flags):
        files = []
        for number, info in enumerate(self.model.inputs):
            array = np.asarray(feeds[info.name], info.dtype)
            array.tofile(self.folder / f"in{number}.bin")
            files.append(f"in{number}.bin:{'x'.join(map(str, array.shape))}")
        command = [*self.command, "-o", "out", *flags, *files]
        with open(self.folder / "stdout", "w") as out, open(self.folder / "stderr", "w") as errors:
            # Into files, since Wine's server lingers and would hold pipes open.
            done = subprocess.run(command, cwd=self.folder, stdout=out, stderr=errors, timeout=600)
        done.stdout, done.stderr = ((self.folder / name).read_text() for name in ("stdout", "stderr"))
        return done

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


class Firmware:
    """The example of an export, on an emulated board with so much RAM."""

    BOARDS = {"cortex-m3": "mps2-an385", "cortex-m4": "mps2-an386"}  # noqa: RUF012

    def __init__(self, model, folder, cpu, ram=4 << 20, flags=(), **options):
        require("arm-none-eabi-gcc", "qemu-system-arm")
        self.model, self.folder, self.board = model, folder, self.BOARDS[cpu]
        self.export = export(model, folder, cpu=cpu, **options)
        core = [f"-mcpu={cpu}", *["-mfloat-abi=hard"] * (cpu == "cortex-m4"), "-Os", "-nostartfiles", "-I.", *flags]
        memory = [f"-Wl,--defsym=RAM_BYTES={ram},-z,noexecstack", "-T", HERE / "firmware.ld"]
        sources = [HERE / "firmware.c", "model_example.c", "model.o"]
        command = ["arm-none-eabi-gcc", *FLAGS, *core, *memory, *sources, "-lm", "-o", "firmware"]
        subprocess.run(command, cwd=folder, check=True)

    def status(self, feeds):
        for letter, info in zip(string.ascii_lowercase, self.model.inputs, strict=False):
            np.asarray(feeds[info.name], info.dtype).tofile(self.folder / f"feed{letter}")
        command = ["qemu-system-arm", "-M", self.board, "-display", "none", "-semihosting", "-kernel", "firmware"]
        return int(np.uint8(subprocess.run(command, cwd=self.folder, timeout=600).returncode).view(np.int8))

    def run(self, feeds):
        assert self.status(feeds) == 0
        header = (self.folder / "model.h").read_text()
        self.static_bytes, self.stack_bytes = np.fromfile(self.folder / "useda", np.uint32).tolist()
        assert self.stack_bytes <= int(re.search(r"about (\d+) KiB", header)[1]) << 10
        outputs, results = re.findall(r'{"(.*)", "(\w+)", ', header)[len(self.model.inputs) :], {}
        for letter, (name, dtype) in zip(string.ascii_lowercase, outputs, strict=False):
            shape = np.fromfile(self.folder / f"size{letter}", np.int64)
            results[name] = np.ndarray(shape, named(dtype), (self.folder / f"data{letter}").read_bytes())
        return results


class WebModule:
    """An export in Node."""

    def __init__(self, model, folder, cpu="simd128", **options):
        require("node")
        self.model, self.folder = model, folder
        self.export = export(model, folder, cpu=cpu, **options)

    def packed(self, feeds):
        tensors = {}
        for info in self.model.inputs:
            x = np.asarray(feeds[info.name], info.dtype)
            kind = {"f": "Float", "i": "Int"}.get(x.dtype.kind, "Uint") if x.dtype != np.float16 else "Uint"
            array = f"{'Big' * (x.itemsize == 8 and kind != 'Float')}{kind}{8 * x.itemsize}Array"
            tensors[info.name] = {"array": array, "hex": x.tobytes().hex(), "shape": x.shape}
        return tensors

    def calls(self, *calls, **options):
        """For each that is not "reset", the outputs or the error's text."""
        (self.folder / "calls.json").write_text(json.dumps({"calls": calls, "options": options}))
        done = subprocess.run(["node", HERE / "web_caller.mjs"], cwd=self.folder, capture_output=True, timeout=600)
        if done.returncode:
            raise RuntimeError(done.stderr.decode())
        printed = json.loads(done.stdout)
        self.relaxed, types = printed["relaxed"], {info["name"]: named(info["type"]) for info in printed["outputs"]}

        def unpacked(tensors):
            return {k: np.frombuffer(bytes.fromhex(x["hex"]), types[k]).reshape(x["shape"]) for k, x in tensors.items()}

        return [result if isinstance(result, str) else unpacked(result) for result in printed["results"]]

    def run(self, feeds):
        (result,) = self.calls(self.packed(feeds))
        assert not isinstance(result, str), result
        return result
