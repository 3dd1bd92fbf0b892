import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import cases, precisions
from torch.testing import assert_close

from alf_like import ops


@precisions
def test_two_hot_matches_rlax(dtype, tolerance):
    for x, expected in cases("two_hot", dtype):
        encoded = ops.two_hot(x["x"], x["bins"])
        assert_close(encoded, expected["encoded"], rtol=tolerance, atol=tolerance)


@precisions
def test_categorical_projection_matches_rlax(dtype, tolerance):
    for x, expected in cases("categorical_projection", dtype):
        atoms = x["reward"] + x["discount"] * x["support"]
        result = ops.categorical_projection(atoms, x["probs"], x["support"])
        assert_close(result, expected, rtol=tolerance, atol=tolerance)


@precisions
def test_quantile_huber_loss_matches_rlax(dtype, tolerance):
    for x, expected in cases("quantile_huber_loss", dtype):
        result = ops.quantile_huber_loss(x["targets"], x["quantiles"], x["taus"], x["kappa"].item())
        assert_close(result, expected, rtol=tolerance, atol=tolerance)


@given(st.integers(0, 10**6), st.integers(2, 9))
def test_projection_of_a_batch_keeps_the_mass_and_the_clipped_mean(seed, size):
    torch.manual_seed(seed)
    support = (torch.rand(2, 3, size) + 0.1).cumsum(-1)
    atoms, probs = 3 * torch.randn(2, 3, 5), torch.randn(2, 3, 5).softmax(-1)
    projected = ops.categorical_projection(atoms, probs, support)
    clipped = atoms.clamp(support[..., :1], support[..., -1:])
    assert_close(projected.sum(-1), torch.ones(2, 3))
    assert_close((projected * support).sum(-1), (probs * clipped).sum(-1))


@pytest.mark.parametrize(("mean", "std"), [(0.0, 1.0), (2.0, 0.3), (-1.0, 4.0)])
def test_divergence_from_the_standard_normal_matches_torch(mean, std):
    normal = torch.distributions.Normal
    expected = torch.distributions.kl_divergence(normal(mean, std), normal(0.0, 1.0))
    found = ops.standard_normal_divergence(torch.tensor(mean), torch.tensor(std).log())
    assert_close(found, expected)
