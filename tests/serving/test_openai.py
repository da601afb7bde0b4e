"""OpenAI's interface, through OpenAI's own client."""

import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest

import strida
from strida import expr as E
from strida.runtime.model import Model
from strida.serve import Limits, Server
from tests.llm.text_support import END, byte_level, model_with, write_files
from tests.serving.support import ask, damaged, listening, send, wait_until
from tests.support import random as normal

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the client calls plain completions

HELLO = [{"role": "user", "content": "hello"}]
WEATHER = {
    "type": "object",
    "properties": {"unit": {"$ref": "#/$defs/u"}},
    "required": ["unit"],
    "$defs": {"u": {"enum": ["C", "F"]}},
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER | {"additionalProperties": False}}}]
ELSEWHERE = (Path(__file__).parents[1] / "llm/models/llama/config.json").as_uri()  # which no request may open
WORDS, TABLE = ["[UNK]", "the", "cat", "sat", "on", "mat"], normal(6, 8)


def encoder_folder(folder):
    ids, mask = (E.input(name, ("batch", "length"), "int64") for name in ("input_ids", "attention_mask"))
    x = E.const(TABLE)[ids]
    weights = E.softmax(E.where(mask[:, None] > 0, x @ x.swapaxes(1, 2), -1e9))
    (folder / "onnx").mkdir(), (folder / "1_Pooling").mkdir()
    strida.build({"hidden": weights @ x}).save(folder / "onnx/model.onnx")
    words = {"type": "WordLevel", "vocab": {word: n for n, word in enumerate(WORDS)}, "unk_token": "[UNK]"}
    modules = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")]
    write_files(
        folder,
        tokenizer={"version": "1.0", "model": words, "pre_tokenizer": {"type": "WhitespaceSplit"}, "added_tokens": []},
        modules=[{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in modules],
        sentence_bert_config={"max_seq_length": 40},
        **{"1_Pooling/config": {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True}},
    )
    return folder


def embedding(text):
    x = TABLE[[WORDS.index(word) for word in text.split()]]
    weights = np.exp(x @ x.T)
    hidden = weights / weights.sum(1, keepdims=True) @ x
    return (pooled := np.concatenate([hidden[0], hidden.mean(0)])) / np.linalg.norm(pooled)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    model, decoder = model_with(byte_level(), context=600)
    models = {"org/chat": model, "words": encoder_folder(tmp_path_factory.mktemp("encoder"))}
    with listening(Server(models, limits=Limits(queue=4, body_bytes=200_000)).prepare()) as address:
        yield address, model, decoder


@pytest.fixture
def client(served):
    address, _, decoder = served
    with openai.OpenAI(base_url=f"http://{address}/v1", api_key="unused", max_retries=0) as opened:
        yield opened
    decoder.script, decoder.before_step = None, lambda: None


def test_completions_are_what_the_model_generates(served, client):
    _, model, _ = served
    assert [card.id for card in client.models.list()] == ["org/chat", "words"]
    assert client.models.retrieve("org/chat").id == "org/chat"
    options = {"max_tokens": 9, "temperature": 0.8, "seed": 3}
    reply = client.completions.create(model="org/chat", prompt=["the cat", "sat"], n=2, logprobs=2, **options)
    wanted = [model.generate(prompt, **options | {"seed": seed}) for prompt in ("the cat", "sat") for seed in (3, 4)]
    assert [choice.text for choice in reply.choices] == wanted
    own = model.submit("the cat", logprobs=2, **options).result()
    assert reply.choices[0].logprobs.token_logprobs == [token.logprob for token in own.tokens]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        own.prompt_tokens + len(model.encode("sat")),
        36,
    )
    chunks = client.completions.create(model="org/chat", prompt="the cat", stream=True, **options)
    assert "".join(chunk.choices[0].text for chunk in chunks) == wanted[0]


def test_a_chat_streams_stops_and_reuses_its_prefix(served, client):
    _, model, decoder = served
    script = [*model.encode("the 世界 sat on"), END]
    decoder.script = iter(script)
    request = {"model": "org/chat", "messages": HELLO, "stop": "t o", "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**request).choices[0]
    assert (whole.message.content, whole.finish_reason) == ("the 世界 sa", "stop")
    assert bytes(byte for token in whole.logprobs.content for byte in token.bytes).decode().startswith("the 世界 sat")
    decoder.script = iter(script)
    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "the 世界 sa"
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "stop")
    assert (
        last.usage.prompt_tokens_details.cached_tokens == last.usage.prompt_tokens - 1 == len(model.encode(HELLO)) - 1
    )


def test_replies_follow_a_schema_or_a_tool_that_is_required(client):
    request = {"model": "org/chat", "messages": HELLO, "max_tokens": 80}
    wanted = {"type": "json_schema", "json_schema": {"name": "w", "schema": TOOLS[0]["function"]["parameters"]}}
    assert (
        json.loads(client.chat.completions.create(**request, response_format=wanted).choices[0].message.content)["unit"]
        in "CF"
    )
    choice = client.chat.completions.create(**request, tools=TOOLS, tool_choice="required").choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert json.loads(call.function.arguments)["unit"] in "CF"
    turns = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "20"}]
    assert client.chat.completions.create(**request | {"messages": turns}, tools=TOOLS).usage.prompt_tokens > 200


CALL = '{"name": "weather", "arguments": {"unit": "C"}}'


