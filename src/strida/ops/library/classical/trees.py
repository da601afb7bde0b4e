"""Ensembles of decision trees: random forests and gradient boosting."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from strida.errors import ModelError
from strida.ir import build
from strida.ir.dtypes import FLOAT32, FLOAT64, INT64, Array, DType
from strida.ir.graph import ML, Node
from strida.ir.primitives import Combine
from strida.ir.tensor import Tensor, constant
from strida.ops.library.classical import scores as s
from strida.ops.library.classical.packing import MEMBER, MODES, Trees, predict
from strida.ops.registry import operator

_AGGREGATES: dict[str, Combine] = {"AVERAGE": "add", "SUM": "add", "MIN": "min", "MAX": "max"}
_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_LEAF = -1
_MODE_NUMBERS = {"LEAF": _LEAF} | {mode: number for number, mode in enumerate(MODES[:MEMBER])}
# The attributes that are read as arrays. Those of floats may also come as a tensor.
_LISTS = [
    *(f"nodes_{name}" for name in ("treeids", "nodeids", "featureids", "modes", "missing_value_tracks_true")),
    *(f"nodes_{side}{name}" for side in ("true", "false") for name in ("nodeids", "leafs")),
    *(f"{kind}_{name}" for kind in ("class", "target") for name in ("treeids", "nodeids", "ids")),
    *("tree_roots", "nodes_splits", "membership_values", "leaf_targetids", "leaf_weights"),
    *(
        name + form
        for name in ("nodes_values", "nodes_hitrates", "base_values", "class_weights", "target_weights")
        for form in ("", "_as_tensor")
    ),
]


@operator("TreeEnsemble", domain=ML, widen=True, ignored=_LISTS)
def ensemble(x: Tensor, *, n_targets: int, aggregate_function: int = 1, post_transform: int = 0, node: Node) -> Tensor:
    if aggregate_function not in range(len(_AGGREGATES)) or post_transform not in range(len(_TRANSFORMS)):
        raise ModelError(f"there is no aggregate_function {aggregate_function} or no post_transform {post_transform}")
    scores = _aggregated(x, _indexed_trees(node.attributes), n_targets, list(_AGGREGATES)[aggregate_function])
    return s.transformed(scores, _TRANSFORMS[post_transform])


@operator("TreeEnsembleRegressor", domain=ML, ignored=_LISTS)
def regress(
    x: Tensor, *, n_targets: int, aggregate_function: str = "SUM", post_transform: str = "NONE", node: Node
) -> Tensor:
    trees = _listed_trees(node.attributes, "target")
    if n_targets == 1:  # only a leaf's first weight counts; skl2onnx repeats it when it exports decision paths
        leaves, first = np.unique(trees.leaves, return_index=True)
        trees = trees._replace(leaves=leaves, targets=trees.targets[first], weights=trees.weights[first])
    scores = _aggregated(x, trees, n_targets, aggregate_function)
    scores = _with_base(scores, _array(node.attributes, "base_values", FLOAT64))
    return s.transformed(scores, post_transform).cast(FLOAT32)


@operator("TreeEnsembleClassifier", domain=ML, ignored=[*_LISTS, *s.LABELS])
def classify(x: Tensor, *, post_transform: str = "NONE", node: Node) -> tuple[Tensor, Tensor]:
    labels, trees = s.class_labels(node), _listed_trees(node.attributes, "class")
    base = _array(node.attributes, "base_values", FLOAT64)
    # Of two classes, often just one is scored: by its chance if no weight is negative, and else by a margin.
    is_chance = post_transform != "LOGISTIC" and bool((trees.weights >= 0).all())
    if len(labels) == 2 and not trees.targets.any():
        score = _with_base(_aggregated(x, trees, 1, "SUM"), base[:1])
        index, scores = s.exceeds(score, 0.5 * is_chance), s.of_two_classes(score, post_transform, is_chance)
    else:
        scores = _with_base(_aggregated(x, trees, len(labels), "SUM"), base)
        only_second = len(labels) == 2 and trees.targets.all()
        index = s.exceeds(scores.slice(1, 1, 1), 0.5 * is_chance) if only_second else s.best(scores)
        scores = s.transformed(scores, post_transform)
    return s.labelled(index, labels), scores.cast(FLOAT32)


def _aggregated(x: Tensor, trees: Trees, targets: int, function: str) -> Tensor:
    if function not in _AGGREGATES:
        raise ModelError(f'there is no aggregate_function "{function}"')
    op = _AGGREGATES[function]
    scores = predict(s.as_rows(x).cast(FLOAT64 if x.dtype == FLOAT64 else FLOAT32), trees, targets, op)
    if op != "add":  # a target that no leaf names scores 0
        return build.where(scores.eq(build.identity_of(op, scores.dtype)), 0, scores)
    return scores / len(trees.roots) if function == "AVERAGE" else scores


def _with_base(scores: Tensor, base: Array) -> Tensor:
    return scores + constant(base, scores.dtype).broadcast(scores.shape[1:]) if len(base) else scores


def _array(attributes: Mapping[str, Any], name: str, dtype: DType = INT64) -> Array:
    return np.ravel(np.asarray(attributes.get(f"{name}_as_tensor", attributes.get(name, ())), dtype))


def _node_lists(attributes: Mapping[str, Any], count: int, *names: str) -> list[Array]:
    """The named lists of integers, and then whether a missing value passes each node's test."""
    lists = [_array(attributes, f"nodes_{name}") for name in names]
    missing = _array(attributes, "nodes_missing_value_tracks_true")
    lists.append(missing != 0 if len(missing) else np.zeros(count, bool))
    if any(len(each) != count for each in lists):
        raise ModelError("the lists that describe its nodes differ in length")
    return lists


