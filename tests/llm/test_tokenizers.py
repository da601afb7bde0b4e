"""Tokenizers, chat templates and the settings that come with a model."""

import itertools
import random

import pytest

from strida import InputError, ModelError, UnsupportedError
from strida.llm.text.assets import Assets
from strida.llm.text.gguf_vocabulary import GgufVocabulary
from strida.llm.text.streaming import TextStream
from strida.llm.text.template import ChatTemplate
from tests.llm.text_support import CORPUS, LETTERS, byte_level, sentencepiece, write_files

HELLO = [{"role": "user", "content": "hello"}]


def texts(count):
    choose = random.Random(0).choices
    parts = [*CORPUS.split(), *CORPUS, "   ", "\n", "\t", "é", "🦙", "\ufffd", "'ll", "<", "0x"]
    return ["".join(choose(parts, k=length % 12 + 1)) for length in range(count)]


def by_scores(text, metadata):
    """SentencePiece's own rule: join the leftmost pair that makes the best piece, and spell the unknown in bytes."""
    ids = {piece: token for token, piece in enumerate(metadata["tokenizer.ggml.tokens"])}
    scores, symbols = metadata["tokenizer.ggml.scores"], list(f" {text}".replace(" ", "▁"))
    while pairs := [(-scores[ids[a + b]], i) for i, (a, b) in enumerate(itertools.pairwise(symbols)) if a + b in ids]:
        place = min(pairs)[1]
        symbols[place : place + 2] = [symbols[place] + symbols[place + 1]]
    return [token for s in symbols for token in ([ids[s]] if s in ids else [4 + byte for byte in s.encode()])]


def test_a_sentencepiece_vocabulary_merges_by_score_and_falls_back_on_bytes():
    metadata = sentencepiece()
    tokenizer = Assets.from_gguf(metadata).tokenizer
    for text in texts(300):
        assert tokenizer.encode(text, framed=True) == [1, *by_scores(text, metadata)]
    bare = Assets.from_gguf(
        metadata | {"tokenizer.ggml.add_space_prefix": False, "tokenizer.ggml.add_bos_token": False}
    )
    assert bare.tokenizer.encode(" the cat", framed=True) == by_scores("the cat", metadata)
    marked = Assets.from_gguf(metadata | {"general.architecture": "phi3"}).tokenizer
    assert marked.encode("<|im_start|>\nthe", framed=False) == [3, *by_scores("the", metadata)]


def test_a_byte_level_vocabulary_gives_the_ids_of_the_tokenizer_that_it_was_made_from(tmp_path):
    """The original splits words by the library's own rule, as GPT-2's tokenizer.json has it do."""
    metadata = byte_level()
    ids = {piece: token for token, piece in enumerate(metadata["tokenizer.ggml.tokens"])}
    words = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    model = {"type": "BPE", "vocab": ids, "merges": metadata["tokenizer.ggml.merges"]}
    description = {"version": "1.0", "added_tokens": [], "pre_tokenizer": words, "decoder": words, "model": model}
    original, built = write_files(tmp_path, tokenizer=description).tokenizer, Assets.from_gguf(metadata).tokenizer
    for text in texts(300):
        assert built.encode(text, framed=True) == original.encode(text, framed=True)


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "We|'|LL| goHome| 12345|  | 世界|😀!|\n|\n|x"),
        ("smollm", "We|'|LL| goHome| |1|2|3|4|5|  | 世界|😀!|\n|\n|x"),
        ("llama-bpe", "We|'LL| goHome| |123|45|  | 世界|😀!\n\n|x"),
        ("qwen2", "We|'LL| goHome| |1|2|3|4|5|  | 世界|😀!\n\n|x"),
        ("tekken", "We|'LL| go|Home| |1|2|3|4|5|  | 世界|😀!\n\n|x"),
        ("gpt-4o", "We'LL| go|Home| |123|45|  | 世界|😀!\n\n|x"),
    ],
)
def test_pre_tokenizers_split_words(pre, words):
    """Every stretch of the text is a token, so merging goes on until each word is one."""
    text = words.replace("|", "")
    spelt = "".join(LETTERS[byte] for byte in text.encode())
    cuts = sorted(itertools.combinations(range(len(spelt) + 1), 3), key=lambda cut: cut[2] - cut[0])
    tokenizer = Assets.from_gguf(byte_level(pre, [(spelt[a:b], spelt[b:c]) for a, b, c in cuts])).tokenizer
    assert [tokenizer.spell(token).decode() for token in tokenizer.encode(text, framed=False)] == words.split("|")
    assert (tokenizer.encode("x", framed=True)[0] == 1) == (pre in ("llama-bpe", "tekken"))


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
def test_streams_give_whole_characters_up_to_the_first_stop_string(make):
    tokenizer = Assets.from_gguf(make()).tokenizer
    stops = ["t t", "e c", "界😀", "at, ", "  \n"]
    for text in texts(300):
        tokens = tokenizer.encode(text, framed=True)
        assert tokenizer.decode([*tokens, 9999]) == text
        stream, pieces = TextStream(tokenizer, stops, continues=False), []
        for token in tokens:
            pieces.append("" if stream.stopped else stream.add(token))
        ends = [text[:end].removesuffix(s) for end in range(len(text) + 1) for s in stops if text[:end].endswith(s)]
        assert "".join(pieces) + stream.finish() == [*ends, text][0]


