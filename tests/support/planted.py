"""Shipped algorithms, each with one mistake of the kind that `probe` is to find."""

import torch

import alf_like
from alf_like.algorithms import DqnAlgorithm, PPOLoss


def _with(batch, **fields):
    return batch._replace(time_step=batch.time_step._replace(**fields))


@alf_like.configurable
class NoDiscount(DqnAlgorithm):
    def train_step(self, batch):
        return super().train_step(_with(batch, discount=batch.discount / self.td_loss.gamma.value))


@alf_like.configurable
class LimitEnds(DqnAlgorithm):
    def train_step(self, batch):
        return super().train_step(_with(batch, discount=(~batch.time_step.is_last()).float()))


@alf_like.configurable
class OffByOne(DqnAlgorithm):
    def train_step(self, batch):
        earlier = torch.cat([batch.reward[:1], batch.reward[:-1]])
        return super().train_step(_with(batch, reward=earlier))


@alf_like.configurable
class FrozenTarget(DqnAlgorithm):
    def after_update(self):
        pass


@alf_like.configurable
class FlippedLoss(PPOLoss):
    def policy_loss(self, log_prob, advantage, info):
        return super().policy_loss(log_prob, -advantage, info)


# The example, the binding that plants the fault, the check that is to fail and its words.
PLANTED = {
    "no discount": ("dqn", "TrainerConfig.algorithm_ctor = @NoDiscount", "delayed", "no discount"),
    "a time limit treated as an ending": (
        *("dqn", "TrainerConfig.algorithm_ctor = @LimitEnds"),
        *("time_limit", "treated as an ending"),
    ),
    "a target off by one step": (
        *("dqn", "TrainerConfig.algorithm_ctor = @OffByOne"),
        *("constant", "off by one step"),
    ),
    "a flipped policy gradient": (
        *("ppo", "PPOAlgorithm.loss_class = @FlippedLoss"),
        *("action", "sign is probably flipped"),
    ),
    "a target network that never moves": (
        *("dqn", "TrainerConfig.algorithm_ctor = @FrozenTarget"),
        *("delayed", "'target' never moves"),
    ),
}
