"""Implicit Q-learning (Kostrikov et al., 2022, arXiv:2110.06169).

No critic is ever asked about an action that the data lacks. A state's value is an upper expectile
of Q over the recorded actions, which stands in for their maximum. The policy clones those actions,
each weighted by the exponential of its advantage.
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from alf_like import configurable, ops
from alf_like.algorithms.base import OffPolicyAlgorithm
from alf_like.algorithms.intrinsic_reward import IntrinsicRewardCtor
from alf_like.algorithms.sac import NumCritics
from alf_like.algorithms.td_loss import NStepTDLoss, OneStepTDLoss
from alf_like.core.checks import Positive
from alf_like.core.errors import ConfigError
from alf_like.core.hyperparameter import Hyperparameter, ScheduledFraction, ScheduledWeight
from alf_like.core.nest import Nest, flatten
from alf_like.core.specs import TensorSpec
from alf_like.core.time_step import AlgStep, Experience, LossInfo, TimeStep
from alf_like.networks import (
    ActorDistributionNetwork,
    CriticNetwork,
    Ensemble,
    Network,
    QNetwork,
    TargetNetwork,
    ValueNetwork,
    require_plain_values,
)
from alf_like.optimizers import Adam, Optimizer


@configurable(denylist=["observation_spec", "action_spec"])
class IqlAlgorithm(OffPolicyAlgorithm):
    """For continuous actions or one discrete action, offline and then online if you like.

    Args:
        critic_network_ctor: The critics for continuous actions.
        q_network_ctor: The critics for a discrete action.
        critic_optimizer: Moves the critics and the value.
        expectile: 0.5 values the policy of the data, and towards 1 its best actions.
        inverse_temperature: What advantages are multiplied by in the weights. 0 is cloning.
        max_weight: The largest weight.
    """

    defaults = {
        "TrainerConfig.mini_batch_size": 256,
        "TrainerConfig.initial_collect_steps": 1000,
        "TrainerConfig.replay_buffer_length": 1_000_000,
        "ActorDistributionNetwork.fc_layer_params": (256, 256),
        "ActorDistributionNetwork.activation": torch.relu,
        "ActorDistributionNetwork.orthogonal_init": False,
        "ValueNetwork.fc_layer_params": (256, 256),
        "ValueNetwork.activation": torch.relu,
        "ValueNetwork.orthogonal_init": False,
        "Adam.lr": 3e-4,
    }

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: TensorSpec,
        actor_network_ctor: Callable[..., Network] = ActorDistributionNetwork,
        value_network_ctor: Callable[..., Network] = ValueNetwork,
        critic_network_ctor: Callable[..., Network] = CriticNetwork,
        q_network_ctor: Callable[..., Network] = QNetwork,
        actor_optimizer: Optimizer | None = None,
        critic_optimizer: Optimizer | None = None,
        expectile: ScheduledFraction = 0.7,
        inverse_temperature: ScheduledWeight = 3.0,
        max_weight: Positive = 100.0,
        target_update_tau: ScheduledFraction = 0.005,
        num_critics: NumCritics = 2,
        critic_loss_ctor: Callable[..., NStepTDLoss] = OneStepTDLoss,
        intrinsic_reward_ctor: IntrinsicRewardCtor | None = None,
    ) -> None:
        super().__init__(observation_spec, action_spec)
        if action_spec.is_discrete and action_spec.shape:
            raise ConfigError(
                f"IqlAlgorithm needs a Box or a Discrete action space, but the action is "
                f"{action_spec}. Use BcAlgorithm.",
                "TrainerConfig.algorithm_ctor",
            )
        self.actor = actor_network_ctor(observation_spec, action_spec)
        self.value = value_network_ctor(observation_spec)
        ctor = q_network_ctor if action_spec.is_discrete else critic_network_ctor
        self.critics = Ensemble(ctor(observation_spec, action_spec) for _ in range(num_critics))
        require_plain_values(self, self.critics)
        self.target = TargetNetwork(self.critics, target_update_tau)
        self.expectile = Hyperparameter(expectile)
        self.inverse_temperature = Hyperparameter(inverse_temperature)
        self._clips = action_spec.is_bounded and not action_spec.is_discrete
        self._max_log_weight = math.log(max_weight)
        self.td_loss = critic_loss_ctor()
        self.use_window(self.td_loss.window)
        self._others_remember = bool(flatten(self.initial_state(1)[1:]))
        self.add_optimizer(
            critic_optimizer or Adam(), [self.critics, self.value], losses=["critic", "value"]
        )
        self.add_optimizer(actor_optimizer or Adam(), [self.actor], losses=["actor"])
        self.use_intrinsic_reward(intrinsic_reward_ctor)

    def initial_state(self, batch_size: int) -> Nest:
        return tuple(n.initial_state(batch_size) for n in (self.actor, self.value, self.critics))

    def _q(
        self, critics: nn.Module, action: Tensor, observation: Nest, state: Nest, step_type: Nest
    ) -> tuple[list[Tensor], Nest]:
        if not self.action_spec.is_discrete:
            return critics((observation, action), state, step_type)
        values, state = critics(observation, state, step_type)
        return [ops.select(q, action) for q in values], state

    def _policy(self, observation: Nest, state: Nest, step_type: Nest = None) -> tuple[Nest, Nest]:
        """Networks with a memory follow along."""
        policy, actor_state = self.actor(observation, state[0], step_type)
        if not self._others_remember:
            return policy, (actor_state, *state[1:])
        _, value_state = self.value(observation, state[1], step_type)
        _, critic_state = self._q(self.critics, policy.mode(), observation, state[2], step_type)
        return policy, (actor_state, value_state, critic_state)

    def _value(self, observation: Nest, state: Nest, step_type: Nest = None) -> tuple[Tensor, Nest]:
        value, value_state = self.value(observation, state[1], step_type)
        return value, (state[0], value_state, state[2])

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        policy, state = self._policy(time_step.observation, state)
        action = policy.sample()
        return AlgStep(action.clamp(-1, 1) if self._clips else action, state)

    def predict_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        policy, state = self._policy(time_step.observation, state)
        return AlgStep(policy.mode(), state)

    def predict_value(self, time_step: TimeStep, state: Nest) -> Tensor:
        return self._value(time_step.observation, state)[0]

    def train_step(self, batch: Experience) -> LossInfo:
        steps = self.td_loss.transitions(batch)
        observation, state, step_type = steps.inputs(self._policy)
        action, valid = steps.now.action, steps.now.valid

        targets, _ = self._q(self.target, action, observation, state[2], step_type)
        best = self.td_loss.expected(functools.reduce(torch.minimum, targets))
        value, _ = self._value(observation, state, step_type)
        advantage = torch.where(valid, best.detach() - value, 0)  # A filler's may be -1e30.
        expectile = self.expectile.value
        value_loss = torch.where(advantage > 0, expectile, 1 - expectile) * advantage.square()

        next_value = steps.at_end(self._value)
        values, _ = self._q(self.critics, action, observation, state[2], step_type)
        losses, errors = zip(*(self.td_loss(q, steps, next_value) for q in values))

        log_weight = self.inverse_temperature.value * advantage.detach()
        weight = log_weight.clamp(max=self._max_log_weight).exp()
        policy, _ = self.actor(observation, state[0], step_type)
        actor_loss = -weight * policy.log_prob(action)

        critic_loss = functools.reduce(torch.add, losses)
        return LossInfo(
            {"critic": critic_loss, "value": value_loss, "actor": actor_loss},
            extra={"value": value, "weight": weight},
            priority=functools.reduce(torch.maximum, errors),
        )

    def after_update(self) -> None:
        self.target.update()
