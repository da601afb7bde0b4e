"""Serves models over HTTP: OpenAI's interface for language models and encoders, and the Open Inference Protocol.

The public interface is the names in `__all__`. The modules of this package may change between releases.
"""

from importlib.util import find_spec

from strida.errors import UnsupportedError, how_to_install

if not all(map(find_spec, ("starlette", "prometheus_client"))):
    raise UnsupportedError(f"serving needs Starlette and Prometheus' client; {how_to_install('serve')}")

from strida.serve.application import Server
from strida.serve.limits import Limits

__all__ = ["Limits", "Server"]
