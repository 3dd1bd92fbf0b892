import json
import math
from pathlib import Path

import pytest
import torch
from torch import distributions as td
from torch.testing import assert_close

from alf_like.networks import Categorical, Normal, SquashedNormal

REFERENCE = Path(__file__).parents[1] / "reference"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("rank", [0, 1, 2])
def test_categorical_matches_torch(rank):
    logits = torch.randn(5, 3, 2, 4) * 3
    ours, theirs = Categorical(logits, rank), td.Independent(td.Categorical(logits=logits), rank)
    action, log_prob = ours.sample_with_log_prob()
    assert_close(log_prob, theirs.log_prob(action))
    assert_close(ours.entropy(), theirs.entropy())
    assert_close(ours.mode(), theirs.mode)


def test_categorical_samples_follow_the_probabilities():
    probabilities = torch.tensor([0.1, 0.6, 0.3])
    samples = Categorical(probabilities.log().expand(20_000, 3)).sample()
    assert_close(samples.bincount() / 20_000, probabilities, rtol=0, atol=0.015)


@pytest.mark.parametrize("rank", [0, 1, 2])
@pytest.mark.parametrize("std_shape", [(2,), (5, 3, 2)])
def test_normal_matches_torch(rank, std_shape):
    mean, std = torch.randn(5, 3, 2), torch.rand(std_shape) + 0.1
    ours, theirs = Normal(mean, std, rank), td.Independent(td.Normal(mean, std), rank)
    action = theirs.sample()
    assert_close(ours.log_prob(action), theirs.log_prob(action))
    assert_close(ours.entropy(), theirs.entropy())
    assert_close(ours.mode(), mean)


def test_normal_samples_have_the_right_moments_and_carry_gradients():
    mean, std = torch.tensor(3.0, requires_grad=True), torch.tensor(0.5, requires_grad=True)
    samples = Normal(mean.expand(20_000), std, 0).sample()
    second_moment = samples.square().mean()
    assert samples.std().item() == pytest.approx(0.5, rel=0.03)
    gradients = torch.stack(torch.autograd.grad(second_moment, [mean, std]))
    assert gradients.tolist() == pytest.approx([6.0, 1.0], abs=0.15)


def test_squashed_normal_matches_torch():
    mean, std = torch.randn(2, 50, 3, dtype=torch.float64).sigmoid()
    ours = SquashedNormal(mean, std)
    theirs = td.TransformedDistribution(td.Independent(td.Normal(mean, std), 1), td.TanhTransform())
    action, log_prob = ours.sample_with_log_prob()
    assert_close(log_prob, theirs.log_prob(action))
    assert_close(ours.log_prob(action), theirs.log_prob(action))
    assert_close(ours.mode(), mean.tanh())


def test_squashed_entropy_estimate_averages_to_the_integral():
    actions = torch.linspace(-1, 1, 20_001, dtype=torch.float64)[1:-1]
    log_density = td.TransformedDistribution(td.Normal(0.5, 0.8), td.TanhTransform()).log_prob(
        actions
    )
    expected = -torch.trapezoid(log_density.exp() * log_density, actions).item()
    estimate = SquashedNormal(torch.full((20_000, 1), 0.5), torch.tensor([0.8])).entropy()
    assert estimate.mean().item() == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-10)])
def test_squashed_log_prob_matches_distrax(dtype, tolerance):
    for case in json.loads((REFERENCE / "tanh_gaussian_log_prob.json").read_text())["cases"]:
        x = {key: torch.tensor(value, dtype=dtype) for key, value in case["inputs"].items()}
        result = SquashedNormal(x["mean"], x["std"]).draw_log_prob(x["pre_tanh"])
        assert result.item() == pytest.approx(case["expected"], rel=tolerance, abs=tolerance)


@pytest.mark.parametrize("side", [1.0, -1.0])
def test_saturated_action_has_the_right_density_and_gradients(side):
    mean = torch.tensor([10 * side], requires_grad=True)
    std = torch.tensor([0.1], requires_grad=True)
    distribution = SquashedNormal(mean, std)
    log_prob = distribution.draw_log_prob(mean)
    assert distribution.mode().item() == side
    assert log_prob.item() == pytest.approx(20.0, abs=0.01)
    assert torch.cat(torch.autograd.grad(log_prob, [mean, std])).tolist() == pytest.approx(
        [2 * side, -10]
    )
    assert distribution.log_prob(torch.tensor([side])).isfinite()


@pytest.mark.parametrize("mean", [10.0, -10.0, 30.0, 3.0])
def test_squashed_mode_has_the_density_of_the_mean_also_where_tanh_rounds_to_1(mean):
    policy = SquashedNormal(torch.tensor([mean]), torch.tensor([0.1]))
    exact = -math.log(0.1 * math.sqrt(2 * math.pi)) + 2 * math.log(math.cosh(mean))
    assert policy.log_prob(policy.mode()).item() == pytest.approx(exact, abs=1e-3)
