"""What an export needs of each system, and how it fares on a processor that is too old."""

import re
import subprocess

import numpy as np
import pytest

import strida
from strida import expr as E
from strida.tools import export
from tests.support import assert_same, random
from tests.tools.export_support import Firmware, Program, require, toolchain

WEIGHTS = random(64, 48)
FEEDS = {"x": random(300, 64)}


@pytest.fixture(scope="module")
def model():
    return strida.build({"y": E.relu(E.input("x", ("n", 64)) @ WEIGHTS)})


def symbols(path):
    """Those that it defines for others, and those that it needs."""
    require("llvm-nm")
    lines = [line.split()[-2:] for line in subprocess.check_output(["llvm-nm", "-g", path], text=True).splitlines()]
    return {name for kind, name in lines if kind != "U"}, {name for kind, name in lines if kind == "U"}


FUNCTIONS = {f"model_{name}" for name in ("measure", "run", "reset", "pool_start", "pool_stop")}
THREADS = "create", "join", "mutex_init", "mutex_destroy", "mutex_lock", "mutex_unlock"
THREADS += "cond_init", "cond_destroy", "cond_wait", "cond_broadcast"
# Bionic has had each since API 18 or before, and Apple's libSystem since macOS 10.12.
POSIX = {"clock_gettime", "sched_yield", "memcpy", *(f"pthread_{name}" for name in THREADS)}


@pytest.mark.parametrize(
    ("target", "cpu", "prefix", "others"),
    [
        ("aarch64-linux-android24", "neon-i8mm", "", {"getauxval"}),
        ("armv7a-linux-androideabi24", None, "", {"getauxval"}),
        ("x86_64-linux-android24", None, "", set()),
        ("arm64-apple-macos13", "neon-dot", "_", {"sysctlbyname", "__chkstk_darwin"}),
        ("x86_64-apple-macos13", None, "_", {"__chkstk_darwin"}),
    ],
)
def test_objects_need_only_old_functions(model, target, cpu, prefix, others, tmp_path):
    export(model, tmp_path, target=target, cpu=cpu)
    defined, needed = symbols(tmp_path / "model.o")
    assert defined == {prefix + name for name in FUNCTIONS}
    assert {name for name in needed if not name.startswith("__aeabi_")} <= {prefix + name for name in POSIX | others}


def test_an_object_for_microsofts_linker(model, tmp_path):
    assert export(model, tmp_path, target="x86_64-windows-msvc").target == "x86_64-unknown-windows-msvc"
    defined, needed = symbols(tmp_path / "model.obj")
    assert {name for name in defined if not re.match("__(real|[xyz]mm)@|@feat", name)} == FUNCTIONS
    assert not any(name.startswith(("pthread", "clock")) for name in needed) and "CreateThread" in needed


def test_firmware_needs_no_heap_threads_or_system(model, tmp_path):
    export(model, tmp_path, cpu="cortex-m4")
    defined, needed = symbols(tmp_path / "model.o")
    assert defined == {"model_measure", "model_run", "model_reset", "model_weights"}
    assert all(name.startswith("__aeabi_") for name in needed)


@pytest.mark.parametrize(
    ("cpu", "older"),
    [
        ("avx2", "Nehalem"),
        ("avx2", "Haswell,-xsave"),
        ("avx512", "Haswell"),
        ("neon-dot", "cortex-a72"),
        ("neon-i8mm", "cortex-a76"),
        ("armv7", "cortex-a9"),
    ],
)
def test_an_older_processor_gets_an_error_code(model, cpu, older, tmp_path):
    compiler, emulator = toolchain(cpu, older)
    export(model, tmp_path, cpu=cpu)
    subprocess.run([compiler, "model_example.c", "model.o", "-lm", "-pthread"], cwd=tmp_path, check=True)
    done = subprocess.run([*emulator, "./a.out"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "this processor lacks instructions" in done.stderr


def test_firmware_whose_fpu_is_off_or_absent_gets_an_error_code(model, tmp_path):
    firmware = Firmware(model, tmp_path, "cortex-m4", flags=["-DWITHOUT_FPU"], examples=[FEEDS])
    assert firmware.status(FEEDS) == -2
    firmware.board = Firmware.BOARDS["cortex-m3"]
    assert firmware.status(FEEDS) == -2


@pytest.mark.parametrize("cpu", ["windows", "armv7"])
def test_threads_share_runs_one_after_another(model, cpu, tmp_path):
    results = Program(model, tmp_path, cpu).run(FEEDS, "-t", "3", "-r", "20")
    assert_same(results["y"], np.maximum(FEEDS["x"] @ WEIGHTS, 0))


def test_a_quantised_network_fits_in_a_small_ram(tmp_path):
    x = E.input("x", (1, 1, 24, 10))
    y = E.relu(E.conv(x, random(16, 1, 3, 3), padding=1))
    y = E.relu(E.conv(E.conv(y, random(16, 1, 3, 3, seed=1), padding=1, groups=16), random(16, 16, 1, 1)))
    strida.build({"y": y.mean(axis=(2, 3)) @ random(16, 4)}).save(tmp_path / "float.onnx")
    samples = [{"x": random(1, 1, 24, 10, seed=seed)} for seed in range(4)]
    strida.tools.quantize(tmp_path / "float.onnx", tmp_path / "int8.onnx", calibration=samples, mixed=False)
    quantised = strida.load(tmp_path / "int8.onnx")
    firmware = Firmware(quantised, tmp_path, "cortex-m4", ram=48 << 10)
    assert_same(firmware.run(samples[0])["y"], want := quantised(**samples[0]), atol=0.01 * np.abs(want).max())
    assert firmware.static_bytes + firmware.stack_bytes < 48 << 10


def test_cmake_builds_every_model_in_the_folder(model, tmp_path):
    toolchain("native"), require("cmake", "make")
    for name in "first", "second":
        assert not export(model, tmp_path, name=name).notes
    for arguments in ["-B", "build"], ["--build", "build"]:
        subprocess.run(["cmake", *arguments], cwd=tmp_path, check=True)
    for name in "first", "second":
        assert "y: float32 [1, 48]" in subprocess.check_output([f"build/{name}_example"], cwd=tmp_path, text=True)


def test_a_projects_own_cmake_file_is_left_alone(model, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text("project(mine)")
    (note,) = export(model, tmp_path).notes
    assert "include(model.strida.cmake)" in note and (tmp_path / "CMakeLists.txt").read_text() == "project(mine)"


def test_the_header_gives_the_workspace_that_measure_does(model, tmp_path):
    program = Program(model, tmp_path, examples=[FEEDS])
    measured = re.search(r"with (\d+) bytes of workspace", program.start(FEEDS).stdout)[1]
    assert f"MODEL_WORKSPACE_BYTES ((size_t){measured})" in (tmp_path / "model.h").read_text()
