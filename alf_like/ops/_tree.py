"""A batch of search trees in preallocated arrays, and the walks through them.

A walk's length depends on values, so no graph can hold its steps. Each walk is therefore one torch
operation. Here they are written in NumPy; `_capture/cpu/tree.h` has them for compiled graphs.
Trees stay on the CPU and in float64, so both make the same choices.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_Array = np.ndarray[Any, Any]

# A node's fields. REWARD and DISCOUNT are those of the edge that leads to it.
COUNT, MEAN, ESTIMATE, REWARD, DISCOUNT = range(5)
LEAST_RANGE = 1e-8
_LEAST_PRIOR = 1e-38


class Trees(NamedTuple):
    """Node 0 is a root, and simulation n adds node n + 1.

    Attributes:
        children: `[B, N, A]`; 0 where there is none.
        priors: `[B, N, A]`. An action whose prior is 0 is never chosen.
        nodes: `[B, N, 5]`.
        parents: `[B, N]`.
        bounds: `[B, 2]`: the lowest and the highest Q value of each tree so far.
    """

    children: Tensor
    priors: Tensor
    nodes: Tensor
    parents: Tensor
    bounds: Tensor

    @classmethod
    def from_roots(cls, prior: Tensor, value: Tensor, num_simulations: int) -> "Trees":
        size, num_actions = prior.shape
        shape = (size, num_simulations + 1)
        trees = cls(
            torch.zeros(*shape, num_actions, dtype=torch.int32),
            torch.empty(*shape, num_actions, dtype=torch.float64),
            torch.zeros(*shape, 5, dtype=torch.float64),
            torch.zeros(shape, dtype=torch.int32),
            torch.empty(size, 2, dtype=torch.float64),
        )
        trees.priors[:, 0].copy_(prior)
        trees.nodes[:, 0, COUNT].fill_(1)
        trees.nodes[:, 0, MEAN : ESTIMATE + 1].copy_(value.unsqueeze(1))
        trees.bounds.copy_(value.unsqueeze(1))
        return trees

    def root_visits(self) -> Tensor:
        child = self.children[:, 0].long()
        return torch.where(child > 0, self.nodes[..., COUNT].gather(1, child), 0)


_library = torch.library.Library("alf_like", "DEF")


def _operation(signature: str) -> Callable[[Callable[..., Any]], Any]:
    """Registers a function of arrays, the first of which are those of `Trees`, with torch."""

    def register(function: Callable[..., Any]) -> Any:
        def on_tensors(*arguments: Any) -> Tensor | None:
            with np.errstate(all="ignore"):
                result = function(*(a.numpy() if isinstance(a, Tensor) else a for a in arguments))
            return None if result is None else torch.from_numpy(result)

        _library.define(function.__name__ + signature)
        _library.impl(function.__name__, on_tensors, "CPU")
        return getattr(torch.ops.alf_like, function.__name__).default

    return register


def _edges(children: _Array, nodes: _Array, rows: _Array, node: _Array) -> tuple[_Array, _Array]:
    """The visits and the Q value of each action, `[len(rows), A]`. Unvisited, Q is meaningless."""
    child = children[rows, node]
    below = nodes[rows[:, None], child]
    q = below[..., REWARD] + below[..., DISCOUNT] * below[..., MEAN]
    return below[..., COUNT] * (child > 0), q


def _descend(children: _Array, choose: Callable[[_Array, _Array], _Array]) -> _Array:
    """`[2, B]`: the node and the action at which each tree's path leaves it."""
    rows = np.arange(len(children))
    node, ends = np.zeros_like(rows), np.empty((2, len(rows)), np.int64)
    while len(rows):
        action = choose(rows, node).argmax(1)
        ends[0, rows], ends[1, rows] = node, action
        child = children[rows, node, action]
        goes_on = child > 0
        rows, node = rows[goes_on], child[goes_on]
    return ends


_READ = "Tensor children, Tensor priors, Tensor nodes"


