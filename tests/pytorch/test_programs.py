"""strida.load of exported programs and of .pt2 files."""

import io
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import strida
from strida import tools
from tests.support import assert_same
from tests.tools.export_support import Program

torch = pytest.importorskip("torch")
nn, Dim = torch.nn, torch.export.Dim


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64)
        self.register_buffer("total", torch.zeros(64))
        self.table = torch.arange(256.0).view(64, 4).T[1:] / 256  # a constant with strides and an offset

    def forward(self, x):
        self.total += x.sum(0)
        y = torch.cond(self.total.sum() > 0, torch.sin, torch.cos, (self.layer(x),))
        _, y = torch.while_loop(lambda n, y: n < 2, lambda n, y: (n + 1, y + self.table[0]), (torch.tensor(0), y))
        return y + self.total


@pytest.fixture(scope="module")
def exported():
    torch.manual_seed(0)
    module = Accumulator().requires_grad_(False)
    program = torch.export.export(module, (torch.zeros(3, 64),), dynamic_shapes=[{0: Dim("batch", max=8)}])
    torch.export.save(program, file := io.BytesIO())
    inputs = [torch.rand(2, 64), -3 * torch.rand(5, 64)]
    sources = {"file": file.getvalue(), "functional": program.run_decompositions({})}
    models = {name: strida.load(source) for name, source in (sources | {"program": program}).items()}
    return file.getvalue(), models, [(x.numpy(), module(x).numpy()) for x in inputs]


def check(model, calls):
    for x, y in calls:
        assert_same(model(x), y)


@pytest.mark.parametrize("source", ["file", "program", "functional"])
def test_buffers_become_state_and_control_flow_is_compiled(exported, source):
    _, models, calls = exported
    check(model := models[source].clone(), calls)
    assert model.last_run.host_steps == 0
    assert_same(model.state["total"], sum(x.sum(0) for x, _ in calls))


def test_the_model_saves_quantises_and_exports(exported, tmp_path):
    import onnx

    _, models, calls = exported
    onnx.checker.check_model(data := models["file"].to_bytes(), full_check=True)
    check(strida.load(data), calls)
    tools.quantize(exported[0], small := tmp_path / "small.onnx")
    assert small.stat().st_size < len(data) / 2
    assert_same(strida.load(small)(calls[0][0]), calls[0][1], atol=0.02)
    program = Program(models["file"], tmp_path, sizes=[{models["file"].inputs[0].shape[0]: 2}])
    assert_same(program.run({"x": calls[0][0]})["output"], calls[0][1])


def test_sizes_that_the_program_was_not_exported_for_are_refused(exported):
    data, models, _ = exported
    with pytest.raises(strida.InputError, match="exported for at most 8 along axis 0"):
        models["file"].clone()(np.zeros((9, 64), np.float32))
    with pytest.raises(strida.InputError, match="exported for 64 along axis 1 of 'x'"):
        strida.load(data, shapes={"x": ["batch", "width"]})


class BySize(nn.Module):
    def forward(self, batch):
        rows, columns = batch["x"].shape
        return batch["x"][: int(rows / 4)] * (2 if columns % 3 == 0 and max(rows, columns) != 9 else 3)


def test_what_tracing_assumed_about_sizes_is_checked():
    program = torch.export.export(BySize(), ({"x": torch.ones(7, 6)},), dynamic_shapes=[{"x": [Dim.AUTO] * 2}])
    torch.export.save(program, file := io.BytesIO())
    for source in (program, file.getvalue()):
        model, x = strida.load(source, device="reference"), torch.randn(5, 3)
        assert_same(model(x.numpy()), BySize()({"x": x}).numpy())
        for shape, condition in (((8, 6), "/ 4"), ((7, 5), "% 3"), ((7, 9), "!= 9")):
            with pytest.raises(strida.InputError, match=f"exported for .*{condition}"):
                model(np.ones(shape, np.float32))


def test_a_file_is_read_without_pytorch_and_without_pickle(exported, tmp_path):
    (tmp_path / "model.pt2").write_bytes(exported[0])
    code = """if True:
        import sys
        sys.modules["torch"] = None
        sys.addaudithook(lambda event, _: event == "pickle.find_class" and sys.exit("unpickled"))
        import strida
        print(strida.load(sys.argv[1]).state["total"].shape)
    """
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path / "model.pt2"], text=True, env=os.environ)
    assert printed.strip() == "(64,)"


def rewritten(data, ending, change):
    with (
        zipfile.ZipFile(io.BytesIO(data)) as old,
        zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name.endswith(ending) else old.read(name))
    return file.getvalue()


def test_pickled_damaged_and_unknown_parts_are_refused(exported):
    def renamed(text):
        return text.replace(b"aten.sin.", b"aten.first.").replace(b"aten.linear.", b"other.second.")

    data = exported[0]
    with pytest.raises(strida.UnsupportedError, match="runs no pickled code"):
        strida.load(
            rewritten(data, "weights_config.json", lambda text: text.replace(b'pickle": false', b'pickle": true'))
        )
    with pytest.raises(strida.UnsupportedError, match=r"support: aten\.first\.default, other\.second\.default$"):
        strida.load(rewritten(data, "model.json", renamed))
    for damaged in (data[:-100], rewritten(data, "weight_0", lambda content: content[:-4])):
        with pytest.raises(strida.ModelError, match="truncated or damaged"):
            strida.load(damaged)


def test_a_module_is_shown_the_line_to_write():
    with pytest.raises(strida.InputError, match=r"Accumulator is a .* strida\.load\(torch\.export\.export\(module"):
        strida.load(Accumulator())
