import math

import pytest
import torch
from torch.testing import assert_close

from alf_like import networks
from alf_like.core.specs import TensorSpec

VECTOR = TensorSpec((3,))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def masked_output(network_class, num_categories, mask, batch_size=2000):
    spec = {"x": VECTOR, "action_mask": TensorSpec((len(mask),), "int8")}
    mask = torch.tensor(mask, dtype=torch.int8).expand(batch_size, -1)
    network = network_class(spec, TensorSpec.discrete(num_categories), (8,))
    return network, network({"x": torch.randn(batch_size, 3), "action_mask": mask})[0]


def test_policy_gives_illegal_actions_no_probability_and_keeps_gradients_finite():
    actor, policy = masked_output(networks.ActorDistributionNetwork, 4, [1, 0, 1, 0], 10_000)
    assert set(policy.sample().tolist()) == {0, 2} >= set(policy.mode().tolist())
    assert policy.entropy().mean().item() == pytest.approx(math.log(2), abs=0.01)
    (policy.entropy() + policy.sample_with_log_prob()[1]).mean().backward()
    assert all(parameter.grad.isfinite().all() for parameter in actor.parameters())


@pytest.mark.parametrize(
    ("mask", "first", "second"),
    [
        ([1, 1, 1, 1, 1], {0, 1}, {0, 1, 2}),
        ([0, 1, 1, 0, 1], {1}, {0, 2}),
        ([0, 0, 0, 1, 1], {0, 1}, {1, 2}),
        ([0, 0, 0, 0, 0], {0, 1}, {0, 1, 2}),
    ],
)
def test_each_element_of_a_multi_discrete_action_has_its_own_mask(mask, first, second):
    _, policy = masked_output(networks.ActorDistributionNetwork, [2, 3], mask)
    actions, log_prob = policy.sample_with_log_prob()
    assert [set(column) for column in actions.T.tolist()] == [first, second]
    uniform = math.log(len(first) * len(second))
    assert policy.entropy().mean().item() == pytest.approx(uniform, abs=0.01)
    assert log_prob.mean().item() == pytest.approx(-uniform, abs=0.01)


def test_an_illegal_action_never_has_the_best_q_value():
    _, q = masked_output(networks.QNetwork, 4, [1, 0, 1, 0])
    assert q[:, [1, 3]].max() < q[:, [0, 2]].min()


@pytest.mark.parametrize("outer", [(1,), (5, 1)])
@pytest.mark.parametrize(
    "action_spec",
    [*map(TensorSpec, [(), (1,), (2, 3)]), *map(TensorSpec.discrete, [3, [4], [[2, 3], [4, 2]]])],
    ids=str,
)
def test_policy_outputs_have_the_shapes_of_the_action_and_the_batch(action_spec, outer):
    policy, _ = networks.ActorDistributionNetwork(VECTOR, action_spec, ())(VECTOR.zeros(*outer))
    action, log_prob = policy.sample_with_log_prob()
    assert action.shape == policy.mode().shape == outer + action_spec.shape
    assert log_prob.shape == policy.entropy().shape == outer


@pytest.mark.parametrize("shape", [(), (1,), (2, 3)])
def test_deterministic_actor_stays_in_bounds_and_gets_gradients_from_the_critic(shape):
    actor = networks.ActorNetwork(VECTOR, TensorSpec(shape), (8,))
    critic = networks.CriticNetwork(VECTOR, TensorSpec(shape), (8,))
    observation = torch.randn(5, 1, 3)
    assert actor(observation * 1000)[0].abs().max() <= 1
    q, _ = critic((observation, actor(observation)[0]))
    assert q.shape == networks.ValueNetwork(VECTOR, (8,))(observation)[0].shape == (5, 1)
    assert torch.autograd.grad(q.sum(), actor.head.weight)[0].any()


@pytest.mark.parametrize("state_dependent", [False, True])
def test_deviation_starts_at_its_initial_value_and_follows_the_state_on_request(state_dependent):
    head = networks.NormalProjectionNetwork(
        4, TensorSpec((2,)), state_dependent, std_bias_initializer_value=-1
    )
    std = head(torch.tensor([[0.0] * 4, [5.0] * 4])).std.expand(2, 2)
    assert_close(std[0], torch.full((2,), math.exp(-1)))
    assert torch.equal(std[0], std[1]) != state_dependent


@pytest.mark.parametrize("squashed", [False, True])
def test_only_a_scaled_distribution_keeps_samples_in_bounds(squashed):
    head = networks.NormalProjectionNetwork(4, TensorSpec((2,)), scale_distribution=squashed)
    assert (head(torch.zeros(100, 4)).sample().abs().max() <= 1) == squashed


def test_clipped_exp_clips_before_the_exponential():
    result = networks.clipped_exp(torch.tensor([-100.0, 1.0, 100.0]))
    assert_close(result.log(), torch.tensor([-20.0, 1.0, 2.0]))
