import json
from html.parser import HTMLParser

import numpy as np
import onnx
import pytest

import strida
from strida import expr as E
from strida.tools import bench, profile
from tests.support import DEVICES, parse, random

RESIDUAL = parse(
    "g (float[n, 16] x) => (float[n, 16] y) { a = MatMul(x, w)  b = Relu(a)  c = MatMul(b, w)  y = Add(c, b) }",
    w=random(16, 16),
)


def counter():
    count = E.parameter(np.float32(0), name="count")
    (n,) = E.while_loop(lambda v: v < 3, lambda v: (E.cond(v < 1, lambda: v + 2, lambda: v + 1),), (count,))
    return strida.build({"n": n}, updates={count: count + 1}, threads=1)


@pytest.mark.parametrize("device", DEVICES)
def test_steps_account_for_the_whole_run(device):
    model, feeds = strida.load(RESIDUAL, device=device, threads=1), {"x": random(4, 16)}
    found = profile(model, feeds, runs=2)
    model.run(feeds)
    assert sum(step.flops for step in found.steps) == model.last_run.flops
    assert {node for step in found.steps for node in step.nodes} == {'MatMul "a"', 'Relu "b"', 'MatMul "c"', 'Add "y"'}
    assert all(step.seconds > 0 and step.bytes_moved > 0 and step.calls == 1 for step in found.steps)
    assert found.steps[0].feeders == () and found.steps[1].feeders == (0,)
    assert [event.live_bytes for event in found.timeline[:2]] == [4 * 16 * 4, 2 * 4 * 16 * 4]


def test_a_long_kernel_counts_once():
    model = strida.load(parse("g (float[512, 512] x) => (float[512, 512] y) { y = MatMul(x, x) }"), threads=1)
    assert {step.calls for step in profile(model, runs=1).steps} == {1}


def test_host_steps_are_shown():
    text = "g (float[4] x) => (float[4] y) { s = SequenceConstruct(x)  y = ConcatFromSequence<axis = 0>(s) }"
    steps = profile(strida.load(parse(text), threads=1), runs=2).steps
    assert next(step.nodes for step in steps if step.kernel == "host") == ('SequenceConstruct "s"',)


def test_the_trace_nests_calls(tmp_path):
    profile(counter(), runs=1).save_trace(tmp_path / "trace.json")
    events = [event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]

    def callers(event):
        around = (e for e in events if e["ts"] < event["ts"] and event["ts"] + event["dur"] < e["ts"] + e["dur"])
        return [outer["name"].split()[-1] for outer in around]

    additions = [event for event in events if event["name"].startswith("Add")]
    assert [callers(event) for event in additions if callers(event)] == [
        ["body", "then_branch"],
        ["body", "else_branch"],
    ]


def test_measuring_leaves_the_state_alone():
    model = counter()
    profile(model, runs=1)
    assert bench(model, runs=3).runs == 3
    assert model.state["count"] == 0


def test_names_stay_text_in_the_page(tmp_path):
    name, proto = '</title><script>alert("x")</script><img src=x>', onnx.load_from_string(RESIDUAL)
    proto.graph.node[0].name = name
    profile(strida.load(proto.SerializeToString(), threads=1), runs=1).save_html(tmp_path / "page.html", name)
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert "svg" in tags and not tags & {"script", "img", "link"}
    assert any(f'MatMul "{name}"' in text for text in texts)


def test_a_model_that_computes_nothing_has_a_page(tmp_path):
    model = strida.load(parse("g () => (string[1] y) { y = Identity(w) }", w=np.array(["a"], object)), threads=1)
    profile(model, runs=1).save_html(tmp_path / "page.html")
    assert "0 steps" in (tmp_path / "page.html").read_text(encoding="utf-8")
