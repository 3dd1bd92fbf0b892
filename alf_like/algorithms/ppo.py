"""Proximal policy optimisation (Schulman et al., 2017)."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from alf_like import configurable, ops
from alf_like.algorithms.actor_critic import ActorCriticBase, ActorCriticInfo, ActorCriticLoss
from alf_like.algorithms.base import OffPolicyAlgorithm
from alf_like.algorithms.intrinsic_reward import IntrinsicRewardCtor
from alf_like.core.errors import ConfigError
from alf_like.core.hyperparameter import Hyperparameter, ScheduledFraction, ScheduledWeight
from alf_like.core.nest import Nest
from alf_like.core.time_step import Experience, LossInfo, Window
from alf_like.networks import ActorDistributionNetwork, Network, ValueNetwork
from alf_like.optimizers import Optimizer


class InfoWithValue(NamedTuple):
    """`ActorCriticInfo`, and the value from before the updates."""

    draw: Nest
    log_prob: Tensor
    advantage: Tensor
    target_value: Tensor
    value: Tensor


@configurable
class PPOLoss(ActorCriticLoss):
    """`ActorCriticLoss` with the clipped surrogate in place of the policy gradient.

    Args:
        importance_ratio_clipping: How far from 1 the ratio of new to old probabilities still gains.
        value_clipping: How far from its old prediction the value still gains. Unset, no limit.
    """

    def __init__(
        self,
        gamma: ScheduledFraction = 0.99,
        td_lambda: ScheduledFraction = 0.95,
        use_gae: bool = True,
        use_td_lambda_return: bool = True,
        entropy_regularization: ScheduledWeight | None = None,
        normalize_advantages: bool = True,
        td_loss_weight: ScheduledWeight = 0.5,
        td_error_loss_fn: Callable[[Tensor, Tensor], Tensor] = ops.element_wise_squared_loss,
        importance_ratio_clipping: ScheduledWeight = 0.2,
        value_clipping: ScheduledWeight | None = None,
    ) -> None:
        super().__init__(
            gamma,
            td_lambda,
            use_gae,
            use_td_lambda_return,
            entropy_regularization,
            normalize_advantages,
            td_loss_weight,
            td_error_loss_fn,
        )
        self.importance_ratio_clipping = Hyperparameter(importance_ratio_clipping)
        self._value_clipping = None if value_clipping is None else Hyperparameter(value_clipping)

    def info_to_store(self, info: ActorCriticInfo, value: Tensor) -> Nest:
        return info if self._value_clipping is None else InfoWithValue(*info, value)

    def _log_ratio(self, log_prob: Tensor, info: ActorCriticInfo) -> Tensor:
        # The bound keeps a ratio that is far past the clipping range from overflowing.
        return (log_prob - info.log_prob).clamp(max=20)

    def policy_loss(self, log_prob: Tensor, advantage: Tensor, info: ActorCriticInfo) -> Tensor:
        ratio = self._log_ratio(log_prob, info).exp()
        return ops.clipped_surrogate_loss(ratio, advantage, self.importance_ratio_clipping.value)

    def unweighted_value_loss(self, value: Tensor, info: Nest) -> Tensor:
        loss = super().unweighted_value_loss(value, info)
        if self._value_clipping is None:
            return loss
        old, limit = info.value, self._value_clipping.value
        return torch.maximum(
            loss, super().unweighted_value_loss(value.clamp(old - limit, old + limit), info)
        )

    def values_to_log(self, log_prob: Tensor, info: ActorCriticInfo) -> dict[str, Tensor]:
        """The estimate of KL(old, new) is Schulman's (2020), which is never negative."""
        log_ratio = self._log_ratio(log_prob, info)
        change = log_ratio.exp() - 1
        is_clipped = change.abs() > self.importance_ratio_clipping.value
        return {"approx_kl": change - log_ratio, "clip_fraction": is_clipped}


@configurable(denylist=["observation_spec", "action_spec"])
class PPOAlgorithm(ActorCriticBase, OffPolicyAlgorithm):
    """Several epochs of minibatch steps on each unroll. `loss_class` is `PPOLoss` by default.

    Args:
        target_kl: An iteration's epochs end before the first minibatch whose approximate KL
            divergence from the policy that acted is above 1.5 times this, as in Spinning Up.
    """

    is_on_policy = True
    window = Window(length=1, bootstraps=False)
    defaults = {
        "create_environment.num_parallel_environments": 8,
        "TrainerConfig.unroll_length": 128,
        "TrainerConfig.mini_batch_size": 128,
        "TrainerConfig.num_updates_per_train_iter": 10,
        "TrainerConfig.whole_replay_buffer_training": True,
        "Adam.lr": 5e-4,
        "VtraceLoss.normalize_advantages": True,
        "VtraceLoss.td_lambda": 0.95,
    }
    default_loss_class = PPOLoss

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        actor_network_ctor: Callable[..., Network] = ActorDistributionNetwork,
        value_network_ctor: Callable[..., Network] = ValueNetwork,
        optimizer: Optimizer | None = None,
        loss_class: Callable[..., ActorCriticLoss] | None = None,
        intrinsic_reward_ctor: IntrinsicRewardCtor | None = None,
        target_kl: ScheduledWeight | None = None,
    ) -> None:
        super().__init__(
            observation_spec,
            action_spec,
            actor_network_ctor,
            value_network_ctor,
            optimizer,
            loss_class,
            intrinsic_reward_ctor,
        )
        self._target_kl = None if target_kl is None else Hyperparameter(target_kl)

    def should_stop_updates(self, batch: Experience, info: LossInfo) -> Tensor | None:
        if self._target_kl is None:
            return None
        if (divergence := (info.extra or {}).get("approx_kl")) is None:
            raise ConfigError(
                "PPOAlgorithm.target_kl needs a loss that logs 'approx_kl', as PPOLoss does.",
                "PPOAlgorithm.target_kl",
            )
        valid = batch.valid[: len(divergence)]
        return ops.masked_mean(divergence, valid) > 1.5 * self._target_kl.value
