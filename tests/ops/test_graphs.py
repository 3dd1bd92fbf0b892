import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from alf_like import ops


@given(st.lists(st.integers(-1, 5), min_size=2, max_size=20))
def test_segment_means_are_those_of_a_loop(numbers):
    ids = torch.tensor([numbers, numbers[::-1]])
    values = torch.arange(ids.numel() * 2.0).view(2, -1, 2)
    means = ops.segment_mean(values, ids, 4)
    for row, number in ((row, number) for row in range(2) for number in range(4)):
        own = values[row, ids[row] == number]
        assert means[row, number].tolist() == pytest.approx(own.sum(0) / max(len(own), 1))


def test_discriminative_loss_has_the_value_of_its_formula():
    # Means at 1, 3 and 10. The last two points are padding, and past the count.
    points = torch.tensor([-1.0, 3, 3, 9.75, 10.25, 77, 88]).view(1, -1, 1)
    labels = torch.tensor([[0, 0, 3, 1, 1, -1, 4]])
    pull, push, norm = (2 - 0.5) ** 2 / 3, 2 * (3 - 2) ** 2 / 6, (1 + 3 + 10) / 3
    loss = ops.discriminative_loss(points.requires_grad_(), labels, 4, 0.5, 1.5)
    assert loss.item() == pytest.approx(pull + push + 0.001 * norm)
    (gradient,) = torch.autograd.grad(loss, points)
    assert gradient.isfinite().all() and not gradient[0, 5:].any()


def test_dice_loss_has_the_value_of_its_formula():
    chances, truth = torch.tensor([0.5, 1, 0.25, 0.9]), torch.tensor([1.0, 1, 0, 0])
    loss = ops.dice_loss(chances, truth, torch.tensor([True, True, True, False]))
    assert loss.item() == pytest.approx(1 - 4 / (0.25 + 1 + 0.0625 + 2 + 1))
