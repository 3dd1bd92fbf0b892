"""Deterministic policy gradients: DDPG (Lillicrap et al., 2016) and TD3 (Fujimoto et al., 2018)."""

import functools
from collections.abc import Callable
from typing import Annotated

import torch
from torch import Tensor

from alf_like import configurable, ops
from alf_like.algorithms.base import Algorithm, OffPolicyAlgorithm
from alf_like.algorithms.intrinsic_reward import IntrinsicRewardCtor
from alf_like.algorithms.td_loss import NStepTDLoss, OneStepTDLoss
from alf_like.core.checks import PositiveCount, Range
from alf_like.core.errors import ConfigError
from alf_like.core.hyperparameter import Hyperparameter, ScheduledFraction, ScheduledWeight
from alf_like.core.nest import Nest, flatten
from alf_like.core.specs import TensorSpec
from alf_like.core.time_step import AlgStep, Experience, LossInfo, TimeStep
from alf_like.networks import ActorNetwork, CriticNetwork, Ensemble, Network, TargetNetwork
from alf_like.optimizers import Adam, Optimizer

_NumCritics = Annotated[int, Range(1, 100)]
_OU_DAMPING = 0.15


@configurable(denylist=["observation_spec", "action_spec"])
class DdpgAlgorithm(OffPolicyAlgorithm):
    """Moves a deterministic actor up the gradient of a critic, for bounded continuous actions.

    Args:
        critic_network_ctor: A recurrent one's state must not depend on the action.
        target_update_tau: How far the target actor and critics move; 1 is a copy.
        target_update_period: The number of updates between their moves.
        actor_update_period: The number of updates between steps of the actor.
        exploration_std: The deviation of the normal noise on actions, which run from -1 to 1.
        num_critics: The target is the smallest of this many. The actor follows the first.
        ou_stddev: With this or `ou_damping`, the noise is an Ornstein-Uhlenbeck process that starts
            each episode at 0: `noise = (1 - ou_damping) * noise + ou_stddev * normal`. Unset, it is
            `exploration_std`.
        ou_damping: Unset, 0.15.
    """

    random_initial_actions = True
    defaults = {
        "TrainerConfig.initial_collect_steps": 1000,
        "TrainerConfig.mini_batch_size": 256,
        "TrainerConfig.replay_buffer_length": 1_000_000,
        "Adam.lr": 1e-3,
    }

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: TensorSpec,
        actor_network_ctor: Callable[..., Network] = ActorNetwork,
        critic_network_ctor: Callable[..., Network] = CriticNetwork,
        actor_optimizer: Optimizer | None = None,
        critic_optimizer: Optimizer | None = None,
        target_update_tau: ScheduledFraction = 0.005,
        target_update_period: PositiveCount = 1,
        actor_update_period: PositiveCount = 1,
        exploration_std: ScheduledWeight = 0.1,
        num_critics: _NumCritics = 1,
        critic_loss_ctor: Callable[..., NStepTDLoss] = OneStepTDLoss,
        ou_stddev: ScheduledWeight | None = None,
        ou_damping: ScheduledFraction | None = None,
        intrinsic_reward_ctor: IntrinsicRewardCtor | None = None,
    ) -> None:
        super().__init__(observation_spec, action_spec)
        if action_spec.is_discrete or not action_spec.is_bounded:
            is_one_choice = action_spec.is_discrete and not action_spec.shape
            raise ConfigError(
                f"{type(self).__name__} needs a bounded Box action space, but the action is "
                f"{action_spec}. Use {'DqnAlgorithm or ' if is_one_choice else ''}PPOAlgorithm.",
                "TrainerConfig.algorithm_ctor",
            )
        self.actor = actor_network_ctor(observation_spec, action_spec)
        self.critics = Ensemble(
            critic_network_ctor(observation_spec, action_spec) for _ in range(num_critics)
        )
        self.target_actor = TargetNetwork(self.actor, target_update_tau, target_update_period)
        self.target_critics = TargetNetwork(self.critics, target_update_tau, target_update_period)
        self.exploration_std = Hyperparameter(exploration_std if ou_stddev is None else ou_stddev)
        self.has_ou_stddev = ou_stddev is not None
        self.ou_damping: Hyperparameter | None = None
        if ou_stddev is not None or ou_damping is not None:
            self.ou_damping = Hyperparameter(_OU_DAMPING if ou_damping is None else ou_damping)
            self.declare_state("_noise")  # No buffer, since its size is not the policy's.
        self.num_environments = 1
        self.td_loss = critic_loss_ctor()
        self.use_window(self.td_loss.window)
        self._critics_remember = bool(flatten(self.critics.initial_state(1)))
        self.add_optimizer(critic_optimizer or Adam(), [self.critics], losses=["critic"])
        self.add_optimizer(
            actor_optimizer or Adam(), [self.actor], losses=["actor"], period=actor_update_period
        )
        self.use_intrinsic_reward(intrinsic_reward_ctor)

    @property
    def num_environments(self) -> int:
        return self._num_environments

    @num_environments.setter
    def num_environments(self, count: int) -> None:
        self._num_environments = count
        self._noise = self.exploration_std.value.new_zeros(count, *self.action_spec.shape)

    @staticmethod
    def why_unused(parameter: str, algorithm: Algorithm) -> str | None:
        if parameter == "exploration_std" and getattr(algorithm, "has_ou_stddev", False):
            return "ou_stddev takes its place"
        return None

    def initial_state(self, batch_size: int) -> Nest:
        return self.actor.initial_state(batch_size), self.critics.initial_state(batch_size)

    def _act(
        self, observation: Nest, state: Nest, step_type: Tensor | None = None
    ) -> tuple[Tensor, Nest]:
        actor_state, critic_state = state
        action, actor_state = self.actor(observation, actor_state, step_type)
        if self._critics_remember:
            _, critic_state = self.critics((observation, action), critic_state, step_type)
        return action, (actor_state, critic_state)

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        action, state = self._act(time_step.observation, state)
        noise = self.exploration_std.value * torch.randn_like(action)
        if self.ou_damping is not None:
            if len(self._noise) < len(noise):  # Evaluation may explore, in more environments.
                self._noise = torch.zeros_like(noise)
            kept = self._noise[: len(noise)]
            earlier = torch.where(ops.align(time_step.is_first(), kept), 0, kept)
            noise = kept.copy_((1 - self.ou_damping.value) * earlier + noise)
        return AlgStep((action + noise).clamp(-1, 1), state)

    def predict_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        return AlgStep(*self._act(time_step.observation, state))

    def predict_value(self, time_step: TimeStep, state: Nest) -> Tensor:
        return self._action_and_value(time_step.observation, state)[1]

    def _action_and_value(
        self, observation: Nest, state: Nest, step_type: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        action, _ = self.actor(observation, state[0], step_type)
        q, _ = self.critics[0]((observation, action), state[1][0], step_type)
        return action, self.td_loss.expected(q)

    def actor_loss(self, action: Tensor, q: Tensor, now: Experience) -> Tensor:
        """For the actor's `action` at the steps `now`, and the first critic's value of it."""
        return -q

    def _target_action(self, action: Tensor) -> Tensor:
        return action

    def _target_value(
        self, observation: Nest, state: Nest, step_type: Tensor
    ) -> tuple[Tensor, Nest]:
        action, actor_state = self.target_actor(observation, state[0], step_type)
        inputs = observation, self._target_action(action)
        values, critic_state = self.target_critics(inputs, state[1], step_type)
        smallest = functools.reduce(torch.minimum, values)
        return self.td_loss.expected(smallest), (actor_state, critic_state)

    def train_step(self, batch: Experience) -> LossInfo:
        steps = self.td_loss.transitions(batch)
        observation, state, step_type = steps.inputs(self._act)
        next_value = steps.at_end(self._target_value)
        values, _ = self.critics((observation, steps.now.action), state[1], step_type)
        losses, errors = zip(*(self.td_loss(q, steps, next_value) for q in values))
        critic_loss = functools.reduce(torch.add, losses)
        action, q = self._action_and_value(observation, state, step_type)
        return LossInfo(
            {"critic": critic_loss, "actor": self.actor_loss(action, q, steps.now)},
            extra={"q": self.td_loss.expected(values[0])},
            priority=functools.reduce(torch.maximum, errors),
        )

    def after_update(self) -> None:
        self.target_actor.update()
        self.target_critics.update()


@configurable(denylist=["observation_spec", "action_spec"])
class Td3Algorithm(DdpgAlgorithm):
    """DDPG with twin critics, a delayed actor and targets, and noise on the target's action.

    Args:
        target_noise_std: The deviation of that noise.
        target_noise_clip: Its largest size.
    """

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: TensorSpec,
        actor_network_ctor: Callable[..., Network] = ActorNetwork,
        critic_network_ctor: Callable[..., Network] = CriticNetwork,
        actor_optimizer: Optimizer | None = None,
        critic_optimizer: Optimizer | None = None,
        target_update_tau: ScheduledFraction = 0.005,
        target_update_period: PositiveCount = 2,
        actor_update_period: PositiveCount = 2,
        exploration_std: ScheduledWeight = 0.1,
        num_critics: _NumCritics = 2,
        critic_loss_ctor: Callable[..., NStepTDLoss] = OneStepTDLoss,
        target_noise_std: ScheduledWeight = 0.2,
        target_noise_clip: ScheduledWeight = 0.5,
        ou_stddev: ScheduledWeight | None = None,
        ou_damping: ScheduledFraction | None = None,
        intrinsic_reward_ctor: IntrinsicRewardCtor | None = None,
    ) -> None:
        super().__init__(
            observation_spec,
            action_spec,
            actor_network_ctor,
            critic_network_ctor,
            actor_optimizer,
            critic_optimizer,
            target_update_tau,
            target_update_period,
            actor_update_period,
            exploration_std,
            num_critics,
            critic_loss_ctor,
            ou_stddev,
            ou_damping,
            intrinsic_reward_ctor,
        )
        self.target_noise_std = Hyperparameter(target_noise_std)
        self.target_noise_clip = Hyperparameter(target_noise_clip)

    def _target_action(self, action: Tensor) -> Tensor:
        limit = self.target_noise_clip.value
        noise = (self.target_noise_std.value * torch.randn_like(action)).clamp(-limit, limit)
        return (action + noise).clamp(-1, 1)
