"""Truncated quantile critics (Kuznetsov et al., 2020, arXiv:2005.04269).

SAC whose critics learn quantiles of the return. Their target pools the quantiles of all target
critics and drops the highest, which limits overestimation more finely than a minimum does.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated

import torch
from torch import Tensor

from alf_like import configurable
from alf_like.algorithms.intrinsic_reward import IntrinsicRewardCtor
from alf_like.algorithms.sac import NumCritics, SacAlgorithm
from alf_like.algorithms.target_entropy import TargetEntropy
from alf_like.algorithms.td_loss import NStepTDLoss, OneStepTDLoss
from alf_like.algorithms.transitions import Transitions
from alf_like.core.checks import Count, PositiveCount, Range
from alf_like.core.errors import ConfigError
from alf_like.core.hyperparameter import ScheduledFraction, ScheduledWeight
from alf_like.core.nest import Nest
from alf_like.core.specs import TensorSpec
from alf_like.networks import ActorDistributionNetwork, CriticNetwork, Network, QuantileReturns
from alf_like.optimizers import Optimizer


@configurable(denylist=["observation_spec", "action_spec"])
class TqcAlgorithm(SacAlgorithm):
    """For bounded continuous actions. `SacAlgorithm` describes the other arguments.

    Args:
        critic_network_cls: It also gets `num_outputs`, and gives that many values on a last axis.
        num_quantiles: How many each critic learns.
        top_quantiles_to_drop_per_net: The pool loses its highest, this many for each critic.
    """

    levels: Tensor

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
        intrinsic_reward_ctor: IntrinsicRewardCtor | None = None,
        num_critics: NumCritics = 2,
        num_quantiles: Annotated[int, Range(1, 1000)] = 25,
        top_quantiles_to_drop_per_net: Count = 2,
    ) -> None:
        if action_spec.is_discrete:
            raise ConfigError(
                f"TqcAlgorithm needs a bounded Box action space, but the action is {action_spec}. "
                "Use SacAlgorithm, or DqnAlgorithm with a QuantileQHead.",
                "TrainerConfig.algorithm_ctor",
            )
        if top_quantiles_to_drop_per_net >= num_quantiles:
            key = "TqcAlgorithm.top_quantiles_to_drop_per_net"
            raise ConfigError(f"{key} must be below num_quantiles, which is {num_quantiles}.", key)
        try:
            inspect.signature(critic_network_cls).bind_partial(num_outputs=num_quantiles)
        except TypeError:
            key = "TqcAlgorithm.critic_network_cls"
            problem = "must take `num_outputs`, and give that many values on a last axis"
            raise ConfigError(f"{key} {problem}, as CriticNetwork does.", key) from None
        super().__init__(
            observation_spec,
            action_spec,
            actor_network_cls,
            functools.partial(critic_network_cls, num_outputs=num_quantiles),
            actor_optimizer,
            critic_optimizer,
            alpha_optimizer,
            target_entropy,
            initial_log_alpha,
            temperature,
            target_update_tau,
            target_update_period,
            actor_update_period,
            critic_loss_ctor,
            intrinsic_reward_ctor=intrinsic_reward_ctor,
            num_critics=num_critics,
            num_sampled_critics=None,
        )
        levels = (torch.arange(num_quantiles) + 0.5) / num_quantiles
        self.register_buffer("levels", levels, persistent=False)
        self._num_kept = num_critics * (num_quantiles - top_quantiles_to_drop_per_net)

    def value_for_actor(self, values: list[Tensor]) -> Tensor:
        return self.td_loss.expected(torch.cat(values, -1)).mean(-1)

    def value_for_target(self, values: list[Tensor]) -> Tensor:
        """Equally likely returns, `[T, B, kept]`."""
        pool = torch.cat(values, -1).sort(-1).values
        return self.td_loss.expected(pool[..., : self._num_kept])

    def loss_of_critic(
        self, q: Tensor, steps: Transitions, next_value: Tensor
    ) -> tuple[Tensor, ...]:
        return self.td_loss(QuantileReturns(q, self.levels), steps, next_value)
