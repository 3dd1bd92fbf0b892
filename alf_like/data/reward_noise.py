"""Noise on the rewards that an algorithm trains on."""

import torch

from alf_like.core._configurable import configurable
from alf_like.core.hyperparameter import Hyperparameter, ScheduledWeight
from alf_like.core.nest import Nest
from alf_like.core.time_step import TimeStep
from alf_like.data.transformers import DataTransformer


@configurable(denylist=["observation_spec"])
class RewardNoise(DataTransformer):
    """Adds normal noise with deviation `std` to rewards, afresh each time that they are read."""

    def __init__(self, observation_spec: Nest, std: ScheduledWeight = 0.0) -> None:
        super().__init__(observation_spec)
        self.reward_noise = Hyperparameter(std)

    def forward(self, time_step: TimeStep) -> TimeStep:
        noise = torch.randn(time_step.reward.shape, device=time_step.reward.device)
        return time_step._replace(reward=time_step.reward + self.reward_noise.value * noise)