def _indexed_trees(attributes: Mapping[str, Any]) -> Trees:
    """TreeEnsemble lists branches and leaves apart, and names them by position."""
    thresholds = _array(attributes, "nodes_splits", FLOAT64)
    names = "featureids", "modes", "truenodeids", "falsenodeids", "trueleafs", "falseleafs"
    features, modes, *links, missing = _node_lists(attributes, len(thresholds), *names)
    roots, ids = _array(attributes, "tree_roots"), np.stack(links[:2], 1)
    if (least := np.append(roots, ids).min(initial=0)) < 0:
        raise ModelError(f"there is no node {least}")
    children = np.where(np.stack(links[2:], 1), ~ids, ids)
    values, asking = _array(attributes, "membership_values", FLOAT64), np.flatnonzero(modes == MEMBER).tolist()
    sets = np.split(values, np.flatnonzero(np.isnan(values)) + 1)  # NaN ends each
    if len(sets) - (not len(sets[-1])) != len(asking):
        raise ModelError(f"membership_values does not hold a set for each of {len(asking)} nodes")
    members = dict(zip(asking, sets, strict=False))
    targets, weights = _array(attributes, "leaf_targetids"), _array(attributes, "leaf_weights", FLOAT64)
    if len(targets) != len(weights):
        raise ModelError("leaf_targetids and leaf_weights differ in length")
    leaves = np.arange(len(weights))
    return Trees(roots, features, modes, thresholds, missing, children, members, len(leaves), leaves, targets, weights)


def _listed_trees(attributes: Mapping[str, Any], kind: str) -> Trees:
    """The older operators list all nodes together, and name each by a tree's id and its own."""
    thresholds = _array(attributes, "nodes_values", FLOAT64)
    modes = np.array([_MODE_NUMBERS.get(mode, len(MODES)) for mode in attributes.get("nodes_modes", ())], INT64)
    names = "treeids", "nodeids", "featureids", "truenodeids", "falsenodeids"
    tree_ids, node_ids, features, if_true, if_false, missing = _node_lists(attributes, len(modes), *names)
    owners, holders, targets = (_array(attributes, f"{kind}_{name}") for name in ("treeids", "nodeids", "ids"))
    weights = _array(attributes, f"{kind}_weights", FLOAT64)
    if len(thresholds) != len(modes) or not len(owners) == len(holders) == len(targets) == len(weights):
        raise ModelError("the lists that describe its nodes, or its weights, differ in length")
    is_branch = modes != _LEAF
    numbers = np.where(is_branch, np.cumsum(is_branch) - 1, -np.cumsum(~is_branch))
    known, positions = np.unique((tree_ids << 32) + node_ids, return_index=True)

    def find(trees: Array, nodes: Array) -> Array:
        wanted = (trees << 32) + nodes
        if (absent := ~np.isin(wanted, known)).any():
            raise ModelError(f"the tree {trees[absent][0]} has no node {nodes[absent][0]}")
        return np.asarray(numbers[positions[np.searchsorted(known, wanted)]])

    roots = numbers[np.sort(np.unique(tree_ids, return_index=True)[1])]
    children = np.stack([find(tree_ids[is_branch], side[is_branch]) for side in (if_true, if_false)], 1)
    tests = (part[is_branch] for part in (features, modes, thresholds, missing))
    leaves = ~find(owners, holders)
    weighted = (part[leaves >= 0] for part in (leaves, targets, weights))  # some exporters give branches weights too
    return Trees._make((roots, *tests, children, {}, int((~is_branch).sum()), *weighted))
