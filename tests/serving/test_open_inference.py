"""The Open Inference Protocol, through Triton's own client; and the command."""

import random
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import strida
from strida import expr as E
from strida.runtime.model import Model
from strida.serve import Limits, Server
from tests.serving.support import ask, damaged, listening, send, wait_until
from tests.support import parse
from tests.support import random as normal

TABLE = normal(10, 3)
REQUEST = {"id": "a", "inputs": [{"name": "ids", "datatype": "INT64", "shape": [1, 2], "data": [3, 4]}]}


def lookup():
    rows = E.const(TABLE)[E.input("ids", ("batch", "length"), "int64")]
    return strida.build({"sum": rows.sum(1), "half": rows.astype("float16")})


@pytest.fixture(scope="module")
def address():
    total = E.parameter([0.0])
    counter = strida.build({"total": (new := total + E.input("x", (1,)))}, {total: new})
    joiner = strida.load(parse("g (string[n] x) => (string[n] y) { y = StringConcat(x, x) }"))
    models = {"lookup": lookup(), "counter": counter, "joiner": joiner}
    server = Server(models, batch=["lookup"], sizes={"length": range(1, 9)}, limits=Limits(sequences=2))
    with listening(server.prepare()) as opened:
        yield opened


def infer(address, model, is_binary=True, options=None, **arrays):
    inputs = [triton.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)) for name, x in arrays.items()]
    for each, x in zip(inputs, arrays.values(), strict=True):
        each.set_data_from_numpy(x, is_binary)
    with triton.InferenceServerClient(address) as client:
        names = [output["name"] for output in client.get_model_metadata(model)["outputs"]]
        result = client.infer(
            model, inputs, outputs=[triton.InferRequestedOutput(x, is_binary) for x in names], **options or {}
        )
    return [result.as_numpy(name) for name in names]


def test_health_and_metadata(address):
    with triton.InferenceServerClient(address) as client:
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("lookup", "1")
        assert not client.is_model_ready("other")
        assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
        assert client.get_model_metadata("lookup")["inputs"] == [
            {"name": "ids", "datatype": "INT64", "shape": [-1, -1]}
        ]


@pytest.mark.parametrize("is_binary", [True, False])
def test_tensors_and_strings(address, is_binary):
    ids = np.array([[1, 2, 3], [9, 0, 0]])
    sums, halves = infer(address, "lookup", is_binary, ids=ids)
    np.testing.assert_allclose(sums, TABLE[ids].sum(1), atol=1e-6)
    np.testing.assert_array_equal(halves, TABLE[ids].astype("float16"))
    (joined,) = infer(address, "joiner", is_binary, x=np.array(["é", ""], object))
    assert list(joined) == (["éé".encode(), b""] if is_binary else ["éé", ""])
    with pytest.raises(InferenceServerException, match="length is 9, and this server takes 1 to 8"):
        infer(address, "lookup", is_binary, ids=np.zeros((1, 9), int))


def test_each_sequence_has_its_own_state(address):
    def add(sequence, x, **flags):
        return infer(address, "counter", options={"sequence_id": sequence, **flags}, x=np.array([x], "f4"))[0].item()

    assert [add(1, 1, sequence_start=True), add("b", 10, sequence_start=True), add(1, 2)] == [1, 10, 3]
    with pytest.raises(InferenceServerException, match=r"503.*2 sequences"):
        add(3, 1, sequence_start=True)
    assert [add("b", 5, sequence_end=True), add(1, 7, sequence_start=True, sequence_end=True)] == [15, 7]
    for sequence, message in ((1, "has ended"), (0, "needs a sequence_id")):
        with pytest.raises(InferenceServerException, match=message):
            add(sequence, 1)


