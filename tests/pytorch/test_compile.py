"""torch.compile with Strida as its back end, against eager PyTorch."""

import copy
import gc
import pkgutil
import sys
import tomllib
import weakref
from pathlib import Path

import numpy as np
import pytest

import strida
from strida.runtime.compiled import Compiled

torch = pytest.importorskip("torch")
F, nn, assert_close = torch.nn.functional, torch.nn, torch.testing.assert_close

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]


@pytest.fixture
def runs(monkeypatch):
    """The model, inputs and outputs of each run."""
    seen, run = [], strida.Model.run

    def recording(model, inputs):
        seen.append((model, inputs, run(model, inputs)))
        return seen[-1][2]

    monkeypatch.setattr(strida.Model, "run", recording)
    return seen


def test_the_entry_point_names_the_back_end():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    backend = pkgutil.resolve_name(project["entry-points"]["torch_dynamo_backends"]["strida"])
    assert_close(torch.compile(torch.neg, backend=backend)(torch.ones(2)), -torch.ones(2))


@pytest.mark.parametrize("device", DEVICES)
def test_open_sizes_share_one_model_and_no_tensor_is_copied(compiled, runs, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.LeakyReLU(0.2)).eval().to(device)
    fast = compiled(module, dynamic=True, fullgraph=True)
    for batch, height in ((2, 5), (6, 7)):
        x = torch.randn(batch, 3, height, 8, device=device).contiguous(memory_format=torch.channels_last)
        y = fast(x)
        assert_close(y, module(x), check_stride=True)
        _, inputs, outputs = runs[-1]
        lent = [torch.from_dlpack(each).data_ptr() for each in (*inputs.values(), *outputs.values())]
        assert x.data_ptr() in lent and y.data_ptr() in lent
    assert runs[0][0] is runs[1][0]
    with pytest.raises(strida.UnsupportedError, match="for inference"):
        y.sum().backward()


CHANGES = {
    "in place": lambda layer: layer.weight.mul_(2),
    "one element through data": lambda layer: layer.weight.data[1, 2].add_(1),
    "through numpy": lambda layer: layer.weight.detach().numpy().fill(3) if layer.weight.is_cpu else None,
    "other memory": lambda layer: setattr(layer.weight, "data", layer.weight.data + 1),
    "another parameter": lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight + 1)),
}


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_changed_weights_are_never_stale(compiled, device):
    x, fast = torch.randn(2, 4, device=device), compiled(lambda layer, x: layer(x))
    for name, change in CHANGES.items():
        layer = nn.Linear(4, 3, device=device)  # all of them meet the same graph
        for _ in range(4 if "one element" in name else 2):
            assert_close(fast(layer, x), layer(x), msg=name)
            assert_close(fast(layer, x[:1]), layer(x[:1]), msg=name)  # a second graph on the same weights
            change(layer)


@torch.no_grad()
def test_weights_that_numpy_holds_are_compared_unless_frozen(compiled, runs):
    x, layer, array = torch.ones(1, 4), nn.Linear(4, 3), np.ones((3, 4), np.float32)
    layer.weight, bias = nn.Parameter(torch.from_numpy(array)), layer.bias.numpy()
    fast, frozen = compiled(layer), compiled(layer, options={"frozen": True})
    for each in (fast, frozen, fast):
        assert_close(each(x), layer(x))
    assert runs[0][0] is runs[2][0]
    array[0, 0], bias[1] = 5, 7
    assert layer.weight[0, 0] == 5 and layer.bias[1] == 7
    assert_close(fast(x), layer(x))
    frozen(x)
    assert runs[-1][0] is runs[1][0]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists its mappings")
def test_weights_of_a_mapped_checkpoint_are_watched_without_being_read(compiled, tmp_path, monkeypatch):
    layer, x = nn.Linear(4, 3), torch.ones(1, 4)
    torch.save({"weight": torch.randn(5, 4).T[1:, 1:]}, tmp_path / "weights.pt")
    layer.load_state_dict(torch.load(tmp_path / "weights.pt", mmap=True), strict=False, assign=True)
    layer.bias.detach().numpy().sum()
    monkeypatch.setattr("strida.torch_backend.weights.Weight.is_as_copied", None)
    fast, before = compiled(layer), layer(x).detach()
    with torch.inference_mode():
        for _ in range(2):
            assert_close(fast(x), before)
        layer.weight.data += 1
        assert_close(fast(x), before + 4)
    layer(x).sum().backward()  # they are still ordinary parameters


