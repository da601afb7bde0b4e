"""Scores a data set in batches with Ray Data. The model is built once, and Ray ships it to each worker.

    pip install "ray[data]"
    python examples/score_with_ray.py

The data and the classifier are made up here, so that nothing needs downloading: points are scattered around a few
centres, and the model finds the nearest centre. A model from `strida.load` travels in the same way.
"""

from typing import Any

import numpy as np
import ray

import strida
from strida import expr as E

ROWS, FEATURES, CLASSES = 20_000, 32, 10


class Scorer:
    """Each worker makes one of these, so it compiles the model once and then takes batches of any length."""

    def __init__(self, model: strida.Model) -> None:
        self.model = model

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {"label": batch["label"], **self.model.run({"features": batch["features"]})}


def main() -> None:
    rng = np.random.default_rng(0)
    centres = rng.standard_normal((CLASSES, FEATURES), np.float32)

    features = E.input("features", ("batch", FEATURES))
    distances = ((features[:, None] - centres) ** 2).sum(-1)
    # Ray gives each worker one core, so more threads would only take turns.
    model = strida.build({"predicted": distances.argmin(-1)}, threads=1)

    def make_rows(batch: dict[str, Any]) -> dict[str, Any]:
        labels = batch["id"] % CLASSES
        noise = np.random.default_rng(batch["id"][0]).standard_normal((len(labels), FEATURES), np.float32)
        return {"features": centres[labels] + 1.5 * noise, "label": labels}

    rows = ray.data.range(ROWS).map_batches(make_rows).materialize()
    workers = ray.data.ActorPoolStrategy(min_size=1, max_size=2)
    scored = rows.map_batches(Scorer, fn_constructor_args=(model,), batch_size=1024, num_cpus=1, compute=workers)
    right = sum(int((batch["predicted"] == batch["label"]).sum()) for batch in scored.iter_batches())
    print(f"{right:,} of {ROWS:,} rows got their own label")


if __name__ == "__main__":
    main()
