"""Sequences over the shared cache, against transformers' logits for the same tokens."""

import subprocess
import sys

import numpy as np
import pytest

from strida import InputError, Stopped, llm, tuning
from strida.runtime.model import session_of
from tests.llm.checkpoint_support import EXPECTED, MODELS, TOKENS, changed_folder
from tests.support import DEVICES

WANTED = EXPECTED["llama"]


@pytest.fixture(scope="module", params=DEVICES)
def model(request, tmp_path_factory):
    folder = changed_folder(tmp_path_factory.mktemp("llama"), "llama", eos_token_id=None)
    return llm.load(folder, precision="fp32", device=request.param)


def assert_follows(logits, length):
    np.testing.assert_allclose(logits, WANTED[length - 1], atol=5e-3 * np.abs(WANTED).max())


def test_forks_and_cuts_in_any_order_while_the_cache_grows(model):
    rng, sequences = np.random.default_rng(0), [model.sequence()]
    for _ in range(60):
        sequences.append(sequence := sequences[rng.integers(len(sequences))].fork())
        sequence.extend([1, 2, 3])  # a wrong turn
        sequence.truncate(rng.integers(min(len(sequence) - 2, len(TOKENS))))
        new = TOKENS[len(sequence) :][: rng.choice([1, 5])]
        assert_follows(sequence.extend(new), len(sequence))
        assert sequence.tokens == TOKENS[: len(sequence)]
        if rng.random() < 0.3:
            del sequences[rng.integers(len(sequences))]
    pool = model._decoder.pool
    assert len(pool.holders) > tuning.CACHE_FEWEST_ROWS
    del sequences, sequence
    pool.find(0, None)
    assert not pool.holders.any()


def test_a_refused_or_stopped_step_leaves_the_sequence_as_it_was(model):
    class Set:
        def is_set(self):
            return True

    sequence = model.sequence()
    sequence.extend(TOKENS[:5])
    for tokens, message in (([], "at least one"), ([10**6], "no token 1000000"), ([1] * model.context, "context")):
        with pytest.raises(InputError, match=message):
            sequence.extend(tokens)
    with pytest.raises(Stopped):
        sequence.extend([1], stop=Set())
    assert_follows(sequence.extend(TOKENS[5:6]), 6)


def test_a_batch_gives_what_each_prompt_does_alone(model):
    prompts = [TOKENS[:3], TOKENS[2:11], TOKENS[5:6]]
    for options in ({"temperature": 0}, {"temperature": 2, "top_k": 5, "seed": 1}):
        alone = [model.generate(prompt, max_tokens=4, **options) for prompt in prompts]
        assert model.generate(prompts, max_tokens=4, **options) == alone
    assert model.generate(TOKENS[:6], max_tokens=1, temperature=0) == [WANTED[5].argmax()]


def test_nothing_compiles_after_prepare():
    model = llm.load(MODELS / "gpt2")
    model.prepare()
    sequence, last = model.sequence(), session_of(model._decoder.model).last
    for count in (1, 9, 1, 2, 1):
        sequence.extend(TOKENS[:count])
        assert not last.run.replanned


def test_a_warm_start_builds_no_graph(tmp_path, monkeypatch):
    monkeypatch.setenv("STRIDA_CACHE", str(tmp_path))
    monkeypatch.delenv("STRIDA_CACHE_LIMIT")
    code = f"""import sys; from strida import llm
print(llm.load({str(MODELS / "gpt2/model.gguf")!r}).sequence().extend([1, 2]).sum(), "strida.expr" in sys.modules)"""
    cold, warm = (subprocess.check_output([sys.executable, "-c", code], text=True).split() for _ in range(2))
    assert (cold[1], warm) == ("True", [cold[0], "False"])
