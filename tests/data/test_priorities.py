import math

import pytest
import torch
from graphs import compiled
from hypothesis import given
from hypothesis import strategies as st

from alf_like.data._replay.priorities import Priorities
from alf_like.data._replay.sum_tree import SumTree

EVERY = torch.tensor(True)


def drawn(tree, shares):
    tree.prepare()
    return tree.draw(torch.as_tensor(shares, dtype=torch.float64))


@given(st.sampled_from([1, 7, 32, 33, 1025, 40_000]), st.integers(0, 10**6))
def test_tree_finds_the_slots_that_a_running_sum_does(size, seed):
    torch.manual_seed(seed)
    tree, weights = SumTree(size, 20), torch.zeros(size, dtype=torch.float64)
    for longest in (3, size, 200):
        slots, first = torch.randint(size, [20]), int(torch.randint(size, []))
        weights[slots] = values = torch.randint(9, [20]).double()
        tree.set(slots, values)
        end = min(size, first + longest)
        weights[first:end] = longest
        tree.fill(first, end, longest)
        shares = torch.rand(100, dtype=torch.float64)
        expected = torch.searchsorted(weights.cumsum(0), shares * weights.sum(), right=True)
        assert torch.equal(drawn(tree, shares), expected)


def test_a_million_updates_leave_the_sum_exact_and_no_empty_slot_is_drawn():
    torch.manual_seed(0)
    tree, edges = SumTree(100_000, 1000), torch.tensor([0, 1 - 2**-53, 1], dtype=torch.float64)

    def step():
        tree.set(torch.randint(50_000, [1000]), 10 ** (9 * torch.rand(1000) - 6))
        return drawn(tree, torch.cat([edges, torch.rand(20)]))

    assert all(tree.weights[step()].all() for _ in range(1000))
    root = tree._levels[-1].sum().item()
    assert root == pytest.approx(math.fsum(tree.weights.tolist()), rel=1e-12)
    tree.fill(0, 50_000, 0.0)
    tree.fill(7, 8, 1e-6)
    assert drawn(tree, edges).tolist() == [7] * 3 and tree._levels[-1].sum() == 1e-6


def test_a_compiled_tree_has_the_bits_of_an_eager_one():
    torch.manual_seed(0)
    trees, slots, weights = (
        [SumTree(5000, 50) for _ in "ab"],
        torch.zeros(50).long(),
        torch.ones(50),
    )
    shares = torch.rand(50, dtype=torch.float64)

    def step(tree):
        tree.set(slots, weights)
        return [tree.draw(shares), tree._levels[-1]]

    program = compiled(lambda: step(trees[0]))
    assert not program.left_to_torch
    for _ in range(50):
        slots.random_(5000), weights.log_normal_(0, 9)
        assert all(map(torch.equal, program(), step(trees[1])))


def draw(priorities, count, beta=0.0, is_used=EVERY):
    priorities.prepare()
    slots = priorities.draw((torch.arange(count) + 0.5).double() / count)
    return slots, priorities.importance(slots, beta, is_used)


def chances(priorities):
    slots, counts = draw(priorities, 6000)[0].unique(return_counts=True)
    return dict(zip(slots.tolist(), (counts / 6000).tolist()))


def test_windows_are_drawn_by_weight_and_importance_undoes_that():
    priorities = Priorities(20, 5)
    priorities.follow(33, 37)
    slots, weights = torch.tensor([13, 14, 15, 16, 16]), torch.tensor([1.0, 0, 4, 5, 99])
    priorities.update(slots, weights, weights < 99)
    assert chances(priorities) == pytest.approx({13: 0.1, 15: 0.4, 16: 0.5}, abs=1e-3)
    found = dict(zip(*(part.tolist() for part in draw(priorities, 10, 0.5))))
    assert found == pytest.approx({13: 1, 15: 4**-0.5, 16: 5**-0.5})
    _, importance = draw(priorities, 10, 1.0, torch.arange(10) > 0)
    assert importance[1:].tolist() == pytest.approx([1] * 4 + [0.8] * 5)


@given(st.lists(st.tuples(st.integers(0, 140), st.integers(1, 20)), min_size=1, max_size=10))
def test_only_stored_windows_are_drawn_and_new_ones_get_the_highest_weight_so_far(moves):
    priorities, weights, highest, end = Priorities(70, 1), {}, 1, 0
    for added, weight in moves:
        end += added + 1
        priorities.follow(max(0, end - 60), end)
        weights = {p: weights.get(p, highest) for p in range(max(0, end - 60), end)}
        draw(priorities, 1)
        priorities.update(torch.tensor([(end - 1) % 70]), torch.tensor([1.0 * weight]), EVERY)
        weights[end - 1], highest = weight, max(highest, weight)
    expected = {position % 70: w / sum(weights.values()) for position, w in weights.items()}
    assert chances(priorities) == pytest.approx(expected, abs=1e-3)


def test_saved_weights_carry_over_to_another_length_or_window():
    saved, restored = Priorities(4, 4), Priorities(9, 4)
    saved.follow(6, 10)
    saved.update(torch.arange(6, 10) % 4, torch.tensor([4.0, 1, 2, 3]), EVERY)
    restored.follow(7, 11)
    restored.load_state_dict(saved.state_dict())
    assert chances(restored) == pytest.approx({7: 0.1, 8: 0.2, 0: 0.3, 1: 0.4}, abs=1e-3)
