"""V-trace on the steps of a stale policy, where the values have a closed form."""

import numpy as np
import pytest
import runs
import torch
from suite import ALGORITHMS

import alf_like
from alf_like.algorithms import ActorCriticAlgorithm
from alf_like.algorithms.actor_critic import ActorCriticInfo


@alf_like.configurable
class Stale(ActorCriticAlgorithm):
    """Its policy takes action 1 four times in five, and its actor once."""

    def __init__(self, observation_spec, action_spec, loss_class=None):
        super().__init__(observation_spec, action_spec, loss_class=loss_class)
        logits = self.actor.requires_grad_(False).projection.logits
        logits.weight.zero_()
        logits.bias.copy_(torch.tensor([0.2, 0.8]).log())

    def rollout_step(self, time_step, state):
        draw = (torch.rand(time_step.reward.shape) < 0.2).long()
        log_prob = torch.where(draw == 1, 0.2, 0.8).log() if self.corrects_for_lag else ()
        return alf_like.AlgStep(draw, state, ActorCriticInfo(draw, log_prob))


@pytest.mark.parametrize(
    ("loss", "text", "chance"),
    [
        ("ActorCriticLoss", "", 0.2),
        ("VtraceLoss", "VtraceLoss.clip_rho = 4", 0.8),
        ("VtraceLoss", "", 0.5),  # The policy that is in proportion to the smaller of the two.
    ],
)
def test_the_value_is_that_of_the_present_policy_as_far_as_the_ratios_reach(loss, text, chance):
    text = f"""{ALGORITHMS["a2c"].small.replace("ActorCriticLoss", loss)}{text}
        TrainerConfig.algorithm_ctor = @Stale
        Stale.loss_class = @{loss}
        {loss}.gamma = 0.5
        create_environment.env_name = 'toy_envs:Wage-v0'
        create_environment.num_parallel_environments = 16"""
    policy = runs.train("run", text, num_iterations=250).policy()
    assert policy.value(np.ones(1, np.float32)) == pytest.approx((1 + 3 * chance) / 0.5, abs=0.3)