@pytest.mark.parametrize(
    ("written", "words", "count"),
    [
        (f"Wait. <tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>", "Wait. ", 2),
        (f"[{CALL}]", "", 1),
        (CALL.replace("arguments", "parameters"), "", 1),
        ('a < b, and {"name": "other"}', 'a < b, and {"name": "other"}', 0),
    ],
)
def test_calls_are_found_in_what_the_model_writes(served, client, written, words, count):
    _, model, decoder = served
    decoder.script = iter(model.encode(written))
    with client.chat.completions.stream(
        model="org/chat", messages=HELLO, tools=[TOOLS[0] | {"function": TOOLS[0]["function"] | {"strict": True}}]
    ) as stream:
        message = stream.get_final_completion().choices[0].message
    assert (message.content or "") == words
    assert [call.function.arguments for call in message.tool_calls or ()] == ['{"unit": "C"}'] * count


def test_requests_share_steps_and_a_client_that_leaves_stops_only_its_own(served, client):
    (address, model, decoder), gate = served, threading.Event()
    wanted = [model.generate(prompt, max_tokens=30, ignore_eos=True) for prompt in "ab"]
    decoder.before_step, decoder.steps = gate.wait, []
    request = {"model": "org/chat", "max_tokens": 30, "ignore_eos": True}

    def is_queued(count):
        return lambda: f'strida_queued_requests{{model="org/chat"}} {count}.0' in ask(address, "/metrics")[1]

    with ThreadPoolExecutor() as pool:
        try:
            staying = [pool.submit(ask, address, "/v1/completions", request | {"prompt": prompt}) for prompt in "ab"]
            leaving = [
                send(address, "/v1/completions", request | {"prompt": "c", "max_tokens": 500, "stream": x})
                for x in (True, False)
            ]
            wait_until(is_queued(4))
            with pytest.raises(openai.InternalServerError, match=r"503.*already holds 4"):
                client.completions.create(model="org/chat", prompt="d")
            for connection in leaving:
                connection.close()
            wait_until(is_queued(2))
        finally:
            gate.set()
        assert [each.result()[1]["choices"][0]["text"] for each in staying] == wanted
    assert [1, 1] in decoder.steps and len(decoder.steps) < 60


def test_embeddings_have_the_folders_pooling_and_are_batched_by_length(client, monkeypatch):
    shapes, run = [], Model.run

    def watched(model, inputs, **options):
        outputs = run(model, inputs, **options)
        shapes.append((inputs["input_ids"].shape, model.last_run.resize))
        return outputs

    monkeypatch.setattr(Model, "run", watched)
    texts = ["cat", "the cat sat " * 12, "the mat", "on the mat " * 11, "sat on the cat"]
    for form in ("float", openai.omit):
        reply = client.embeddings.create(model="words", input=texts, encoding_format=form)
        np.testing.assert_allclose([each.embedding for each in reply.data], list(map(embedding, texts)), atol=1e-5)
    assert [shape for shape, _ in shapes[:2]] == [(3, 4), (2, 36)] and reply.usage.prompt_tokens == 76
    assert "replanned" not in [resize for _, resize in shapes]
    with pytest.raises(openai.BadRequestError, match="41 tokens, and words takes 40"):
        client.embeddings.create(model="words", input="cat " * 41)


@pytest.mark.parametrize(
    ("changes", "status", "message"),
    [
        ({"model": "../model.onnx"}, 404, "no model"),
        ({"model": "words"}, 400, "/v1/embeddings"),
        ({"messages": [{"role": "user", "content": "😀 x" * 600}], "stream": True}, 400, "context of 600"),
        ({"messages": [{"role": "user", "content": "x" * 30_000}]}, 400, "limit is 19,200"),
        ({"messages": [{"role": "user", "content": "x" * 300_000}]}, 413, "200,000 bytes"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]},
            400,
            "only text",
        ),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"title": "x" * 70_000}}}},
            400,
            "limit",
        ),
        ({"temperature": -1}, 400, "temperature"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"$ref": ELSEWHERE}}}}, 400, "followed"),
    ],
)
def test_refusals_have_openais_form(served, changes, status, message):
    got, content = ask(served[0], "/v1/chat/completions", {"model": "org/chat", "messages": HELLO} | changes)
    assert got == status and message in content["error"]["message"]


def test_no_damaged_request_is_a_failure_of_the_server(served):
    call = {"id": "1", "function": {"name": "weather", "arguments": "{}"}}
    turns = [
        {"role": "system", "content": [{"text": "s"}]},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "1"},
    ]
    common = {"n": 1, "stop": ["x"], "seed": 1, "temperature": 1, "top_k": 3, "logit_bias": {"5": 1}, "stream": True}
    common |= {"response_format": {"type": "json_schema", "json_schema": {"schema": WEATHER}}, "presence_penalty": 1}
    requests = {
        "/v1/completions": common | {"prompt": [[5, 6], "a"], "logprobs": 1},
        "/v1/chat/completions": common | {"messages": turns, "tools": TOOLS, "tool_choice": TOOLS[0], "logprobs": True},
        "/v1/embeddings": {"input": ["cat", [1, 2]], "dimensions": 4, "truncate": True, "encoding_format": "float"},
    }
    rng, statuses = random.Random(0), []
    for path, request in list(requests.items()) * 200:
        body = damaged(request, rng)
        own = {"model": "words" if "embed" in path else "org/chat", "max_tokens": 2}
        status, content = ask(served[0], path, body | own if isinstance(body, dict) else json.dumps(body))
        assert status in (200, 400, 503) and "server failed" not in str(content), (path, body)
        statuses.append(status)
    assert min(statuses.count(200), statuses.count(400)) > 100
