"""Soft actor-critic with a tuned temperature (Haarnoja et al., 2018, arXiv:1812.05905).

With discrete actions, expectations over the policy are exact sums (Christodoulou, 2019). With
`num_sampled_critics` it is REDQ (Chen et al., 2021), and with dropout DroQ (Hiraoka et al., 2022).
"""

import functools
import math
from collections.abc import Callable
from typing import Annotated

import torch
from torch import Tensor, nn

from alf_like import configurable, ops
from alf_like.algorithms.base import OffPolicyAlgorithm
from alf_like.algorithms.intrinsic_reward import IntrinsicRewardCtor
from alf_like.algorithms.target_entropy import TargetEntropy, discrete_target, entropy_for
from alf_like.algorithms.td_loss import NStepTDLoss, OneStepTDLoss
from alf_like.algorithms.transitions import Transitions
from alf_like.core.checks import PositiveCount, Range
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
    require_plain_values,
)
from alf_like.optimizers import Adam, Optimizer

NumCritics = Annotated[int, Range(1, 100)]


@configurable(denylist=["observation_spec", "action_spec"])
class SacAlgorithm(OffPolicyAlgorithm):
    """Maximises return plus entropy, for bounded continuous actions or one discrete action.

    Args:
        critic_network_cls: The critics for continuous actions. A recurrent one's state must not
            depend on the action.
        q_network_cls: The critics for a discrete action.
        target_entropy: What the temperature is tuned to reach, for actions scaled to [-1, 1].
            Unset, it is minus the number of action dimensions, or for a discrete action the
            entropy of taking the best one 9 times in 10 and otherwise any other legal one. A
            function, such as `calc_default_target_entropy`, gets the action's spec.
        initial_log_alpha: The logarithm of the first temperature.
        temperature: A temperature to use in place of the tuned one, which then rests.
        target_update_tau: How far the target critics move; 1 is a copy.
        target_update_period: The number of updates between their moves.
        actor_update_period: The number of updates between steps of the actor and temperature.
        num_critics: The target and the actor follow the smallest of this many.
        num_sampled_critics: If set, the target follows the smallest of this many, which each update
            draws anew, and the actor follows the mean of all.
    """

    random_initial_actions = True
    defaults = {
        "TrainerConfig.initial_collect_steps": 1000,
        "TrainerConfig.mini_batch_size": 256,
        "TrainerConfig.replay_buffer_length": 1_000_000,
        "ActorDistributionNetwork.fc_layer_params": (256, 256),
        "ActorDistributionNetwork.activation": torch.relu,
        "ActorDistributionNetwork.orthogonal_init": False,
        "NormalProjectionNetwork.state_dependent_std": True,
        "NormalProjectionNetwork.scale_distribution": True,
    }

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: TensorSpec,
        actor_network_cls: Callable[..., Network] = ActorDistributionNetwork,
        critic_network_cls: Callable[..., Network] = CriticNetwork,
        actor_optimizer: Optimizer | None = None,
        critic_optimizer: Optimizer | None = None,
        alpha_optimizer: Optimizer | None = None,
        target_entropy: TargetEntropy | None = None,
        initial_log_alpha: float = 0.0,
        temperature: ScheduledWeight | None = None,
        target_update_tau: ScheduledFraction = 0.005,
        target_update_period: PositiveCount = 1,
        actor_update_period: PositiveCount = 1,
        critic_loss_ctor: Callable[..., NStepTDLoss] = OneStepTDLoss,
        q_network_cls: Callable[..., Network] = QNetwork,
        intrinsic_reward_ctor: IntrinsicRewardCtor | None = None,
        num_critics: NumCritics = 2,
        num_sampled_critics: NumCritics | None = None,
    ) -> None:
        super().__init__(observation_spec, action_spec)
        self._is_discrete = action_spec.is_discrete
        if action_spec.shape if self._is_discrete else not action_spec.is_bounded:
            raise ConfigError(
                f"SacAlgorithm needs a bounded Box or a Discrete action space, but the action is "
                f"{action_spec}. Use PPOAlgorithm.",
                "TrainerConfig.algorithm_ctor",
            )
        if (num_sampled_critics or 0) > num_critics:
            key = "SacAlgorithm.num_sampled_critics"
            raise ConfigError(f"{key} must not be above num_critics, which is {num_critics}.", key)
        self._num_sampled = num_sampled_critics
        self.actor = actor_network_cls(observation_spec, action_spec)
        critic_cls = q_network_cls if self._is_discrete else critic_network_cls
        self.critics = Ensemble(
            critic_cls(observation_spec, action_spec) for _ in range(num_critics)
        )
        require_plain_values(self, self.critics)
        self.target = TargetNetwork(self.critics, target_update_tau, target_update_period)
        self.log_alpha = nn.Parameter(torch.tensor(float(initial_log_alpha)))
        self.fixed_temperature = Hyperparameter(temperature)
        if target_entropy is None and not self._is_discrete:
            target_entropy = -action_spec.numel
        self.target_entropy = Hyperparameter(entropy_for(target_entropy, action_spec))
        self.td_loss = critic_loss_ctor()
        self.use_window(self.td_loss.window)
        self._critics_remember = bool(flatten(self.critics.initial_state(1)))
        period = actor_update_period
        self.add_optimizer(critic_optimizer or Adam(), [self.critics], losses=["critic"])
        self.add_optimizer(actor_optimizer or Adam(), [self.actor], losses=["actor"], period=period)
        self.add_optimizer(
            alpha_optimizer or Adam(), [self.log_alpha], losses=["alpha"], period=period
        )
        self.use_intrinsic_reward(intrinsic_reward_ctor)

    def initial_state(self, batch_size: int) -> Nest:
        return self.actor.initial_state(batch_size), self.critics.initial_state(batch_size)

    def _q(
        self, action: Tensor, observation: Nest, state: Nest, step_type: Tensor | None = None
    ) -> tuple[list[Tensor], Nest]:
        """Each critic's output for `action`."""
        if not self._is_discrete:
            return self.critics((observation, action), state, step_type)
        values, state = self.critics(observation, state, step_type)
        return [ops.select(q, action) for q in values], state

    def _act(self, time_step: TimeStep, state: Nest, is_greedy: bool) -> AlgStep:
        actor_state, critic_state = state
        policy, actor_state = self.actor(time_step.observation, actor_state)
        action = policy.mode() if is_greedy else policy.sample()
        if self._critics_remember:
            _, critic_state = self._q(action, time_step.observation, critic_state)
        return AlgStep(action, (actor_state, critic_state))

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        return self._act(time_step, state, is_greedy=False)

    def predict_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        return self._act(time_step, state, is_greedy=True)

    def predict_value(self, time_step: TimeStep, state: Nest) -> Tensor:
        action = self.predict_step(time_step, state).output
        values, _ = self._q(action, time_step.observation, state[1])
        return self.value_for_actor(values)

    def value_for_actor(self, values: list[Tensor]) -> Tensor:
        """The critics' outputs as one value, on the scale of the rewards."""
        if self._num_sampled:
            return self.td_loss.expected(torch.stack(values)).mean(0)
        return self.td_loss.expected(functools.reduce(torch.minimum, values))

    def value_for_target(self, values: list[Tensor]) -> Tensor:
        """The same for the end of a transition."""
        if self._num_sampled and self._num_sampled < len(values):
            lots = torch.rand(len(values), device=values[0].device)
            is_drawn = (lots.unsqueeze(1) > lots).sum(1) < self._num_sampled
            values = [q.masked_fill(~drawn, math.inf) for q, drawn in zip(values, is_drawn)]
        return self.td_loss.expected(functools.reduce(torch.minimum, values))

    def value_and_entropy(
        self, observation: Nest, state: Nest, step_type: Tensor, is_target: bool = False
    ) -> tuple[tuple[Tensor, Tensor], Nest]:
        """The policy's value by the critics or their targets, and its entropy."""
        critics = self.target if is_target else self.critics
        combined = self.value_for_target if is_target else self.value_for_actor
        policy, actor_state = self.actor(observation, state[0], step_type)
        if self._is_discrete:
            values, critic_state = critics(observation, state[1], step_type)
            q = combined(values)
            value, entropy = (policy.logits.softmax(-1) * q).sum(-1), policy.entropy()
        else:
            action, log_prob = policy.sample_with_log_prob()
            values, critic_state = critics((observation, action), state[1], step_type)
            value, entropy = combined(values), -log_prob
        return (value, entropy), (actor_state, critic_state)

    def _entropy(self, observation: Nest, state: Nest, step_type: Tensor) -> tuple[Tensor, Nest]:
        policy, actor_state = self.actor(observation, state[0], step_type)
        return policy.entropy(), (actor_state, state[1])

    def tuned_values(self) -> dict[str, Tensor]:
        return {"temperature": self.fixed_temperature.or_else(self.log_alpha.detach().exp())}

    def both_ends(self, steps: Transitions) -> tuple[list[Tensor], Tensor, Tensor]:
        """Each critic's output where the transitions start; the value and entropy at their end."""
        next_value, next_entropy = steps.at_end(
            functools.partial(self.value_and_entropy, is_target=True)
        )
        observation, state, step_type = steps.inputs(self.value_and_entropy)
        values, _ = self._q(steps.now.action, observation, state[1], step_type)
        return values, next_value, next_entropy

    def loss_of_critic(
        self, q: Tensor, steps: Transitions, next_value: Tensor
    ) -> tuple[Tensor, ...]:
        """The loss and the priority of each transition, for one critic's output."""
        return self.td_loss(q, steps, next_value)

    def train_step(self, batch: Experience) -> LossInfo:
        steps = self.td_loss.transitions(batch)
        alpha = self.tuned_values()["temperature"]
        observation, state, step_type = steps.inputs(self.value_and_entropy)

        values, next_value, next_entropy = self.both_ends(steps)
        steps.add_bonus(self._entropy, alpha)
        soft_value = next_value + alpha * ops.align(next_entropy, next_value)
        losses, errors = zip(*(self.loss_of_critic(q, steps, soft_value) for q in values))

        (value, entropy), _ = self.value_and_entropy(observation, state, step_type)
        actor_loss = -(value + alpha * entropy)

        wanted = self.target_entropy.value
        if self._is_discrete:
            wanted = discrete_target(self.target_entropy, self.action_spec, observation)
        surplus = entropy.detach() - wanted
        alpha_loss = self.fixed_temperature.value.isnan() * self.log_alpha * surplus

        critic_loss = functools.reduce(torch.add, losses)
        return LossInfo(
            {"critic": critic_loss, "actor": actor_loss, "alpha": alpha_loss},
            extra={"temperature": alpha, "entropy": entropy, "q": self.value_for_actor(values[:1])},
            priority=functools.reduce(torch.maximum, errors),
        )

    def after_update(self) -> None:
        self.target.update()
