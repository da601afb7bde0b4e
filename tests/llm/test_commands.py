"""`strida chat`, and `strida bench` on a language model."""

import io
import json

import pytest

from strida import llm
from strida.cli import main, options
from strida.formats.sources import is_language_model
from tests.llm.checkpoint_support import changed_folder
from tests.llm.text_support import END, byte_level, model_with, write_files


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def strida(monkeypatch, capsys):
    def command(model, *arguments, typed=None, status=0):
        monkeypatch.setattr(options, "load_language_model", lambda *_: model)
        monkeypatch.setattr("sys.stdin", typed)
        with pytest.raises(SystemExit) as stop:
            main(arguments)
        printed = capsys.readouterr()
        assert stop.value.code == status, printed.err
        return printed

    return command


def chatting(replies, context=2000, metadata=None):
    """A model with these replies, and the list that its prompts will go into."""
    (model, decoder), prompts = model_with(metadata or byte_level(), context), []
    submit, replies = model.submit, iter(replies)

    def say(prompt, **settings):
        request = submit(prompt, **settings)
        prompts.append(prompt if isinstance(prompt, str) else [message["content"] for message in prompt])
        reply, interrupted, _ = next(replies).partition("^C")

        def script():
            yield from model.encode(reply)
            if interrupted:
                raise KeyboardInterrupt
            yield END

        decoder.script = script()
        return request

    model.submit, decoder.prepare = say, lambda batches: None
    return model, prompts


def test_chat_keeps_the_conversation_through_interruptions_and_errors(strida):
    model, prompts = chatting(["a\n👩‍💻\x1b[2J", "half^C", "three", "four"], context=200)
    typed = Terminal(f"one\n\ntwo\n{'x' * 300}\nmore\n/clear\nanew\n")
    printed = strida(model, "chat", "m", "--system", "be", typed=typed)
    assert printed.out.replace("> ", "").split() == ["a", "👩‍💻\\x1b[2J", "half", "three", "four"]
    assert "error: the prompt has" in printed.err
    assert prompts[2:] == [["be", "one", "a\n👩‍💻\x1b[2J", "two", "half", "more"], ["be", "anew"]]


def test_chat_forgets_the_oldest_turns(strida):
    model, prompts = chatting("ABCDEF", context=64)
    printed = strida(model, "chat", "m", typed=io.StringIO("\n".join("abcdef")))
    assert printed.out == "A\nB\nC\nD\nE\nF\n" and "forgotten" in printed.err
    assert prompts[-1][-3:] == ["e", "E", "f"] and "a" not in prompts[-1]


def test_chat_continues_a_text_where_there_is_no_template(strida):
    model, prompts = chatting(["xyz", "w"], metadata=byte_level() | {"tokenizer.chat_template": None})
    printed = strida(model, "chat", "m", "once", "--max-tokens", "2")
    assert (printed.out, prompts) == ("xy\n", ["once"])
    assert "no chat template" in printed.err and "cut short" in printed.err
    reply = json.loads(strida(model, "chat", "m", "twice", "--json").out)
    assert (reply["text"], reply["tokens"], reply["finish_reason"]) == ("w", [*model.encode("w"), END], "stop")


def test_bench_times_whole_prompts_and_single_steps(strida, tmp_path):
    model, decoder = model_with({}, context=40)
    line = "bench m.gguf --prompt-tokens 9 --new-tokens 2 --sequences 3 --runs 2 --json"
    rates = json.loads(strida(model, *line.split()).out)
    assert decoder.steps == [[9], [1, 1, 1], [1, 1, 1]] * 3
    assert rates["prompt_tokens_per_second"] > 0 and rates["new_tokens_per_second"] > 0
    assert "tokens/s over 20 tokens" in strida(model, "bench", "hf://owner/repo").out
    assert "do not fit" in strida(model, "bench", "m.onnx", "--new-tokens", "40", status=2).err
    assert "takes no inputs" in strida(model, "bench", "m.gguf", "x.npy", status=2).err
    assert not any(map(is_language_model, [str(tmp_path), "m.onnx", "hf://owner/repo/m.onnx"]))
    (tmp_path / "config.json").touch()
    assert is_language_model(str(tmp_path))


def test_a_conversation_from_a_folder_is_what_fresh_sequences_give(tmp_path, monkeypatch, capsys):
    model = llm.load(changed_folder(tmp_path, "llama", eos_token_id=None), precision="fp32", device="reference")
    words = {"type": "WordLevel", "vocab": {f"w{token}": token for token in range(model.vocabulary)}, "unk_token": "w0"}
    write_files(
        tmp_path,
        tokenizer={"version": "1.0", "model": words, "pre_tokenizer": {"type": "WhitespaceSplit"}, "added_tokens": []},
        tokenizer_config={"chat_template": "{% for m in messages %}{{ m.content }} {% endfor %}"},
        generation_config={"max_new_tokens": 3},
    )
    monkeypatch.setattr("sys.stdin", io.StringIO("w5 w6\nw7\n"))
    with pytest.raises(SystemExit):
        main(["chat", str(tmp_path), "--precision", "fp32", "--json"])
    replies, tokens = [json.loads(line) for line in capsys.readouterr().out.splitlines()], []
    for reply, question in zip(replies, ([5, 6], [7]), strict=True):
        assert reply["reused_tokens"] == max(len(tokens) - 1, 0)
        tokens += question
        for _ in range(3):
            tokens.append(int(model.sequence().extend(tokens).argmax()))
        assert reply["text"] == " ".join(f"w{token}" for token in tokens[-3:])
