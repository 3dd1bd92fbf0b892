"""REINFORCE with a learned baseline (Williams, 1992): an algorithm of one's own, in one file."""

import torch

import alf_like
from alf_like import AlgStep, LossInfo, ops
from alf_like.networks import ActorDistributionNetwork, ValueNetwork
from alf_like.optimizers import Adam


@alf_like.configurable
class Reinforce(alf_like.OnPolicyAlgorithm):
    defaults = {"TrainerConfig.unroll_length": 64}

    def __init__(self, observation_spec, action_spec, lr=3e-3, gamma=0.99, entropy_weight=0.01):
        super().__init__(observation_spec, action_spec)
        self.policy = ActorDistributionNetwork(observation_spec, action_spec)
        self.baseline = ValueNetwork(observation_spec)
        self.gamma = gamma
        self.entropy_weight = alf_like.Hyperparameter(entropy_weight)  # It may be a scheduler.
        self.add_optimizer(Adam(lr=lr), [self.policy], losses=["policy", "entropy"])
        self.add_optimizer(Adam(lr=lr), [self.baseline], losses=["baseline"])

    def rollout_step(self, time_step, state):
        policy, _ = self.policy(time_step.observation)
        return AlgStep(policy.sample())

    def predict_step(self, time_step, state):
        policy, _ = self.policy(time_step.observation)
        return AlgStep(policy.mode())

    def predict_value(self, time_step, state):
        return self.baseline(time_step.observation)[0]

    def train_step(self, batch):
        now, after = batch.transitions()  # The batch is [T + 1, B]; these are [T, B].
        value, _ = self.baseline(batch.observation)
        returns = ops.lambda_return(
            after.reward, self.gamma * after.discount, value, td_lambda=1.0, valid=now.valid
        )
        advantage = returns - value[:-1]
        policy, _ = self.policy(now.observation)
        alf_like.summary.scalar("returns/largest", torch.where(now.valid, returns, 0).max())
        return LossInfo(
            {
                "policy": -policy.log_prob(now.action) * advantage.detach(),
                "entropy": -self.entropy_weight.value * policy.entropy(),
                "baseline": advantage.square(),
            }
        )
