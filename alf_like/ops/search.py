"""Monte Carlo tree search with any model, for a whole batch at once. Both searches compile.

A model is a function `step(state, action) -> Leaf`, which is called once for each simulation.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from alf_like.core.nest import Nest, flatten, map_structure
from alf_like.ops import _tree
from alf_like.ops._tree import Trees
from alf_like.ops.masking import mask_illegal
from alf_like.ops.noise import dirichlet_noise, gumbel_noise


class Root(NamedTuple):
    """Where a search starts: a nest of `[B, ...]`, `[B]`, and `[B, A]` twice."""

    state: Nest
    value: Tensor
    logits: Tensor
    action_mask: Tensor | None = None


class Leaf(NamedTuple):
    """Where an action leads. Its Q value is `reward + discount * value`, each `[B]`.

    `reward` is the mover's and `value` that of whoever moves next, so `discount` is negative where
    the turn passes to an opponent. It is 0 at an ending. A logit of `-inf` rules an action out.
    """

    state: Nest
    value: Tensor
    logits: Tensor
    reward: Tensor
    discount: Tensor


class Plan(NamedTuple):
    """The action to take, `[B]`; the improved policy, `[B, A]`; its value; each action's visits."""

    action: Tensor
    policy: Tensor
    value: Tensor
    visit_counts: Tensor


Step = Callable[[Nest, Tensor], Leaf]


@torch.no_grad()
def puct_search(
    root: Root,
    step: Step,
    num_simulations: int,
    *,
    temperature: Tensor | float = 0.0,
    exploration_fraction: Tensor | float | None = None,
    dirichlet_alpha: float = 0.3,
    pb_c_init: float = 1.25,
    pb_c_base: float = 19652.0,
    normalize_over_tree: bool = False,
    known_value_bounds: tuple[float, float] | None = None,
) -> Plan:
    """MuZero's search (Schrittwieser et al., 2020, appendix B).

    Args:
        temperature: An action's chance follows `visits ** (1 / temperature)`.
        exploration_fraction: The share of Dirichlet noise in the root's prior.
        normalize_over_tree: Whether Q values are scaled to [0, 1] by the range of all in the tree
            so far, as in the paper, or by that of a node's own value and its children.
        known_value_bounds: The range that a tree starts with.
    """
    logits, mask = _legal_logits(root)
    prior = logits.softmax(-1)
    if exploration_fraction is not None:
        prior = prior + _on_host(exploration_fraction) * (
            dirichlet_noise(dirichlet_alpha, mask) - prior
        )
    trees = Trees.from_roots(prior, root.value.cpu(), num_simulations)
    if known_value_bounds is not None:
        trees.bounds.copy_(torch.tensor(known_value_bounds))

    def descend(_: int) -> Tensor:
        return _tree.descend_by_puct(
            *trees[:3], trees.bounds, normalize_over_tree, pb_c_init, pb_c_base
        )

    _grow(trees, root.state, step, descend)
    visits = trees.root_visits()
    score = visits.log() + 1e-9 * prior  # The prior breaks ties.
    if isinstance(temperature, Tensor) or temperature:
        score = score + _on_host(temperature) * gumbel_noise(prior.shape)
    value = trees.nodes[:, 0, _tree.MEAN]
    return _plan(root, score.argmax(-1), visits / num_simulations, value, visits)


@torch.no_grad()
def gumbel_search(
    root: Root,
    step: Step,
    num_simulations: int,
    *,
    temperature: Tensor | float = 0.0,
    max_considered_actions: int = 16,
    c_visit: float = 50.0,
    c_scale: float = 0.1,
) -> Plan:
    """Gumbel MuZero's (Danihelka et al., 2022), which improves the policy with few simulations.

    It draws actions without replacement, and halves them in rounds. A Q value, scaled to [0, 1]
    among its siblings, adds `(c_visit + the most visits) * c_scale` times itself to the logit.

    Args:
        temperature: The scale of the Gumbel noise on the root's logits. The paper explores with 1.
    """
    logits, mask = _legal_logits(root)
    trees = Trees.from_roots(logits.softmax(-1), root.value.cpu(), num_simulations)
    scores = logits
    if isinstance(temperature, Tensor) or temperature:
        scores = logits + _on_host(temperature) * gumbel_noise(logits.shape)
    most = min(max_considered_actions, logits.shape[1], num_simulations)
    table = torch.tensor(_halving_quotas(most, num_simulations))
    quotas = table.index_select(0, mask.sum(-1).clamp(max=most)).T.contiguous()

    def descend(simulation: int) -> Tensor:
        return _tree.descend_by_gumbel(*trees[:3], scores, quotas[simulation], c_visit, c_scale)

    _grow(trees, root.state, step, descend)
    visits, q = trees.root_visits(), _tree.completed_root_values(*trees[:3])
    low, high, most_visits = q.amin(1, True), q.amax(1, True), visits.amax(1, True)
    bonus = (c_visit + most_visits) * c_scale * q / (high - low).clamp(min=_tree.LEAST_RANGE)
    action = torch.where(visits == most_visits, scores + bonus, -math.inf).argmax(-1)
    policy = (logits + bonus).softmax(-1)
    return _plan(root, action, policy, (policy * q).sum(-1), visits)


@functools.cache
def _halving_quotas(most: int, num_simulations: int) -> list[list[int]]:
    """For 0 to `most` actions: how many visits the action of each simulation has had before."""
    table = []
    for num_actions in range(most + 1):
        quotas: list[int] = []
        left, level = max(num_actions, 1), 0
        num_rounds = max(1, math.ceil(math.log2(left)))
        while len(quotas) < num_simulations:
            for _ in range(max(1, num_simulations // (num_rounds * left))):
                quotas += [level] * left
                level += 1
            left = min(left, max(2, left // 2))
        table.append(quotas[:num_simulations])
    return table


def _on_host(number: Tensor | float) -> Tensor | float:
    return number.cpu() if isinstance(number, Tensor) else number


def _legal_logits(root: Root) -> tuple[Tensor, Tensor]:
    logits = mask_illegal(root.logits.double(), root.action_mask).cpu().contiguous()
    return logits, logits > -1e29


def _grow(trees: Trees, state: Nest, step: Step, descend: Callable[[int], Tensor]) -> None:
    size, num_nodes = trees.parents.shape
    device = flatten(state)[0].device
    states = map_structure(lambda leaf: leaf.new_empty(num_nodes * size, *leaf.shape[1:]), state)
    rows = torch.arange(size, device=device)

    def store(node: int, state: Nest) -> None:
        map_structure(lambda kept, new: kept[node * size :][:size].copy_(new), states, state)

    store(0, state)
    for simulation in range(num_nodes - 1):
        ends = descend(simulation)
        parent, action = ends.to(device)
        index = parent * size + rows
        leaf = step(map_structure(lambda kept, i=index: kept.index_select(0, i), states), action)
        store(simulation + 1, leaf.state)
        trees.priors[:, simulation + 1].copy_(leaf.logits.softmax(-1, torch.float32))
        numbers = torch.stack([leaf.value, leaf.reward, leaf.discount]).to("cpu", torch.float64)
        if numbers.shape != (3, size):
            raise ValueError(f"a Leaf's value, reward and discount must have the shape ({size},)")
        _tree.back_up(trees.children, trees.nodes, trees.parents, trees.bounds, ends, numbers)


def _plan(root: Root, action: Tensor, policy: Tensor, value: Tensor, visits: Tensor) -> Plan:
    like = root.value
    action, visits = action.to(like.device), visits.to(like.device, torch.int64)
    return Plan(action, policy.to(like), value.to(like, copy=True), visits)
