import os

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
