import itertools
import math
import statistics

import pytest
import torch

from alf_like import ops

COVARIANCE = torch.tensor([[1.0, 0.6], [0.6, 0.5]])


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("count", [2, 3, 6])
def test_kernel_and_its_gradient_match_the_definition(count):
    x = normal(count, 4).double()
    pairs = itertools.combinations(x, 2)
    bandwidth = 0.7 * statistics.median_low(float((a - b).square().sum()) for a, b in pairs)
    y = x.expand(count, -1, -1).clone().requires_grad_()
    expected = (-(x.unsqueeze(1) - y).square().sum(-1) / bandwidth).exp()
    (gradient,) = torch.autograd.grad(expected.sum(), y)
    torch.testing.assert_close(ops.rbf_kernel(x, 0.7), (expected.detach(), gradient.sum(1)))


def test_kernel_keeps_its_digits_far_from_the_origin():
    x = normal(8, 3)
    torch.testing.assert_close(ops.rbf_kernel(x + 1000), ops.rbf_kernel(x), atol=1e-3, rtol=0)


def test_two_svgd_particles_follow_each_others_score_and_repel():
    flow = ops.svgd_flow(torch.tensor([[0.0], [2.0]]))
    push = 0.5 * math.log(3)  # The weight, times 2 * distance / bandwidth.
    expected = torch.tensor([[7 - push], [5 + push]])
    torch.testing.assert_close(flow(torch.tensor([[5.0], [7.0]]), 0.5), expected)


def test_gfsf_repulsion_is_minus_the_score_of_the_particles():
    x = normal(500, 2) @ torch.linalg.cholesky(COVARIANCE).T
    expected = x @ COVARIANCE.inverse()
    errors = (ops.gfsf_flow(x, ridge=1.0).repulsion - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.median() < 0.3


@pytest.mark.parametrize("flow", [ops.svgd_flow, ops.gfsf_flow])
def test_draws_spread_if_too_narrow_and_shrink_if_too_wide(flow):
    def growth(std):
        return sum((x * flow(x)(-x)).sum() for x in std * normal(200, 32, 2))

    assert growth(0.9) > 0 > growth(1.1)


@pytest.mark.parametrize("flow", [ops.svgd_flow, ops.gfsf_flow])
def test_equal_particles_follow_their_score(flow):
    score = normal(1, 3).expand(4, 3)
    torch.testing.assert_close(flow(torch.ones(4, 3))(score), score)
