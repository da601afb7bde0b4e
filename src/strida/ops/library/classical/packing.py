"""Turns decision trees, with any of ONNX's tests, into the tables of the Forest primitive, which has just one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from strida.errors import ModelError
from strida.ir import build, guards
from strida.ir.dtypes import Array, DType
from strida.ir.primitives import Combine, Forest
from strida.ir.tensor import Tensor, constant, empty
from strida.ops.library.classical.keys import bounds_of, key_type, keys_of

MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER")
LEQ, LT, GTE, GT, EQ, NEQ, MEMBER = range(len(MODES))


class Trees(NamedTuple):
    """A node is the number of a branch, or `~n` for the leaf n."""

    roots: Array
    # For each branch:
    features: Array
    modes: Array
    thresholds: Array
    missing_is_true: Array
    children: Array  # [branches, 2]: where true and false lead
    members: Mapping[int, Array]
    leaf_count: int
    # For each weight:
    leaves: Array
    targets: Array
    weights: Array


class _Splits(NamedTuple):
    """Branches that ask only whether a key is above a bound."""

    features: Array
    missing_is_above: Array
    bounds: Array
    children: Array  # [splits, 2]: for the keys up to the bound, and for those above it


def predict(x: Tensor, trees: Trees, targets: int, op: Combine) -> Tensor:
    """[rows, targets]: the weights of the leaves that each row reaches, combined in the order of the trees."""
    _check(trees, x, targets)
    if x.is_empty:
        return empty((x.shape[0], targets), x.dtype)
    splits = _as_splits(trees, x.dtype)
    levels = _levels(splits.children)
    roots, leaves = _grouped(trees, _targets_of_trees(trees, splits.children, levels), targets, op, x.dtype)
    # A feature gets a column for each side to which its missing values go, so that no node has to test for them.
    codes, columns = np.unique(2 * splits.features + splits.missing_is_above, return_inverse=True)
    codes = codes if len(codes) else np.zeros(1, np.int64)
    unsigned = key_type(x.dtype)
    missing = (codes % 2).astype(unsigned) * np.iinfo(unsigned).max
    keys = keys_of(build.take(x, constant(codes // 2), 1), missing).dense()
    nodes, starts = _node_table(splits, columns, roots.ravel())
    operands = keys, constant(nodes), constant(starts.reshape(roots.shape)), constant(leaves)
    forest = Forest(x.dtype, (x.shape[0], len(roots), leaves.shape[1]), operands, op, len(levels))
    return forest.tensor.reshape((x.shape[0], targets))


def _check(trees: Trees, x: Tensor, targets: int) -> None:
    """Kernels trust the tables."""
    nodes = np.append(trees.roots, trees.children)
    if not len(trees.roots) or targets < 1:
        raise ModelError(f"it has {len(trees.roots)} trees and {targets} targets")
    for name, values, low, end in (
        ("node", nodes[nodes >= 0], 0, len(trees.children)),
        ("leaf", ~nodes[nodes < 0], 0, trees.leaf_count),
        ("mode", trees.modes, 0, len(MODES)),
        ("target", trees.targets, 0, targets),
        ("feature", trees.features, 0, 2**31),
    ):
        if (outside := values[(values < low) | (values >= end)]).size:
            raise ModelError(f"there is no {name} {outside[0]}")
    if not guards.within((last := int(trees.features.max(initial=0))) + 1, x.shape[1]):
        raise ModelError(f"it tests the feature {last}, but the input is {list(x.shape)}")


def _as_splits(trees: Trees, dtype: DType) -> _Splits:
    below, up_to = bounds_of(trees.thresholds, dtype)
    infinity = int(bounds_of(np.array([np.inf]), dtype)[1][0])
    true_is_above = np.isin(trees.modes, (GTE, GT))
    bounds = np.where(np.isin(trees.modes, (LT, GTE)), below, up_to)
    bounds[np.isnan(trees.thresholds) & true_is_above] = infinity
    children = np.where(true_is_above[:, None], trees.children[:, ::-1], trees.children)
    splits = _Splits(trees.features, (trees.missing_is_true == true_is_above) | (trees.modes >= EQ), bounds, children)
    added: list[tuple[int, int, int, int]] = []  # feature, bound and children

    def search(feature: int, edges: list[int], outcomes: list[int]) -> int:
        """A binary search for the interval between edges in which a key lies."""
        if not edges:
            return outcomes[0]
        half = len(edges) // 2
        low = search(feature, edges[:half], outcomes[: half + 1])
        high = search(feature, edges[half + 1 :], outcomes[half + 1 :])
        added.append((feature, edges[half], low, high))
        return len(children) + len(added) - 1

    sets = [np.unique(values[~np.isnan(values)]) for values in trees.members.values()]
    pairs = np.stack(bounds_of(np.concatenate([np.zeros(0), *sets]), dtype), 1)
    intervals = dict(zip(trees.members, np.split(pairs, np.cumsum(list(map(len, sets)))), strict=False))
    for branch in np.flatnonzero(trees.modes >= EQ).tolist():
        mode, (inside, outside) = trees.modes[branch], trees.children[branch].tolist()
        edges = intervals[branch].ravel().tolist() if mode == MEMBER else [int(below[branch]), int(up_to[branch])]
        if mode == NEQ:  # NaN differs from everything
            inside, outside = outside, inside
        elif trees.missing_is_true[branch]:
            edges.append(infinity)
        edges = edges or [2 ** (8 * dtype.itemsize) - 1]
        search(int(trees.features[branch]), edges, [outside, inside] * len(edges))
        _, bounds[branch], *children[branch] = added.pop()
    extra = np.array(added, object).reshape(-1, 4)
    more = extra[:, 0], np.ones(len(extra)), extra[:, 1], extra[:, 2:]
    return _Splits(*(np.concatenate([old, new.astype(old.dtype)]) for old, new in zip(splits, more, strict=True)))


def _levels(children: Array) -> list[Array]:
    """The splits, each in a later level than all that lead to it."""
    parents = np.bincount(children[children >= 0], minlength=len(children))
    levels, level = [], np.flatnonzero(parents == 0)
    while level.size:
        levels.append(level)
        reached, counts = np.unique(children[level], return_counts=True)
        reached, counts = reached[reached >= 0], counts[reached >= 0]
        parents[reached] -= counts
        level = reached[parents[reached] == 0]
    if parents.any():
        raise ModelError("the nodes of a tree lead in a circle")
    return levels


def _targets_of_trees(trees: Trees, children: Array, levels: list[Array]) -> Array | None:
    """The one target to which each tree adds, if there is one for all of them, as in boosting."""
    # The least target under each node, and the least of their negatives. Leaves count from the end.
    least = np.full((len(children) + trees.leaf_count, 2), np.iinfo(np.int64).max)
    np.minimum.at(least, ~trees.leaves, trees.targets[:, None] * [1, -1])
    for level in reversed(levels):
        least[level] = least[children[level]].min(1)
    first, last = least[trees.roots, 0], -least[trees.roots, 1]
    return None if (first < last).any() else np.maximum(last, 0)


def _grouped(trees: Trees, owners: Array | None, targets: int, op: Combine, dtype: DType) -> tuple[Array, Array]:
    """The roots [groups, trees] and the leaves [leaves, width]. A leaf that changes nothing fills short groups."""
    leaves = np.full((trees.leaf_count + 1, targets if owners is None else 1), build.identity_of(op, dtype), dtype)
    combine: np.ufunc = {"add": np.add, "max": np.maximum, "min": np.minimum}[op]
    combine.at(leaves, (trees.leaves, trees.targets % leaves.shape[1]), trees.weights.astype(dtype))
    if owners is None:
        return trees.roots[None], leaves
    counts = np.bincount(owners, minlength=targets)
    roots = np.full((targets, counts.max()), ~trees.leaf_count)
    roots[np.arange(counts.max()) < counts[:, None]] = trees.roots[np.argsort(owners, kind="stable")]
    return roots, leaves


def _node_table(splits: _Splits, columns: Array, roots: Array) -> tuple[Array, Array]:
    """The pair n holds the children of the split n, and the roots follow. Gives the table and the roots' places."""
    nodes = np.concatenate([splits.children.ravel(), roots, roots[:1]])
    nodes = nodes[: len(nodes) // 2 * 2]
    places = np.arange(len(nodes)) // 2 * Forest.PAIR + np.arange(len(nodes)) % 2
    unsigned, is_split = splits.bounds.dtype, nodes >= 0
    table = np.zeros(len(nodes) // 2 * Forest.PAIR, unsigned)
    split, at = nodes[is_split], places[is_split]
    table[at + Forest.BOUND], table[at + Forest.COLUMN] = splits.bounds[split], columns[split]
    table[at + Forest.CHILD] = split * Forest.PAIR
    leaf, at = ~nodes[~is_split], places[~is_split]
    table[at + Forest.BOUND], table[at + Forest.CHILD] = np.iinfo(unsigned).max, at
    table[at + Forest.LEAF] = 2 * leaf + 1
    return table.reshape(-1, 4, 2), places[splits.children.size :][: len(roots)].astype(unsigned)
