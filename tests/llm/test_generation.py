"""Generating with a decoder whose logits depend on every token, so that any slip in a sequence shows."""

import json
import threading
import time

import numpy as np
import pytest

from strida import DeviceError, InputError, ModelError, Stopped, tuning
from tests.llm.text_support import END, byte_level, model_with, sentencepiece

HELLO = [{"role": "user", "content": "hello"}]


def ids(request):
    return [token.id for token in request.result().tokens]


def test_ids_need_no_tokenizer_and_a_list_is_one_batch():
    model, decoder = model_with({}, context=12)
    prompts = [[5, 6, 7], np.array([8]), (9, 9)]
    assert model.generate(prompts, max_tokens=4) == [decoder.greedy(prompt, 4) for prompt in prompts]
    assert decoder.steps == [[3, 1, 2], *[[1, 1, 1]] * 3]
    assert list(model.stream([4, 4])) == decoder.greedy([4, 4], 10)
    assert model.submit([4, 4]).result().finish_reason == "length"
    assert model.generate([4], max_tokens=0) == []
    whole = decoder.greedy([4], 5)
    assert model.generate([4], stop=whole[2]) == whole[:3]
    for call in (lambda: model.generate("text"), lambda: model.generate([4], stop="x"), lambda: model.decode([4])):
        with pytest.raises(InputError, match="needs a tokenizer"):
            call()


def test_ids_have_text_only_if_the_tokenizer_is_known():
    for pre, text in (("gpt-2", "a"), ("novel", "")):
        model, decoder = model_with(byte_level(pre))
        decoder.script = iter([4 + ord("a")])
        assert model.submit([5]).result().text == text


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
def test_text_and_chat(make):
    model, decoder = model_with(make())
    text = "the 🦙 said 世界, and then"
    reply = [token for token in model.encode(text) if token != 1]

    def say(call, prompt=HELLO, **options):
        decoder.script = iter(reply)
        return call(prompt, **options)

    assert model.decode(model.encode(HELLO)).split() == ["user", "hello", "assistant"]
    assert say(model.generate) == "".join(say(model.stream)) == text
    assert say(model.generate, "hello") == " " * (make is sentencepiece) + text
    assert "".join(say(model.stream, stop=["界, a", "🦙 sang"])) == "the 🦙 said 世"
    assert say(model.generate, stop="then?") == text
    assert say(model.generate, max_tokens=reply.index(4 + 0xA6)) == "the "
    done = say(model.submit).result()
    assert (done.text, done.finish_reason, done.prompt_tokens) == (text, "stop", len(model.encode(HELLO)))
    assert [token.id for token in done.tokens] == [*reply, END]
    assert ids(say(model.submit, ignore_eos=True, max_tokens=len(reply) + 2)) == [*reply, END, END]
    reply.insert(0, 3)
    assert (say(model.generate), say(model.generate, stop="<|im_start|>")) == (text, "")


def test_seeds_defaults_and_log_probabilities():
    model, decoder = model_with({"general.sampling.temp": 0.9})
    first, again, other = (model.generate([5], max_tokens=9, seed=seed) for seed in (1, 1, -1))
    assert first == again == model.generate([[6], [5]], max_tokens=9, seed=1)[1] != other
    assert model.generate([5], max_tokens=9) != model.generate([5], max_tokens=9)
    assert model.generate([5], max_tokens=9, temperature=0) == decoder.greedy([5], 9)
    (token,) = model.submit([5], max_tokens=1, logprobs=3, logit_bias={7: 99})
    wanted = decoder.logits([5]) - np.logaddexp.reduce(decoder.logits([5]).astype(float))
    assert (token.id, token.logprob) == (7, pytest.approx(wanted[7]))
    assert list(token.top_logprobs.items()) == [(best, pytest.approx(wanted[best])) for best in np.argsort(-wanted)[:3]]
    assert len(set(model.generate([5], max_tokens=200, presence_penalty=99))) == 200
    with pytest.raises(ModelError, match="default top_p"):
        model_with({"general.sampling.top_p": 7})[0].generate([5])


@pytest.mark.parametrize("metadata", [byte_level(), sentencepiece()], ids=["byte_level", "sentencepiece"])
def test_even_a_random_model_follows_a_schema(metadata):
    model, _ = model_with(metadata)
    fields = {
        "name": {"type": "string", "maxLength": 5},
        "the 世界": {"enum": ["cat", "🦙", "<|im_end|>"]},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
    }
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    for seed in range(8):
        name, kind, age = json.loads(model.generate(HELLO, json_schema=schema, temperature=1, seed=seed)).values()
        assert len(name) <= 5 and kind in fields["the 世界"]["enum"] and 3 <= age <= 120
    assert 3 <= int(model.generate("age", json_schema=fields["age"])) <= 120
    with pytest.raises(InputError, match="json_schema cannot be followed"):
        model.generate(HELLO, json_schema={"type": "novel"})


