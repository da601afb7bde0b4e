import contextlib
import os
import sys

import pytest

from strida.ir.verifier import verify
from strida.runtime.backend import NativeBackend
from strida.runtime.devices import open_gpu
from tests.pocl import quick

# Tests neither read nor fill the user's cache. Those of the cache itself turn it on in a folder of their own.
os.environ["STRIDA_CACHE_LIMIT"] = "0"


class Verifier:
    def rewritten(self, name, roots):
        verify(roots, name)

    def fused(self, steps, missed):
        pass


NativeBackend.listener = Verifier()  # of every pass, on every model that a test compiles

if "opencl" in os.environ.get("STRIDA_TEST_DEVICES", ""):
    quick(open_gpu("opencl"))

# Not every system has a wheel of each of these.
ORACLES = {
    "MNN",
    "_tools",  # MNN's converter
    "skl2onnx",
    "ai_edge_litert",
    "cuda",
    "gguf",
    "onert",
    "onnxruntime",
    "openai",
    "sklearn",
    "torch",
    "tritonclient",
}


def skip_if_an_oracle_is_absent(error):
    if isinstance(error, ModuleNotFoundError) and error.name in ORACLES:
        pytest.skip(f"{error.name} is not installed", allow_module_level=True)


class Module(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            sys.modules.pop(self.nodeid.removesuffix(".py").replace("/", "."), None)  # others may import it
            skip_if_an_oracle_is_absent(error.__cause__)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except ModuleNotFoundError as error:
        skip_if_an_oracle_is_absent(error)
        raise


pytest_runtest_setup = pytest_runtest_call


@pytest.fixture
def symbolic_links(tmp_path_factory):
    """Windows lets only some users make them."""
    link = tmp_path_factory.mktemp("links") / "link"
    with contextlib.suppress(OSError):
        link.symlink_to("target")
    if not link.is_symlink():
        pytest.skip("this user cannot make symbolic links")
