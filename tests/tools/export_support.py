"""Links exported models into C programs and runs them, under QEMU if they are for another architecture."""

import platform
import re
import shutil
import subprocess

import numpy as np
import pytest

from strida.codegen.cpu.target import PRESETS, native_target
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
