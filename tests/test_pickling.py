import copy
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import strida
from strida import expr as E
from tests.support import assert_same, random


def layer(**options):
    x = E.input("x", ("batch", 4))
    return strida.build({"y": E.relu((x @ random(4, 3)).named("product"))}, **options)


def shipped(model):
    return pickle.loads(pickle.dumps(model))


def test_a_pickle_outlives_the_file(tmp_path):
    layer().save(path := tmp_path / "model.onnx")
    model = strida.load(path, outputs=["product"])
    data = pickle.dumps(model)
    path.unlink()
    twin = pickle.loads(data)
    assert (twin.inputs, twin.outputs) == (model.inputs, model.outputs)
    assert_same(twin(random(2, 4)), random(2, 4) @ random(4, 3))


@pytest.mark.parametrize("duplicate", [shipped, copy.deepcopy])
def test_state_travels_and_resets_to_its_first_value(duplicate):
    total = E.parameter(1.0, name="total")
    model = strida.build({"before": total}, updates={total: total + E.input("x", ())})
    model(4)
    twin = duplicate(model.clone())
    assert [twin(2), twin(0), model(0)] == [5, 7, 5]
    twin.reset_state()
    assert twin(0) == 1


def test_options_travel():
    twin = shipped(shipped(layer(runtime=strida.Runtime("reference"))))
    twin(random(2, 4))
    assert twin.last_run.kernels_compiled == 0
    with pytest.raises(strida.LimitError):
        shipped(layer(memory_limit=1000))(np.zeros((10_000, 4)))


def test_weights_travel_out_of_band_and_read_only():
    buffers = []
    data = pickle.dumps(layer(), protocol=5, buffer_callback=buffers.append)
    twin = pickle.loads(data, buffers=[bytes(buffer) for buffer in buffers])
    assert buffers
    assert_same(twin(random(2, 4)), np.maximum(random(2, 4) @ random(4, 3), 0))


def test_a_worker_process_runs_the_model():
    model, x = layer(threads=1), random(2, 4)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_same(pool.submit(model, x).result(), model(x))
