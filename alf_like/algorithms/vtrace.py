"""IMPALA's V-trace (Espeholt et al., 2018, arXiv:1802.01561), for steps of an older policy."""

from collections.abc import Callable

import torch
from torch import Tensor

from alf_like import configurable, ops, summary
from alf_like.algorithms.ppo import PPOLoss
from alf_like.core.hyperparameter import Hyperparameter, ScheduledFraction, ScheduledWeight
from alf_like.core.time_step import Experience


@configurable
class VtraceLoss(PPOLoss):
    """A `loss_class` with which A2C and PPO can learn from asynchronous actors.

    V-trace corrects for the lag between an actor and the learner, once for each unroll. PPO's
    clipping then limits how far the epochs move from there. In A2C's single step it never acts, so
    that is IMPALA. `PPOLoss` describes the other arguments.

    Args:
        clip_rho: The largest ratio of probabilities in a value target. With more, the values are
            nearer to those of the present policy, and noisier.
        clip_pg_rho: The largest in an advantage.
    """

    corrects_for_lag = True

    def __init__(
        self,
        gamma: ScheduledFraction = 0.99,
        td_lambda: ScheduledFraction = 1.0,
        clip_rho: ScheduledWeight = 1.0,
        clip_pg_rho: ScheduledWeight = 1.0,
        entropy_regularization: ScheduledWeight | None = None,
        normalize_advantages: bool = False,
        td_loss_weight: ScheduledWeight = 0.5,
        td_error_loss_fn: Callable[[Tensor, Tensor], Tensor] = ops.element_wise_squared_loss,
        importance_ratio_clipping: ScheduledWeight = 0.2,
        value_clipping: ScheduledWeight | None = None,
    ) -> None:
        super().__init__(
            gamma,
            td_lambda,
            use_gae=True,
            use_td_lambda_return=True,
            entropy_regularization=entropy_regularization,
            normalize_advantages=normalize_advantages,
            td_loss_weight=td_loss_weight,
            td_error_loss_fn=td_error_loss_fn,
            importance_ratio_clipping=importance_ratio_clipping,
            value_clipping=value_clipping,
        )
        self.clip_rho, self.clip_pg_rho = Hyperparameter(clip_rho), Hyperparameter(clip_pg_rho)

    def corrected_targets(
        self, experience: Experience, value: Tensor, log_ratio: Tensor
    ) -> tuple[Tensor, Tensor]:
        reward, discount = experience.reward[1:], self.gamma.value * experience.discount[1:]
        log_ratio, valid = log_ratio[:-1], experience.valid[:-1]
        if summary.should_record_summaries():
            summary.scalar("values/vtrace_log_ratio", ops.masked_mean(log_ratio.abs(), valid))
        limits = self.td_lambda.value, self.clip_rho.value, self.clip_pg_rho.value
        advantage, gain = ops.vtrace(reward, discount, value, log_ratio.exp(), *limits, valid)
        last = torch.zeros_like(gain[:1])
        return torch.cat([advantage, last]), value + torch.cat([gain, last])