@pytest.mark.parametrize("last", [7, 99])
def test_waiting_requests_are_joined_and_a_bad_one_fails_alone(address, monkeypatch, last):
    gate, runs, run = threading.Event(), [], Model.run

    def gated(model, inputs, **options):
        runs.append(len(inputs["ids"]))
        gate.wait()
        outputs = run(model, inputs, **options)
        assert model.last_run.resize != "replanned"
        return outputs

    def request(number):
        return REQUEST | {"inputs": [REQUEST["inputs"][0] | {"data": [number, 0]}]}

    def is_queued(count):
        return lambda: f'strida_queued_requests{{model="lookup"}} {count}.0' in ask(address, "/metrics")[1]

    monkeypatch.setattr(Model, "run", gated)
    with ThreadPoolExecutor(4) as pool:
        try:
            first = send(address, "/v2/models/lookup/infer", request(1))
            wait_until(lambda: runs)
            answers = [pool.submit(ask, address, "/v2/models/lookup/infer", request(n)) for n in (2, 3, 4, last)]
            wait_until(is_queued(5))
            first.close()
            wait_until(is_queued(4))
        finally:
            gate.set()
        for number, (status, content) in zip((2, 3, 4, last), (each.result() for each in answers), strict=True):
            if number == 99:
                assert status == 400 and "index 99 is out of range" in content["error"]
            else:
                np.testing.assert_allclose(content["outputs"][0]["data"], TABLE[number] + TABLE[0], atol=1e-6)
    assert runs[:2] == [1, 4]
    assert 'strida_request_seconds_count{model="lookup",status="499"}' in ask(address, "/metrics")[1]


def test_no_damaged_request_is_a_failure_of_the_server(address):
    rng, path = random.Random(0), "/v2/models/lookup/infer"
    request = REQUEST | {
        "parameters": {"sequence_id": 0},
        "outputs": [{"name": "sum", "parameters": {"binary_data": False}}],
    }
    answers = [ask(address, path, body if isinstance(body := damaged(request, rng), dict) else "[") for _ in range(400)]
    assert {status for status, _ in answers} == {200, 400}
    for length in ("x", "-1", "5", "²"):
        assert ask(address, path, REQUEST, Inference_Header_Content_Length=length)[0] == 400
    assert ask(address, path, "[" * 100_000)[0] == 400
    assert ask(address, path) == (
        404,
        {"error": "there is no model 'lookup/infer'; this server has 'lookup', 'counter', 'joiner'"},
    )


def test_it_needs_its_key_and_is_ready_only_once_it_has_compiled():
    with listening(server := Server({"m": lookup()}, api_key="secret")) as address:
        path, key = "/v2/models/m/infer", {"Authorization": "Bearer secret"}
        statuses = [ask(address, "/v2/health/live"), ask(address, "/health"), ask(address, path, REQUEST, **key)]
        server.prepare()
        statuses += [ask(address, "/health"), ask(address, path, REQUEST, **key), ask(address, "/metrics")]
        statuses += [ask(address, path, REQUEST, Authorization=given) for given in ("", "Bearer é", "Bearer secre")]
    assert [status for status, _ in statuses] == [200, 503, 503, 200, 200, 401, 401, 401, 401]


@pytest.mark.skipif(sys.platform == "win32", reason="there, terminating a process gives it no notice")
def test_the_command_finishes_what_is_under_way_when_it_is_terminated(tmp_path):
    (trips,) = E.while_loop(lambda n: n < limit, lambda n: n + 1, 0 * (limit := E.input("limit", (), "int64")))
    strida.build({"trips": trips}).save(tmp_path / "slow.onnx")
    command = [sys.executable, "-m", "strida", "serve", tmp_path / "slow.onnx", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = re.search(r"127\.0\.0\.1:\d+", next(line for line in process.stderr if "Ready" in line))[0]
            inputs = [{"name": "limit", "datatype": "INT64", "shape": [], "data": [20_000_000]}]
            with ThreadPoolExecutor() as pool:
                answer = pool.submit(ask, address, "/v2/models/slow/infer", {"inputs": inputs})
                wait_until(lambda: answer.done() or 'model="slow"} 1.0' in ask(address, "/metrics")[1])
                process.send_signal(signal.SIGTERM)
                assert answer.result()[1]["outputs"][0]["data"] == [20_000_000]
            assert process.wait(30) in (0, -signal.SIGTERM)
        finally:
            process.kill()