@_operation(f"({_READ}, Tensor bounds, bool per_tree, float c_init, float c_base) -> Tensor")
def descend_by_puct(
    children: _Array,
    priors: _Array,
    nodes: _Array,
    bounds: _Array,
    per_tree: bool,
    c_init: float,
    c_base: float,
) -> _Array:
    def scores(rows: _Array, node: _Array) -> _Array:
        visits, q = _edges(children, nodes, rows, node)
        own, is_visited = nodes[rows, node], visits > 0
        count, mean = own[:, COUNT, None], own[:, MEAN, None]
        if per_tree:
            low, high = bounds[rows, :1], bounds[rows, 1:]
        else:
            known = np.where(is_visited, q, mean)
            low = np.minimum(known.min(1, keepdims=True), mean)
            high = np.maximum(known.max(1, keepdims=True), mean)
        value = np.where(is_visited, (q - low) / np.maximum(high - low, LEAST_RANGE), 0)
        weight = np.sqrt(count) * (c_init + np.log((count + c_base + 1) / c_base))
        return value + weight * priors[rows, node] / (1 + visits)

    return _descend(children, scores)


def _completed(visits: _Array, q: _Array, prior: _Array, estimate: _Array) -> _Array:
    """Q, with the mixed value of Danihelka et al. (2022, equation 33) where it is unvisited."""
    weight = np.maximum(prior, _LEAST_PRIOR) * (visits > 0)
    mean = (weight * q).sum(1) / np.maximum(weight.sum(1), _LEAST_PRIOR)
    total = visits.sum(1)
    return np.where(visits > 0, q, ((estimate + total * mean) / (1 + total))[:, None])


@_operation(f"({_READ}) -> Tensor")
def completed_root_values(children: _Array, priors: _Array, nodes: _Array) -> _Array:
    rows = np.arange(len(children))
    visits, q = _edges(children, nodes, rows, np.zeros_like(rows))
    return _completed(visits, q, priors[:, 0], nodes[:, 0, ESTIMATE])


@_operation(f"({_READ}, Tensor root_scores, Tensor quota, float c_visit, float c_scale) -> Tensor")
def descend_by_gumbel(
    children: _Array,
    priors: _Array,
    nodes: _Array,
    root_scores: _Array,
    quota: _Array,
    c_visit: float,
    c_scale: float,
) -> _Array:
    """At a root, only the actions that have had `quota` visits compete."""

    def scores(rows: _Array, node: _Array) -> _Array:
        (visits, q), prior = _edges(children, nodes, rows, node), priors[rows, node]
        q = _completed(visits, q, prior, nodes[rows, node, ESTIMATE])
        low, high = q.min(1, keepdims=True), q.max(1, keepdims=True)
        scale = (c_visit + visits.max(1, keepdims=True)) * c_scale
        bonus = scale * (q - high) / np.maximum(high - low, LEAST_RANGE)
        if not node[0]:
            return np.where(visits == quota[:, None], root_scores + bonus, -np.inf)
        improved = prior * np.exp(bonus)
        share = visits / (1 + visits.sum(1, keepdims=True))
        return improved / improved.sum(1, keepdims=True) - share

    return _descend(children, scores)


@_operation(
    "(Tensor(a!) children, Tensor(b!) nodes, Tensor(c!) parents, Tensor(d!) bounds, Tensor ends, "
    "Tensor leaves) -> ()"
)
def back_up(
    children: _Array, nodes: _Array, parents: _Array, bounds: _Array, ends: _Array, leaves: _Array
) -> None:
    """Adds a node at each of `ends`. `leaves`, `[3, B]`, has their value, reward and discount."""
    rows, new = np.arange(len(children)), int(nodes[0, 0, COUNT])
    children[rows, ends[0], ends[1]], parents[:, new] = new, ends[0]
    nodes[:, new, MEAN], nodes[:, new, ESTIMATE:] = leaves[0], leaves.T
    node, value = np.full_like(rows, new), leaves[0]
    while len(rows):
        count, mean, _, reward, discount = nodes[rows, node].T
        mean = (mean * count + value) / (count + 1)
        nodes[rows, node, COUNT], nodes[rows, node, MEAN] = count + 1, mean
        has_parent = node > 0
        q, value = (reward + discount * mean)[has_parent], (reward + discount * value)[has_parent]
        rows, node = rows[has_parent], parents[rows, node][has_parent]
        bounds[rows, 0] = np.minimum(bounds[rows, 0], q)
        bounds[rows, 1] = np.maximum(bounds[rows, 1], q)