@pytest.mark.parametrize(
    ("prompt", "options", "words"),
    [
        ([5] * 50, {}, "50 tokens, which leaves no room for a reply in a context of 50"),
        ("", {}, "empty"),
        ([], {}, "empty"),
        ([5, 9999], {}, "the prompt has 9999"),
        ([1.5], {}, "one prompt is"),
        (HELLO[0], {}, "expected text"),
        ("\ud800", {}, "surrogate"),
        ("a", {"temperature": -1}, "temperature must be"),
        ("a", {"top_p": float("nan")}, "top_p must be"),
        ("a", {"max_tokens": 1.5}, "max_tokens must be"),
        ("a", {"stop": [""]}, "stop must be"),
        ("a", {"logit_bias": {9999: 1}}, "logit_bias has 9999"),
        ("a", {"tools": [{}]}, "must be messages"),
        ("a", {"logprobs": 1}, "model.submit"),
    ],
)
def test_bad_requests_fail_at_the_call(prompt, options, words):
    with pytest.raises(InputError, match=words):
        model_with(byte_level(), context=50)[0].stream(prompt, **options)


def test_conversations_reuse_their_prefixes():
    model, decoder = model_with({})
    talks = [[7] * 20 + [speaker] for speaker in range(3)]
    for turn in range(3):
        for number, talk in enumerate(talks):
            done = model.submit(talk, max_tokens=4).result()
            assert done.reused_tokens == (len(talk) - 3 if turn else 20 if number else 0)
            assert decoder.steps[-4] == [len(talk) - done.reused_tokens]
            assert [token.id for token in done.tokens] == decoder.greedy(talk, 4)
            talk += [*decoder.greedy(talk, 4), 8, 9]
    for other in range(tuning.KEPT_SEQUENCES):
        model.generate([other], max_tokens=1)
    assert model.submit(talks[0], max_tokens=1).result().reused_tokens == 0


def test_requests_join_and_leave_and_a_long_prompt_stalls_nobody():
    model, decoder = model_with({})
    piece, long = tuning.SHARED_PROMPT_PIECE, [6] * (2 * tuning.SHARED_PROMPT_PIECE + 5)
    first = model.stream([5], max_tokens=99)
    assert [next(first)] == decoder.greedy([5], 1)
    model.submit([4])  # dropped at once
    assert model.generate(long, max_tokens=2) == decoder.greedy(long, 2)
    assert decoder.steps == [[1], [1, piece], [1, piece], [1, 5], [1, 1]]
    assert [next(first) for _ in range(6)] == decoder.greedy([5], 7)[1:]
    first.close()
    decoder.steps.clear()
    many = [[number] for number in range(tuning.MOST_REQUESTS + 3)]
    assert model.generate(many, max_tokens=2) == [decoder.greedy(prompt, 2) for prompt in many]
    assert list(map(len, decoder.steps)) == [tuning.MOST_REQUESTS, tuning.MOST_REQUESTS, 3, 3]


def test_threads_share_steps():
    model, decoder = model_with({})
    decoder.before_step, results = lambda: time.sleep(0.002), {}

    def talk(number):
        results[number] = list(model.stream([number], max_tokens=20 + number))

    threads = [threading.Thread(target=talk, args=(number,)) for number in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {number: decoder.greedy([number], 20 + number) for number in range(6)}
    assert max(map(len, decoder.steps)) > 1


def test_a_stop_event_ends_its_request_alone():
    model, decoder = model_with({})
    stop, other = threading.Event(), model.submit([6], max_tokens=9)
    decoder.before_step = lambda: len(decoder.steps) == 3 and stop.set()
    with pytest.raises(Stopped):
        model.generate([5], stop=stop)
    assert not other.done and ids(other) == decoder.greedy([6], 9) and other.done
    stop.clear()
    decoder.before_step, steps = stop.set, len(decoder.steps)
    with pytest.raises(Stopped):
        model.generate([7], stop=[8, stop])
    assert len(decoder.steps) == steps  # the event reached the decoder


@pytest.mark.parametrize("error", [KeyboardInterrupt, DeviceError])
def test_the_model_outlives_a_failed_step(error):
    model, decoder = model_with({})
    other, extend = model.submit([6], max_tokens=9), decoder.extend

    def fail(batch, stop):
        logits = extend(batch, stop)
        if len(decoder.steps) == 3:
            raise error
        return logits

    decoder.extend = fail
    with pytest.raises(error):
        model.generate([5])
    if error is KeyboardInterrupt:
        assert ids(other) == decoder.greedy([6], 9)
    assert model.generate([5], max_tokens=9) == decoder.greedy([5], 9)
    assert decoder.steps[-1] == [1]
