"""Trees, linear models and SVMs beside onnxruntime, on one thread."""

from __future__ import annotations

import statistics
import tempfile
import timeit
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxmltools
import skl2onnx
from engines import ENGINES, Runner
from lightgbm import LGBMClassifier
from onnxmltools.convert.common.data_types import FloatTensorType
from sklearn import datasets, ensemble, linear_model, neural_network, preprocessing, svm
from sklearn.pipeline import make_pipeline
from xgboost import XGBClassifier

ROWS = (1, 1000)


def exported(x: np.ndarray, classes: np.ndarray) -> Iterator[tuple[str, Any]]:
    values = x[:, 0] * classes
    boosting = ensemble.GradientBoostingRegressor(n_estimators=300, max_depth=6, subsample=0.3, random_state=0)
    logistic = make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression())
    for name, model, target in [
        ("Random forest", ensemble.RandomForestClassifier(100, random_state=0), classes),
        ("Gradient boosting", boosting, values),
        ("Logistic regression", logistic, classes),
        ("SVM", svm.SVR(), values),
        ("Perceptron", neural_network.MLPClassifier((64, 32), max_iter=5, random_state=0), classes),
    ]:
        options = {"zipmap": False} if target is classes else None
        yield name, skl2onnx.to_onnx(model.fit(x, target), x[:1], options=options)
    types = [("X", FloatTensorType([None, x.shape[1]]))]
    yield "XGBoost", onnxmltools.convert_xgboost(XGBClassifier(n_jobs=1).fit(x, classes), initial_types=types)
    trained = LGBMClassifier(n_jobs=1, verbose=-1).fit(x, classes)
    yield "LightGBM", onnxmltools.convert_lightgbm(trained, initial_types=types, zipmap=False)


def seconds(run: Runner, feeds: dict[str, Any]) -> float:
    """The median of the calls that fit in a tenth of a second."""
    call = partial(run, feeds)
    repeat = max(3, int(0.1 / timeit.timeit(call, number=1)))
    return statistics.median(timeit.repeat(call, number=1, repeat=repeat))


def main(path: Path) -> None:
    x, classes = datasets.make_classification(6000, 30, n_informative=15, n_classes=3, random_state=0)
    x, ratios = x.astype("float32"), {rows: [] for rows in ROWS}
    print("| Model | Rows | Strida, µs | onnxruntime, µs | Ratio |\n|---|--:|--:|--:|--:|")
    for name, proto in exported(x[:5000], classes[:5000]):
        path.write_bytes(proto.SerializeToString())
        runners = [ENGINES[engine](path, 1) for engine in ("Strida", "onnxruntime")]
        for rows in ROWS:
            feeds = {"X": x[5000:][:rows]}
            for got, want in zip(*(run(feeds) for run in runners), strict=True):
                np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-4)
            ours, theirs = np.median([[seconds(run, feeds) for run in runners] for _ in range(5)], axis=0)
            ratios[rows].append(theirs / ours)
            print(f"| {name} | {rows:,} | {ours * 1e6:,.1f} | {theirs * 1e6:,.1f} | {theirs / ours:.2f} |")
    for rows, each in ratios.items():
        print(f"{rows:,} row(s): a geometric mean of {statistics.geometric_mean(each):.2f}x, worst {min(each):.2f}x")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder, "model.onnx"))
