import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from alf_like import ops


def test_masked_mean_ignores_even_infinite_and_nan_values():
    values = torch.tensor([1.0, math.nan, 4.0, math.inf])
    assert ops.masked_mean(values, values.isfinite()) == 2.5
    assert ops.masked_mean(values, torch.zeros(4, dtype=torch.bool)) == 0


@given(st.lists(st.booleans(), max_size=20), st.integers(0, 99))
def test_masked_normalize_standardises_the_chosen_values_alone(flags, seed):
    torch.manual_seed(seed)
    mask = torch.tensor([True, True, True, *flags])
    values = torch.randn(len(mask), dtype=torch.float64) * 30 + 7
    chosen = values[mask]
    expected = (chosen - chosen.mean()) / chosen.std(correction=0)
    assert_close(ops.masked_normalize(values, mask)[mask], expected)


def test_equal_values_normalize_to_zero():
    assert ops.masked_normalize(torch.ones(3), torch.ones(3, dtype=torch.bool)).tolist() == [0] * 3


def test_select_takes_one_entry_of_each_row():
    values = torch.arange(12).reshape(2, 2, 3)
    assert ops.select(values, torch.tensor([[0, 2], [1, 1]])).tolist() == [[0, 5], [7, 10]]


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.float32])
def test_a_row_without_legal_actions_keeps_its_scores(dtype):
    scores = torch.tensor([[-1e20, 5.0], [1.0, 2.0]])
    masked = ops.mask_illegal(scores, torch.tensor([[1, 0], [0, 0]], dtype=dtype))
    assert masked[0].softmax(-1).tolist() == [1, 0]
    assert masked[1].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("mask", "shares"), [(torch.tensor([1, 0, 1, 0]), [0.5, 0, 0.5, 0]), (None, [0.25] * 4)]
)
def test_random_actions_are_uniform_over_the_legal_ones(mask, shares):
    torch.manual_seed(0)
    actions = ops.random_legal_action(torch.zeros(10_000, 4), mask)
    assert (actions.bincount(minlength=4) / 10_000).tolist() == pytest.approx(shares, rel=0.06)
