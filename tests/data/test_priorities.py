import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from alf_like.data._priorities import Priorities
from alf_like.data._sum_tree import SumTree


@given(st.sampled_from([1, 7, 1024, 1025, 40_000]), st.integers(0, 10**6))
def test_tree_finds_the_slots_that_a_running_sum_does(size, seed):
    random, tree, weights = np.random.default_rng(seed), SumTree(size), np.zeros(size)
    for count in (50, 2000, 3):
        slots = random.integers(size, size=count)
        weights[slots] = values = random.integers(0, 9, count) + (np.arange(count) == count - 1)
        tree.set(slots, values)
        shares = random.random(100)
        expected = weights.cumsum().searchsorted(shares * weights.sum(), "right")
        assert tree.find(shares).tolist() == expected.tolist()


def test_a_million_updates_leave_the_sum_exact_and_no_empty_slot_is_drawn():
    random, tree = np.random.default_rng(0), SumTree(100_000)
    edges = np.array([0, 1 - 2**-53, 1])
    for _ in range(2000):
        tree.set(random.integers(50_000, size=500), 10 ** random.uniform(-6, 3, 500))
        assert tree.weights[tree.find(np.concatenate([edges, random.random(20)]))].all()
    assert tree.total == pytest.approx(math.fsum(tree.weights), rel=1e-12)
    tree.set(np.arange(1, 50_000), 0.0)
    tree.set(np.array([0]), 1e-6)
    assert tree.total == 1e-6 and not tree.find(edges).any()


def chances(priorities, count=6000):
    positions, _ = priorities.draw(np.random.default_rng(0).random(count), 0.0)
    return {int(p): n / count for p, n in zip(*np.unique(positions, return_counts=True))}


def test_windows_are_drawn_by_weight_and_importance_undoes_that():
    priorities = Priorities(5)
    priorities.follow(13, 17)
    priorities.update(np.arange(13, 17), np.float32([1, 0, 4, 5]))
    assert chances(priorities) == pytest.approx({13: 0.1, 15: 0.4, 16: 0.5}, abs=1e-3)
    for beta in (0.5, 1):
        found = dict(zip(*priorities.draw(np.full(10, 0.5), beta)))
        assert found == pytest.approx({13: 1, 15: 4**-beta, 16: 5**-beta})


@given(st.lists(st.tuples(st.integers(0, 14), st.integers(1, 20)), min_size=1, max_size=10))
def test_only_stored_windows_are_drawn_and_new_ones_get_the_highest_weight_so_far(moves):
    priorities, weights, highest, end = Priorities(6), {}, 1, 0
    for added, weight in moves:
        end += added + 1
        priorities.follow(max(0, end - 6), end)
        weights = {p: weights.get(p, highest) for p in range(max(0, end - 6), end)}
        priorities.update(np.array([end - 1]), np.float32([weight]))
        weights[end - 1], highest = weight, max(highest, weight)
    expected = {position: w / sum(weights.values()) for position, w in weights.items()}
    assert chances(priorities) == pytest.approx(expected, abs=1e-3)


def test_saved_weights_carry_over_to_another_length_or_window():
    saved, restored = Priorities(4), Priorities(9)
    saved.follow(6, 10)
    saved.update(np.arange(6, 10), np.float32([4, 1, 2, 3]))
    restored.follow(7, 11)
    restored.load_state_dict(saved.state_dict())
    assert chances(restored) == pytest.approx({7: 0.1, 8: 0.2, 9: 0.3, 10: 0.4}, abs=1e-3)
