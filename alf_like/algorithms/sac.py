"""Soft actor-critic with a tuned temperature (Haarnoja et al., 2018, arXiv:1812.05905)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from alf_like.algorithms.base import OffPolicyAlgorithm
from alf_like.algorithms.td_loss import OneStepTDLoss
from alf_like.core._checks import PositiveCount
from alf_like.core._configurable import configurable
from alf_like.core.errors import ConfigError
from alf_like.core.hyperparameter import Hyperparameter, ScheduledFraction, ScheduledWeight
from alf_like.core.nest import Nest
from alf_like.core.schedulers import Scheduler
from alf_like.core.specs import TensorSpec
from alf_like.core.time_step import AlgStep, Experience, LossInfo, TimeStep
from alf_like.networks import ActorDistributionNetwork, CriticNetwork, Network, TargetNetwork
from alf_like.optimizers import Adam, Optimizer


class _TwinCritics(nn.ModuleList):
    def forward(self, observation: Nest, action: Tensor) -> list[Tensor]:
        return [critic((observation, action))[0] for critic in self]


@configurable(denylist=["observation_spec", "action_spec"])
class SacAlgorithm(OffPolicyAlgorithm):
    """Maximises return plus entropy, for bounded continuous actions.

    Args:
        target_entropy: What the temperature is tuned to reach, for actions scaled to [-1, 1].
            Unset, it is minus the number of action dimensions.
        initial_log_alpha: The logarithm of the first temperature.
        temperature: A temperature to use in place of the tuned one, which then rests.
        target_update_tau: How far the target critics move; 1 is a copy.
        target_update_period: The number of updates between their moves.
        actor_update_period: The number of updates between steps of the actor and temperature.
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
        target_entropy: float | Scheduler | None = None,
        initial_log_alpha: float = 0.0,
        temperature: ScheduledWeight | None = None,
        target_update_tau: ScheduledFraction = 0.005,
        target_update_period: PositiveCount = 1,
        actor_update_period: PositiveCount = 1,
        critic_loss_ctor: Callable[..., nn.Module] = OneStepTDLoss,
    ) -> None:
        super().__init__(observation_spec, action_spec)
        if action_spec.is_discrete or not action_spec.is_bounded:
            is_one_choice = action_spec.is_discrete and not action_spec.shape
            raise ConfigError(
                f"SacAlgorithm needs a bounded Box action space, but the action is {action_spec}. "
                f"Use {'DqnAlgorithm or ' if is_one_choice else ''}PPOAlgorithm.",
                "TrainerConfig.algorithm_ctor",
            )
        self.actor = actor_network_cls(observation_spec, action_spec)
        self.critics = _TwinCritics(
            critic_network_cls(observation_spec, action_spec) for _ in range(2)
        )
        self.target = TargetNetwork(self.critics, target_update_tau, target_update_period)
        self.log_alpha = nn.Parameter(torch.tensor(float(initial_log_alpha)))
        self.fixed_temperature = Hyperparameter(temperature)
        self.target_entropy = Hyperparameter(
            -action_spec.numel if target_entropy is None else target_entropy
        )
        self.td_loss = critic_loss_ctor()
        period = actor_update_period
        self.add_optimizer(critic_optimizer or Adam(), [self.critics], losses=["critic"])
        self.add_optimizer(actor_optimizer or Adam(), [self.actor], losses=["actor"], period=period)
        self.add_optimizer(
            alpha_optimizer or Adam(), [self.log_alpha], losses=["alpha"], period=period
        )

    def initial_state(self, batch_size: int) -> Nest:
        return self.actor.initial_state(batch_size)

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        policy, state = self.actor(time_step.observation, state)
        return AlgStep(policy.sample(), state)

    def predict_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        policy, state = self.actor(time_step.observation, state)
        return AlgStep(policy.mode(), state)

    def predict_value(self, time_step: TimeStep, state: Nest) -> Tensor:
        action = self.predict_step(time_step, state).output
        return torch.minimum(*self.critics(time_step.observation, action))

    def train_step(self, batch: Experience) -> LossInfo:
        now, after = batch.transitions()
        alpha = self.fixed_temperature.or_else(self.log_alpha.detach().exp())

        with torch.no_grad():
            next_policy, _ = self.actor(*after.network_inputs())
            next_action, next_log_prob = next_policy.sample_with_log_prob()
            next_q = torch.minimum(*self.target(after.observation, next_action))
            next_value = next_q - alpha * next_log_prob
        q1, q2 = self.critics(now.observation, now.action)
        critic_loss = self.td_loss(q1, after, next_value) + self.td_loss(q2, after, next_value)

        policy, _ = self.actor(*now.network_inputs())
        action, log_prob = policy.sample_with_log_prob()
        actor_loss = alpha * log_prob - torch.minimum(*self.critics(now.observation, action))

        entropy = -log_prob.detach()
        is_tuned = self.fixed_temperature.value.isnan()
        alpha_loss = is_tuned * self.log_alpha * (entropy - self.target_entropy.value)

        return LossInfo(
            {"critic": critic_loss, "actor": actor_loss, "alpha": alpha_loss},
            extra={"temperature": alpha, "entropy": entropy, "q": q1},
        )

    def after_update(self) -> None:
        self.target.update()