@pytest.mark.parametrize(
    ("key", "value", "error", "words"),
    [
        ("pre", "novel", UnsupportedError, "pre-tokenizer 'novel'"),
        ("model", "rwkv", UnsupportedError, "tokenizer 'rwkv'"),
        ("merges", None, ModelError, "lacks tokenizer.ggml.merges"),
        ("merges", ["no such"], ModelError, "tokenizer in the GGUF file is invalid"),
        ("token_type", [1], ModelError, "1 items in tokenizer.ggml.token_type"),
        ("tokens", [1, 2], ModelError, "wrong type"),
    ],
)
def test_bad_vocabularies_are_named(key, value, error, words):
    with pytest.raises(error, match=words):
        Assets.from_gguf(byte_level() | {f"tokenizer.ggml.{key}": value}).tokenizer_for("text")


def test_a_folder_gives_its_tokenizer_template_ends_and_defaults(tmp_path):
    cut = {"truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}}
    templates = [{"name": "default", "template": "{{ bos_token }}plain"}, {"name": "tool_use", "template": "tools"}]
    assets = write_files(
        tmp_path,
        tokenizer=GgufVocabulary(sentencepiece()).describe() | cut,
        tokenizer_config={"bos_token": {"content": "<s>"}, "eos_token": "<|im_end|>", "chat_template": templates},
        config={"eos_token_id": 9},
        generation_config={"eos_token_id": [7, 8], "do_sample": True, "top_p": 0.9, "max_new_tokens": 5},
    )
    assert assets.tokenizer.encode(CORPUS, framed=False) == by_scores(CORPUS, sentencepiece())
    assert [assets.template.render(HELLO, tools, {}) for tools in (None, [{}])] == ["<s>plain", "tools"]
    assert assets.end_tokens == {2, 7, 8}
    assert assets.defaults == {"temperature": 1, "top_p": 0.9, "max_tokens": 5}
    (tmp_path / "chat_template.jinja").write_text("newer")
    assert Assets.from_folder(tmp_path).template.render(HELLO, None, {}) == "newer"
    (tmp_path / "generation_config.json").write_text("{")
    with pytest.raises(ModelError, match=r"generation_config\.json is not valid JSON"):
        dict(Assets.from_folder(tmp_path).defaults)


def test_other_sources_of_settings(tmp_path):
    search = {"do_sample": False, "top_k": 1, "repetition_penalty": 1.1}
    assets = write_files(tmp_path, genai_config={"model": {"eos_token_id": 4}, "search": search})
    assert (assets.tokenizer, assets.template) == (None, None)
    assert (assets.end_tokens, assets.defaults) == ({4}, {"repetition_penalty": 1.1})
    assets = Assets.from_gguf(byte_level() | {"general.sampling.temp": 0.5, "tokenizer.ggml.eos_token_id": 0})
    assert (assets.end_tokens, assets.defaults) == ({0, 2}, {"temperature": 0.5})


def render(source, messages=HELLO, tools=None, **variables):
    return ChatTemplate({"default": source}, {}).render(messages, tools, variables)


def test_templates_have_what_transformers_gives_them():
    source = """\
  {% set state = namespace(count=0) %}
  {% for message in messages %}
    {% set state.count = state.count + 1 %}
{% generation %}{{ message.content }}{% endgeneration %}
    {% break %}
  {% endfor %}
{{ state.count }} {{ tools | tojson }} {{ thinks }} {{ strftime_now("%%") }} {{ dict(a=1) }}"""
    parts = [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]
    assert render(source, parts * 2, [{"z": "<é", "a": 1}], thinks=0) == """ab1 [{"z": "<é", "a": 1}] 0 % {'a': 1}"""
    turns = "{% for m in messages %}[{{ m.content | trim }}]{% endfor %}{{ '[' if add_generation_prompt }}"
    assert render(turns) == "[hello]["
    assert render(turns, [*HELLO, {"role": "assistant", "content": "Well, "}]) == "[hello][Well, "


@pytest.mark.parametrize(
    ("source", "messages", "error", "words"),
    [
        ("{{ raise_exception('roles must alternate') }}", HELLO, InputError, "roles must alternate"),
        ("{% if %}", HELLO, ModelError, "invalid at line 1"),
        ("{{ messages.__class__.__mro__ }}", HELLO, ModelError, "sandbox"),
        ("{{ messages.clear() }}", HELLO, ModelError, "sandbox"),
        ("{{ namespace(_hidden=1) }}", HELLO, ModelError, "sandbox"),
        ("", [{"content": "hello"}], InputError, "needs a .role"),
        ("", [{"role": "user", "content": 1}], InputError, "must be text"),
        ("", [{"role": "user", "content": [{"type": "image"}]}], UnsupportedError, "'image'"),
    ],
)
def test_bad_templates_and_messages(source, messages, error, words):
    with pytest.raises(error, match=words):
        render(source, messages)
