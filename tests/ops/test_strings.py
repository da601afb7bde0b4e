import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import strida
from tests.support import check, single

TEXT = np.array([["a-b--c", "", "  two  words "], ["-", "héllo", "x1"]], object)


@pytest.mark.parametrize("attributes", [{}, {"delimiter": "-"}, {"delimiter": "-", "maxsplit": 1}])
def test_split(attributes):
    check(*single("StringSplit", TEXT, outputs=2, **attributes))


def test_concat_broadcasts():
    check(*single("StringConcat", TEXT, TEXT[0], constants=[1]))


@pytest.mark.parametrize("pattern", [r"\w*", r"(?i)[A-C-]+"])
def test_full_match(pattern):
    check(*single("RegexFullMatch", TEXT, pattern=pattern))


@pytest.mark.parametrize("pattern", [r"\p{Greek}", "[[:alpha:]]"])
def test_patterns_that_only_re2_reads_are_refused(pattern):
    model, feeds = single("RegexFullMatch", TEXT, pattern=pattern)
    with pytest.raises(strida.UnsupportedError, match="pattern"):
        strida.load(model, device="reference").run(feeds)


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_weighted_ngrams(mode):
    words = np.array([list("abacab"), list("ccbbaa")], object)
    pool = {"pool_strings": list("acabcb"), "ngram_counts": [0, 2], "ngram_indexes": [1, 0, 3, 2]}
    lengths = {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 2}
    check(*single("TfIdfVectorizer", words, mode=mode, weights=[0.5, 2.0, 3.0, 4.0], **pool, **lengths))


def label_encoder(x, version, **attributes):
    data, feeds = single("LabelEncoder", x, domain="ai.onnx.ml", **attributes)
    model = onnx.load_from_string(data)
    model.opset_import[1].version = version
    return model.SerializeToString(), feeds


@pytest.mark.parametrize(
    ("x", "version", "attributes"),
    [
        (TEXT, 1, {"classes_strings": ["x1", "-"], "default_int64": 9}),
        (np.int64([1, 5, 0]), 1, {"classes_strings": ["x1", "-"], "default_string": "?"}),
        (TEXT, 2, {"keys_strings": ["héllo", ""], "values_floats": [0.5, 2.0]}),
        (np.int64([[3], [4]]), 2, {"keys_int64s": [4], "values_strings": ["four"]}),
        (np.float32([0.1, np.nan, 2]), 4, {"keys_floats": [np.nan, 0.1], "values_int64s": [5, 6]}),
        (
            TEXT,
            4,
            {
                "keys_strings": ["-"],
                "values_tensor": numpy_helper.from_array(np.int16([3])),
                "default_tensor": numpy_helper.from_array(np.int16([42])),
            },
        ),
    ],
)
def test_label_encoder(x, version, attributes):
    check(*label_encoder(x, version, **attributes))


def test_each_call_moves_its_own_strings():
    """The positions of the last call are reused only if its shapes and indices were the same."""
    model, _ = single("Gather", TEXT, np.array([2, 0]), axis=1, open_sizes=True)
    calls = [(TEXT, [2, 0]), (TEXT[::-1], [2, 0]), (TEXT, [1, -1]), (TEXT.T, [1, -1]), (TEXT[:0], [1])]
    check(model, *({"in0": x.copy(), "in1": np.array(picks)} for x, picks in calls))
