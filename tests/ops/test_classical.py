"""The operators of ai.onnx.ml, one at a time, against onnxruntime."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import strida
from tests.ops.tables import case, check_case, check_refused, floats, ints, table
from tests.support import DEVICES, assert_same, check, onnxruntime_answers, random, single

ML = "ai.onnx.ml"
X = random(9, 4)
WORDS = np.array([["b", "z"], ["a", "c"]], object)
MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
# Features and thresholds share these, so that many tests are ties.
GRID = floats(-np.inf, -2, -1, -1e-40, -0.0, 0.0, 0.1, 1, 2, 3, np.inf)


def ml(op, *inputs, **attributes):
    return case(op, *inputs, domain=ML, **attributes)


def numbers(count, seed=0):
    return random(count, seed=seed).tolist()


def at_version(version, model, feeds):
    proto = onnx.load_from_string(model)
    proto.opset_import[1].version = version
    return proto.SerializeToString(), feeds


def linear(count, labels, **attributes):
    labels = {"classlabels_strings" if isinstance(labels[0], str) else "classlabels_ints": labels}
    weights = {"coefficients": numbers(4 * count), "intercepts": numbers(count)}
    return ml("LinearClassifier", X, outputs=2, **labels, **weights, **attributes)


def svc(classes, kernel, chances=False, x=X, spread=1, **attributes):
    counts, pairs = [3, 2, 4, 1][:classes], classes * (classes - 1) // 2
    attributes |= {"prob_a": numbers(pairs, 1), "prob_b": numbers(pairs, 2)} if chances else {}
    return ml(
        "SVMClassifier",
        x,
        outputs=2,
        kernel_type=kernel,
        kernel_params=[0.3, 0.5, 3.0],
        vectors_per_class=counts,
        support_vectors=(random(sum(counts), 4) * spread).ravel().tolist(),
        coefficients=numbers((classes - 1) * sum(counts), 3),
        rho=(0.1 * random(pairs)).tolist(),
        **({"classlabels_ints": [7, 3, 5, 1][:classes]} | attributes),
    )


@table(
    ml("ArrayFeatureExtractor", random(2, 3, 4), ints(3, 0, 3).reshape(1, 3)),
    ml("ArrayFeatureExtractor", ints(4, 5, 6), np.array(2)),
    ml("ArrayFeatureExtractor", WORDS, ints(1)),
    ml("Binarizer", X, threshold=0.2),
    ml("Scaler", X, offset=numbers(4), scale=numbers(4, 1)),
    ml("Scaler", ints(1, 2, 3), offset=[0.5], scale=[3.0]),
    *(ml("Normalizer", np.vstack([X, 0 * X[:1], -abs(X[:1])]), norm=norm) for norm in ("MAX", "L1", "L2")),
    ml("Imputer", np.where(X > 0, np.nan, X), imputed_value_floats=numbers(4), replaced_value_float=np.nan),
    ml("Imputer", ints(1, 2, 1), imputed_value_int64s=[9], replaced_value_int64=1),
    ml("FeatureVectorizer", X, X + 1, inputdimensions=[6, 3]),
    ml("OneHotEncoder", floats(2, 7.5, 1).reshape(3, 1), cats_int64s=[7, 2, 5]),
    ml("OneHotEncoder", ints(5, 7, 2), cats_int64s=[7, 2, 5], zeros=0),
    ml("OneHotEncoder", WORDS, cats_strings=["a", "b", "c"]),
    ml("CategoryMapper", WORDS, cats_strings=["a", "b"], cats_int64s=[4, 2], default_int64=9),
    ml("CategoryMapper", ints(2, 3), cats_strings=["a", "b"], cats_int64s=[4, 2]),
    ml("LinearRegressor", X, coefficients=numbers(4), post_transform="LOGISTIC"),
    ml("LinearRegressor", X[0], coefficients=numbers(8), intercepts=[1.0, 2.0], targets=2, post_transform="SOFTMAX"),
    ml("LinearRegressor", X / 99, coefficients=numbers(8), intercepts=[0.2, 0.8], targets=2, post_transform="PROBIT"),
    linear(3, [5, 1, 3], post_transform="SOFTMAX_ZERO"),
    linear(2, ["no", "yes"], post_transform="LOGISTIC"),
    linear(1, [4, 2], post_transform="LOGISTIC"),
    ml("SVMRegressor", X, coefficients=numbers(4), rho=[0.5], kernel_params=[0.0, 0.0, 0.0]),
    ml(
        "SVMRegressor",
        X,
        n_supports=3,
        support_vectors=numbers(12),
        coefficients=numbers(3),
        rho=[0.1],
        kernel_type="POLY",
        kernel_params=[0.5, 1.0, 4.0],
        one_class=1,
    ),
    svc(2, "LINEAR"),
    svc(2, "SIGMOID", post_transform="LOGISTIC"),
    svc(3, "POLY", post_transform="SOFTMAX"),
    svc(2, "RBF", chances=True),
    svc(4, "RBF", chances=True),
    svc(3, "RBF", x=random(9, 4) * 1000 + 0.5, spread=1000),  # too far apart for the product to tell distances
    ml(
        "SVMClassifier",
        X,
        outputs=2,
        coefficients=numbers(12),
        rho=[0.5],
        kernel_params=[0.0, 0.0, 0.0],
        classlabels_strings=["a", "b", "c"],
    ),
)
def test_operator(op, inputs, options):
    check_case(op, inputs, options)


@pytest.mark.parametrize(
    ("x", "attributes"),
    [
        (np.arange(-3, 40), {"keys_int64s": list(range(35, -2, -3)), "values_floats": numbers(13)}),
        (np.append(GRID, floats(np.nan)), {"keys_floats": [np.nan, 0.0, -2.0, np.inf], "values_int64s": [1, 2, 3, 4]}),
    ],
)
def test_numeric_labels_are_compiled(x, attributes):
    model = check(*at_version(4, *single("LabelEncoder", x, domain=ML, **attributes)))
    assert model.last_run.host_steps == 0


def listed_trees(rng, kind, count, targets_of, weight):
    """Random trees of uneven depth. `targets_of(tree)` gives the targets of one of its leaves."""
    nodes, weights = [], []

    def grow(tree, ids, depth):
        own, place = next(ids), len(nodes)
        if rng.random() < 0.13 * depth + 0.02:
            nodes.append((tree, own, 0, "LEAF", 0.0, 0, 0, 0))
            weights.extend((tree, own, target, weight()) for target in targets_of(tree))
        else:
            nodes.append(None)
            test = int(rng.integers(4)), str(rng.choice(MODES)), float(rng.choice(GRID)), int(rng.integers(2))
            nodes[place] = (tree, own, *test, grow(tree, ids, depth + 1), grow(tree, ids, depth + 1))
        return own

    for tree in range(count):
        grow(tree, itertools.count(), 0)
    names = "treeids nodeids featureids modes values missing_value_tracks_true truenodeids falsenodeids"
    names = [f"nodes_{x}" for x in names.split()] + [f"{kind}_{x}" for x in ("treeids", "nodeids", "ids", "weights")]
    return dict(zip(names, map(list, [*zip(*nodes, strict=True), *zip(*weights, strict=True)]), strict=True))


def grid_rows(rng, count, dtype=np.float32):
    return rng.choice(np.append(GRID, [np.nan, 0.5]), (count, 4)).astype(dtype)


@pytest.mark.parametrize(
    ("function", "targets", "mixed", "dtype"),
    [("SUM", 1, False, "f4"), ("AVERAGE", 19, True, "f8"), ("MIN", 3, False, "f4"), ("MAX", 3, True, "f4")],
)
def test_regression_trees(function, targets, mixed, dtype):
    rng = np.random.default_rng(targets)

    def targets_of(tree):
        return range(targets) if mixed and tree == 0 else [tree % targets]

    trees = listed_trees(rng, "target", 11, targets_of, rng.normal)
    trees |= {"n_targets": targets, "aggregate_function": function, "base_values": numbers(targets)}
    model, feeds = single("TreeEnsembleRegressor", grid_rows(rng, 300, dtype), domain=ML, open_sizes=True, **trees)
    assert check(model, feeds, {"in0": feeds["in0"][:1]}).last_run.host_steps == 0
    assert strida.load(model)(feeds["in0"][:0]).shape == (0, targets)


@pytest.mark.parametrize(
    ("classes", "scored", "bases", "lowest", "transform"),
    [
        (3, [0, 1, 2], 3, -0.3, "SOFTMAX"),
        (3, [0, 1, 2], 0, 0, "SOFTMAX_ZERO"),
        (2, [0], 0, 0, "NONE"),
        (2, [0], 1, -0.3, "NONE"),
        (2, [0], 1, -0.3, "LOGISTIC"),
        (2, [1], 0, 0, "NONE"),
    ],
)
def test_classification_trees(classes, scored, bases, lowest, transform):
    rng = np.random.default_rng(classes)
    trees = listed_trees(rng, "class", 3, lambda tree: scored, lambda: rng.uniform(lowest, 0.3))
    trees |= {"base_values": [0.1, -0.05, 0.2][:bases]} if bases else {}
    trees |= {"post_transform": transform, "classlabels_int64s": [8, 3, 5][:classes], "outputs": 2}
    check(*single("TreeEnsembleClassifier", grid_rows(rng, 50), domain=ML, **trees))


def test_the_better_of_two_scored_classes_wins():
    """onnxruntime gives 1 wherever the second score is positive, whatever the labels are."""
    rng = np.random.default_rng(0)
    trees = listed_trees(rng, "class", 3, lambda tree: [0, 1], rng.random) | {"classlabels_int64s": [8, 3]}
    model, feeds = single("TreeEnsembleClassifier", grid_rows(rng, 50), domain=ML, outputs=2, **trees)
    _, scores = onnxruntime_answers(model, feeds)
    assert_same(strida.load(model).run(feeds)["out0"], ints(8, 3)[scores.argmax(1)])


def indexed_tree(**changes):
    """Feature 0 is asked for one of a set, and then feature 1 for one of another, or against a double."""
    attributes = {
        "n_targets": 2,
        "tree_roots": [0],
        "nodes_featureids": [0, 1, 1],
        "nodes_modes": numpy_helper.from_array(np.array([6, 6, 1], np.uint8)),
        "nodes_splits": numpy_helper.from_array(np.array([0, 0, 0.1])),
        "nodes_missing_value_tracks_true": [1, 0, 1],
        "nodes_truenodeids": [1, 0, 2],
        "nodes_trueleafs": [0, 1, 1],
        "nodes_falsenodeids": [2, 1, 3],
        "nodes_falseleafs": [0, 1, 1],
        "membership_values": numpy_helper.from_array(np.array([3, -2, 1, 0, np.nan, 2, 0.5, np.nan])),
        "leaf_targetids": [0, 1, 0, 1],
        "leaf_weights": numpy_helper.from_array(np.array([1.0, 2, 3, 4])),
    }
    rows = grid_rows(np.random.default_rng(0), 200, np.float64)
    return at_version(5, *single("TreeEnsemble", rows, domain=ML, **attributes | changes))


def test_sets_of_categories():
    model, feeds = indexed_tree()
    first, second = feeds["in0"].T[:2]
    is_member = np.isin(first, [3, -2, 1, 0]) | np.isnan(first)
    leaves = np.where(is_member, np.where(np.isin(second, [2, 0.5]), 0, 1), np.where(second >= 0.1, 3, 2))
    want = np.array([[1.0, 0], [0, 2], [3, 0], [0, 4]])[leaves]
    for device in DEVICES:
        assert_same(strida.load(model, device=device).run(feeds)["out0"], want)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes_trueleafs": [0, 0, 1]}, "circle"),
        ({"nodes_falsenodeids": [3, 1, 3]}, "no node 3"),
        ({"nodes_falsenodeids": [2, 1, 4]}, "no leaf 4"),
        ({"tree_roots": [-1]}, "no node -1"),
        ({"nodes_featureids": [0, 4, 1]}, "feature 4"),
        ({"nodes_featureids": [0, -1, 1]}, "no feature -1"),
        ({"nodes_featureids": [0, 1]}, "differ in length"),
        ({"leaf_targetids": [0, 1, 2, 1]}, "no target 2"),
        ({"membership_values": numpy_helper.from_array(np.array([1, np.nan]))}, "a set for each"),
    ],
)
def test_damaged_trees_never_reach_a_kernel(changes, message):
    model, feeds = indexed_tree(**changes)
    with pytest.raises(strida.ModelError, match=message):
        strida.load(model).run(feeds)


@table(
    ml("OneHotEncoder", ints(3), cats_int64s=[7, 2], zeros=0),
    ml("OneHotEncoder", WORDS, cats_strings=["a"], zeros=0),
    ml("ArrayFeatureExtractor", X, ints(4)),
)
def test_unknown_categories_and_columns_are_refused(op, inputs, options):
    check_refused(strida.InputError, op, inputs, options)


def map_type(key, value):
    return helper.make_map_type_proto(key, helper.make_tensor_type_proto(value, None))


def typed_model(op, source, result, **attributes):
    node = helper.make_node(op, ["x"], ["y"], domain=ML, **attributes)
    graph = helper.make_graph([node], op, [helper.make_value_info("x", source)], [helper.make_value_info("y", result)])
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(ML, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


@pytest.mark.parametrize(
    ("op", "key", "x", "attributes"),
    [
        ("DictVectorizer", TensorProto.STRING, {"b": 2, "z": 1.5}, {"string_vocabulary": ["a", "b"]}),
        ("DictVectorizer", TensorProto.INT64, {4: 0.5}, {"int64_vocabulary": [4, 1, 2]}),
        ("CastMap", TensorProto.INT64, {3: 1.5, 1: -2.5}, {"cast_to": "TO_INT64"}),
        ("CastMap", TensorProto.INT64, {3: 1.5, 1: 2.0}, {"map_form": "SPARSE", "max_map": 5}),
        ("CastMap", TensorProto.INT64, {1: 1.5}, {"cast_to": "TO_STRING", "map_form": "SPARSE", "max_map": 2}),
    ],
)
def test_maps_as_inputs(op, key, x, attributes):
    model = typed_model(op, map_type(key, TensorProto.FLOAT), onnx.TypeProto(), **attributes)
    loaded = check(model, {"x": x})
    assert_same(strida.load(loaded.to_bytes())(x), loaded(x))
    for wrong in ([1.0], {1.5: 1.0}, dict.fromkeys(x, "text")):
        with pytest.raises(strida.InputError, match="'x'"):
            loaded(wrong)


def test_maps_as_outputs(tmp_path):
    source = helper.make_tensor_type_proto(TensorProto.FLOAT, ["n", 4])
    result = helper.make_sequence_type_proto(map_type(TensorProto.STRING, TensorProto.FLOAT))
    model = typed_model("ZipMap", source, result, classlabels_strings=list("abcd"))
    for device in DEVICES:
        loaded = strida.load(strida.load(model).to_bytes(), device=device)
        assert [loaded(X)] == onnxruntime_answers(model, {"x": X})
    assert "map sequence of string to float32" in repr(loaded)


TEXTS = np.array(["the cat, the  catalogue;", "", "né à 12 Köln-Süd", "a"], object)


@pytest.mark.parametrize(
    ("x", "attributes"),
    [
        (TEXTS, {"tokenexp": r"\b\w\w+\b"}),
        (TEXTS.reshape(2, 2), {"tokenexp": "(?i)CAT|c[a-z]+|.", "mark": 1}),
        (TEXTS, {"tokenexp": "[a-z]+?", "mincharnum": 3}),
        (TEXTS, {"tokenexp": "."}),
        (TEXTS, {"separators": [""], "mark": 1}),
        (TEXTS, {"separators": [" ", "[,;-]", "a|at"], "mincharnum": 2}),
        (TEXTS[1:2], {"separators": [" "], "mark": 1}),
    ],
)
def test_tokenizer(x, attributes):
    attributes = {"mark": 0, "mincharnum": 1, "pad_value": "#"} | attributes
    check(*single("Tokenizer", x, domain="com.microsoft", **attributes))


def test_a_picture_that_cannot_be_decoded_is_empty():
    model, feeds = single("ImageDecoder", np.frombuffer(b"\x89PNG\r\n\x1a\nbroken", np.uint8), pixel_format="Grayscale")
    assert strida.load(model).run(feeds)["out0"].shape == (0, 0, 1)