def test_a_module_that_is_gone_frees_its_model(compiled, runs):
    fast, layers = compiled(lambda layer, x: layer(x)), [nn.Linear(4, 3), nn.Linear(4, 3)]
    for number in range(2):
        fast(layers[number], torch.ones(1, 4))
    model = weakref.ref(runs.pop()[0])
    layers.pop()
    gc.collect()
    assert model() is None


def test_the_disk_cache_goes_by_the_weights(compiled, runs, monkeypatch, tmp_path):
    monkeypatch.setenv("STRIDA_CACHE", str(tmp_path))
    monkeypatch.setenv("STRIDA_CACHE_LIMIT", str(10**8))
    first, other, x = nn.Linear(4, 3), nn.Linear(4, 3), torch.randn(2, 4)
    for layer in (first, other):
        assert_close(compiled(layer)(x), layer(x))
    torch.compiler.reset()
    monkeypatch.setattr(Compiled, "_executor", None)  # nothing can be compiled now
    assert_close(compiled(copy.deepcopy(first))(x), first(x))


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3)
        self.register_buffer("cache", torch.zeros(4, 3))

    def forward(self, x, place):
        self.cache[place] = self.norm(x)[0]
        window, doubled = x[1:], x * 2
        with torch.no_grad():
            torch._dynamo.graph_break()
        window.add_(1)
        return self.cache.sum(0), doubled, doubled.T[1:], x.shape[0] + 1, window


@pytest.mark.parametrize("device", DEVICES)
def test_writes_and_views_reach_across_graph_breaks(compiled, device):
    eager = Running().to(device).requires_grad_(False)
    fast = compiled(module := copy.deepcopy(eager))
    for rows in (2, 3, 4):
        x, place = torch.randn(rows, 3, device=device), torch.tensor([rows - 1], device=device)
        got, want = fast(mine := x.clone(), place), eager(x, place)
        for results in (got, want):
            results[2].zero_(), results[4].neg_()
        assert_close((got, mine, module.state_dict()), (want, x, eager.state_dict()), atol=1e-4, rtol=1e-4)
        assert torch.is_grad_enabled()


@pytest.mark.parametrize("device", DEVICES)
def test_control_flow_numbers_and_other_types(compiled, device):
    def function(x, scale, count, turns):
        y = torch.cond(x.sum() > 0, lambda x: x * scale, torch.cos, (x,))
        _, y = torch.while_loop(lambda n, y: n < 3, lambda n, y: (n + 1, y + x), (x.new_zeros(()), y))
        with torch.autocast(device, torch.bfloat16):
            product = x.round() @ x.round().T
        return F.softshrink(y)[:count], product, torch.view_as_complex(x) * turns

    fast = compiled(function, fullgraph=True)
    with torch.inference_mode():
        for rows, scale, sign in ((4, 0.5, 1), (5, 1.5, -1), (6, 2.5, 1)):
            args = torch.rand(rows, 2, device=device) * sign, scale, rows - 2, torch.tensor([1j], device=device)
            assert_close(fast(*args), function(*args))


def test_a_gpu_multiplies_in_16_bits_only_if_pytorch_would_throughout():
    from strida.torch_backend.tracing import in_aten, precision_of

    def noting(module, examples):
        chosen.append(precision_of(in_aten(module)))
        return module

    chosen, x = [], torch.eye(2)
    with torch.autocast("cpu", torch.bfloat16):
        torch.compile(lambda x: F.linear(x, x).float().sin(), backend=noting)(x)
    for function in (lambda x: x.half() @ x.half(), lambda x: x @ x + x.half() @ x.half(), lambda x: x.half() + 1):
        torch.compile(function, backend=noting)(x)
    assert chosen == ["bf16", "fp16", "fp32", "fp32"]


def test_errors_name_their_cause(compiled):
    with pytest.raises(Exception, match=r"does not support: aten\.linalg_eigvalsh.*, aten\.linalg_qr"):
        compiled(lambda x: torch.linalg.qr(x).R + torch.linalg.eigvalsh(x))(torch.eye(2))
    with pytest.raises(Exception, match="has no option 'thread'"):
        compiled(torch.neg, options={"thread": 1})(torch.eye(2))


def test_vmap_is_carried_out(compiled):
    def function(x, y):
        return torch.vmap(lambda row, scale: (row * scale).cumsum(0) + row @ row, (1, 0))(x, y)

    x, y = torch.randn(4, 3), torch.randn(3)
    assert_close(compiled(function, fullgraph=True)(x, y), function(x, y))
