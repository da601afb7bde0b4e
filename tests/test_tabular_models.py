"""Models that scikit-learn, XGBoost and LightGBM train, as their exporters write them."""

import subprocess

import numpy as np
import pytest

import strida
from strida import tools
from strida.cli import main
from tests.support import DEVICES, assert_same, onnxruntime_answers, random
from tests.tools.export_support import Program, link

pytestmark = pytest.mark.filterwarnings("ignore")

X = random(400, 5)
X[:, 4] = np.random.default_rng(0).integers(0, 9, len(X))  # a category
VALUES = X[:, 0] * X[:, 1] + np.isin(X[:, 4], (1, 4, 7)) * 2
CLASSES = np.digitize(VALUES, (0, 1.5))
NAMES = np.array(["low", "mid", "high"])[CLASSES]
HOLES = np.where(random(400, 5, seed=1) > 1.3, np.float32(np.nan), X)


def agrees(proto, feeds):
    data = proto.SerializeToString()
    wanted = onnxruntime_answers(data, feeds)
    for model in (strida.load(data, device=device) for device in DEVICES):
        for got, want in zip(model.run(feeds).values(), wanted, strict=True):
            if isinstance(want, list):
                assert list(map(list, got)) == list(map(list, want))
                got, want = ([list(row.values()) for row in rows] for rows in (got, want))
            assert_same(got, want)
    return strida.load(data)


def boosted(library, model, **options):
    tools = pytest.importorskip("onnxmltools")
    types = [("X", tools.convert.common.data_types.FloatTensorType([None, 5]))]
    return getattr(tools, f"convert_{library}")(model, initial_types=types, **options)


@pytest.mark.parametrize("target", [VALUES, CLASSES % 2, CLASSES], ids=["values", "two", "three"])
@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_boosting_with_missing_values_and_categories(library, target):
    module, kind = pytest.importorskip(library), "Regressor" if target is VALUES else "Classifier"
    if library == "xgboost":
        trained = getattr(module, f"XGB{kind}")(n_estimators=11, n_jobs=1).fit(HOLES, target)
        proto = boosted(library, trained)
    else:
        trained = getattr(module, f"LGBM{kind}")(n_estimators=11, n_jobs=1, min_data_per_group=5, verbose=-1)
        proto = boosted(library, trained.fit(HOLES, target, categorical_feature=[4]), zipmap=False)
        assert b"BRANCH_EQ" in proto.SerializeToString()
    model = agrees(proto, {"X": HOLES})
    *_, scores = model.run({"X": HOLES}).values()
    own = trained.predict(HOLES)[:, None] if target is VALUES else trained.predict_proba(HOLES)
    np.testing.assert_allclose(scores, own, atol=1e-5)
    assert model.last_run.host_steps == 0


def pipelines():
    from sklearn import ensemble, impute, linear_model, naive_bayes, preprocessing, svm
    from sklearn.feature_extraction import text
    from sklearn.pipeline import make_pipeline

    words = np.array([f"{a} tea, {b}!" for a, b in zip(NAMES, NAMES[::-1], strict=True)], object)
    forest = ensemble.RandomForestClassifier(9, random_state=0)
    tagger = make_pipeline(text.TfidfVectorizer(lowercase=False), linear_model.LogisticRegression())
    return {
        "forest": (make_pipeline(impute.SimpleImputer(), forest), HOLES, NAMES),
        "histogram": (ensemble.HistGradientBoostingClassifier(max_iter=5), HOLES, CLASSES % 2),
        "isolation": (ensemble.IsolationForest(n_estimators=2, random_state=0), X, None),
        "svm": (make_pipeline(preprocessing.StandardScaler(), svm.SVC(probability=True, random_state=0)), X, NAMES),
        "bayes": (naive_bayes.GaussianNB(), X, NAMES),
        "neighbours": (impute.KNNImputer(n_neighbors=2), HOLES[:30, :2], None),
        "text": (tagger, words, CLASSES),
    }


@pytest.mark.parametrize("name", ["forest", "histogram", "isolation", "svm", "bayes", "neighbours", "text"])
def test_scikit_learn(name):
    skl2onnx = pytest.importorskip("skl2onnx")
    pipeline, x, target = pipelines()[name]
    types = [("X", skl2onnx.common.data_types.StringTensorType([None]))] if x.dtype == object else None
    opsets = {"": 18, "ai.onnx.ml": 3}
    agrees(skl2onnx.to_onnx(pipeline.fit(x, target), x[:1], initial_types=types, target_opset=opsets), {"X": x})


def test_decision_paths_and_leaves():
    skl2onnx, tree = pytest.importorskip("skl2onnx"), pytest.importorskip("sklearn.tree")
    trained = tree.DecisionTreeClassifier(max_depth=3).fit(X, NAMES)
    options = {"decision_path": True, "decision_leaf": True, "zipmap": False}
    model = agrees(skl2onnx.to_onnx(trained, X[:1], options=options), {"X": X})
    np.testing.assert_array_equal(model.run({"X": X})["decision_leaf"].ravel(), trained.apply(X))


def with_default_options(name):
    """The model's file, its input, and onnxruntime's labels and maps."""
    pipeline, x, target = pipelines()[name]
    data = pytest.importorskip("skl2onnx").to_onnx(pipeline.fit(x, target), x[:1]).SerializeToString()
    return data, x[:20], *onnxruntime_answers(data, {"X": x[:20]})


@pytest.mark.parametrize("name", ["forest", "bayes"])
def test_classes_are_named_after_the_one_plan(name):
    data, x, *_ = with_default_options(name)
    model = strida.load(data)
    kinds = [step.kind for step in tools.profile(model, {"X": x}, runs=1).steps]
    assert kinds.count("host") == 2 and kinds[-2:] == ["host", "host"]
    assert_same(strida.load(data, outputs=["label"])(x), model(x)[0])


@pytest.mark.parametrize("name", ["forest", "svm", "bayes"])
def test_export_to_c(name, tmp_path):
    data, x, labels, maps = with_default_options(name)
    numbers, chances = Program(strida.load(data), tmp_path).run({"X": x}).values()
    (tmp_path / "main.c").write_text("""
        #include <stdio.h>
        #include "model.h"
        int main(void) {
            for (const model_info *y = model_outputs; y->name; y++)
                for (const char *const *name = y->classes; *name; name++) puts(*name);
            return model_inputs->classes != NULL;
        }
    """)
    printed = subprocess.check_output(link(tmp_path, "native", "main.c"), cwd=tmp_path, text=True)
    of_labels, of_columns = np.array(printed.split(), object).reshape(2, -1)
    assert_same(of_labels[numbers], labels)
    assert_same(chances, np.float32([[row[key] for key in of_columns] for row in maps]))


def test_the_tools_take_maps(tmp_path, monkeypatch):
    data, x, labels, maps = with_default_options("forest")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "forest.onnx").write_bytes(data)
    np.save("x.npy", x)
    with pytest.raises(SystemExit, match="0"):
        main(["run", "forest.onnx", "x.npy", "-o", "y.npz"])
    with np.load("y.npz") as saved:
        assert saved["output_label"].tolist() == labels.tolist()
        np.testing.assert_allclose(saved["output_probability.mid"], [row["mid"] for row in maps], atol=1e-6)
    assert tools.compare(data, {"X": x}).first is None
    other, *_ = with_default_options("bayes")
    _, gap = tools.compare(data, {"X": X[:20]}, other=other).outputs
    assert 0.01 < gap.error < np.inf
