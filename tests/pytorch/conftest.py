import pytest


@pytest.fixture
def compiled():
    """`torch.compile` with Strida, whether or not the package and its entry point are installed."""
    import torch

    from strida.torch_backend import compile_graph

    yield lambda module, **options: torch.compile(module, backend=compile_graph, **options)
    torch.compiler.reset()
