"""Behaviour cloning (Pomerleau, 1989): make the recorded actions as likely as possible."""

from collections.abc import Callable

import torch

from alf_like import configurable
from alf_like.algorithms.base import OffPolicyAlgorithm
from alf_like.core.nest import Nest
from alf_like.core.time_step import AlgStep, Experience, LossInfo, TimeStep, Window
from alf_like.networks import ActorDistributionNetwork, Network
from alf_like.optimizers import Adam, Optimizer


@configurable(denylist=["observation_spec", "action_spec"])
class BcAlgorithm(OffPolicyAlgorithm):
    """For any kind of action. It ignores rewards, so it does as well as its data does."""

    only_imitates = True
    takes_structured_actions = True
    defaults = {
        "TrainerConfig.mini_batch_size": 256,
        "ActorDistributionNetwork.fc_layer_params": (256, 256),
        "ActorDistributionNetwork.activation": torch.relu,
        "ActorDistributionNetwork.orthogonal_init": False,
        "Adam.lr": 1e-3,
    }

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        actor_network_ctor: Callable[..., Network] = ActorDistributionNetwork,
        optimizer: Optimizer | None = None,
    ) -> None:
        super().__init__(observation_spec, action_spec)
        self.actor = actor_network_ctor(observation_spec, action_spec)
        self.use_window(Window(length=1, bootstraps=False))
        self.add_optimizer(optimizer or Adam(), name="actor")

    def initial_state(self, batch_size: int) -> Nest:
        return self.actor.initial_state(batch_size)

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        policy, state = self.actor(time_step.observation, state)
        return AlgStep(policy.sample(), state)

    def predict_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        policy, state = self.actor(time_step.observation, state)
        return AlgStep(policy.mode(), state)

    def train_step(self, batch: Experience) -> LossInfo:
        policy, _ = self.actor(*batch.network_inputs())
        return LossInfo({"actor": -policy.log_prob(batch.action)})
