"""What differs between operating systems and processors. It needs no oracle, and is quick enough to emulate."""

import ctypes
import sys
import threading
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import strida
from strida import expr as E
from strida import system
from strida.codegen.cpu import processors
from strida.formats import files
from strida.runtime import cache
from strida.runtime.model import session_of
from tests.support import assert_same, parse, random


@pytest.fixture
def cached(tmp_path, monkeypatch):
    monkeypatch.setenv("STRIDA_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("STRIDA_CACHE_LIMIT")


def layers(seed=0, **options):
    y = E.relu(E.conv(E.input("x", ("n", 16, 20, 20)), random(24, 16, 3, 3, seed=seed) / 12, padding=1))
    return strida.build({"y": E.softmax(E.sin(y.mean(axis=(2, 3))) @ random(24, 10))}, **options)


def test_threads_agree_with_the_reference_from_a_cold_and_a_warm_cache(tmp_path, cached):
    layers().save(path := tmp_path / "Modèle à moi.onnx")
    x = random(3, 16, 20, 20)
    want = layers(device="reference")(x)
    for is_cold in True, False:
        model = strida.load(path, threads=2)
        assert_same(model(x), want)
        assert session_of(model).compiled.is_read == is_cold
    cache.clear()  # while its files are mapped
    assert_same(model(x), want)


def test_a_mapped_model_can_be_saved_over(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_LARGEST_READ", 0)
    layers(1).save(path := tmp_path / "model.onnx")
    x, old = random(1, 16, 20, 20), strida.load(path, device="reference")
    layers(2).save(path)
    assert_same(strida.load(path, device="reference")(x), layers(2, device="reference")(x))
    assert_same(old(x), layers(1, device="reference")(x))


def test_a_lock_keeps_others_out_until_it_ends(tmp_path):
    with (tmp_path / "lock").open("ab") as first, (tmp_path / "lock").open("ab") as second:
        assert system.try_to_lock(first) and not system.try_to_lock(second)
        system.unlock(first)
        assert system.try_to_lock(second)


def test_an_endless_run_is_stopped():
    x = E.input("x", ())
    (y,) = E.while_loop(lambda y: y >= 0, lambda y: y * y, x)
    model = strida.build({"y": y})
    with pytest.raises(strida.Stopped):
        model.run({"x": 1.0}, timeout=0.2)
    threading.Timer(0.1, (stop := threading.Event()).set).start()
    with pytest.raises(strida.Stopped):
        model.run({"x": 1.0}, stop=stop)
    assert model(-2.0) == -2


def test_products_of_bytes_are_exact():
    rng = np.random.default_rng(0)
    x, w = rng.integers(0, 256, (13, 72), np.uint8), rng.integers(-128, 128, (72, 21), np.int8)
    model = strida.load(parse("g (uint8[n, 72] x) => (y) { y = MatMulInteger(x, w) }", w=w))
    assert_same(model(x), x.astype(np.int32) @ w)


def test_wide_integers_use_no_extension_that_is_only_implied():
    i = E.input("i", ("n",), "int64")
    assert_same(strida.build({"y": i * i})(np.arange(40)), np.arange(40) ** 2)


def test_fp16_is_used_or_its_absence_is_told():
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        model = layers(precision="fp16")
    x, has_it = random(2, 16, 20, 20), "fullfp16" in processors.native_target().features
    gap = np.abs(model(x) - layers(device="reference")(x)).max()
    assert ["no fp16 arithmetic" in str(each.message) for each in heard] == [True] * (not has_it)
    assert 1e-6 < gap < 5e-3 if has_it else gap < 1e-5


def test_the_machine_is_plausible():
    assert 1 <= system.available_cores() <= 4096 and 1 << 27 < system.available_memory() < 1 << 48
    assert 1 << 16 <= processors.native_target().cache_bytes <= 1 << 26


@pytest.fixture
def apple_silicon(monkeypatch):
    """A C library that answers as that of an M1 Pro is documented to."""
    settings = {"hw.perflevel0.physicalcpu": 8, "hw.perflevel0.l2cachesize": 12 << 20, "hw.perflevel0.cpusperl2": 4}
    settings |= {f"hw.optional.arm.FEAT_{name}": int(name != "I8MM") for name in ("LSE", "FP16", "DotProd", "I8MM")}

    def sysctlbyname(name, value, size, *_):
        if name.decode() in settings:
            ctypes.memmove(value, settings[name.decode()].to_bytes(4, sys.byteorder), 4)

    monkeypatch.setattr(system, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(ctypes, "CDLL", lambda name: SimpleNamespace(sysctlbyname=sysctlbyname))
    monkeypatch.setattr(processors.llvm, "get_process_triple", lambda: "arm64-apple-darwin24.0.0")


def test_apple_silicon_gets_its_performance_cores_cache_and_features(apple_silicon):
    target = processors._host.__wrapped__()
    assert (system.available_cores(), target.cache_bytes, target.system) == (8, 3 << 20, "apple")
    assert target.features == {"neon", "lse", "fullfp16", "dotprod"} and target.integer_dot == "sdot"
