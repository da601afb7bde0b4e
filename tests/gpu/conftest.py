import os

import pytest

import strida
from strida.runtime.devices import GPUS, open_gpu
from tests.pocl import quick

# A GPU that was asked for by name has to be there.
_REQUIRED = [name for name in os.environ.get("STRIDA_TEST_DEVICES", "").split(",") if name in GPUS]


@pytest.fixture(params=_REQUIRED or GPUS)
def gpu(request):
    try:
        return quick(open_gpu(request.param))
    except strida.DeviceError as error:
        if _REQUIRED:
            raise
        pytest.skip(str(error))
