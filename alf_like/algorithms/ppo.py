"""Proximal policy optimisation (Schulman et al., 2017)."""

from collections.abc import Callable

from torch import Tensor

from alf_like import configurable, ops
from alf_like.algorithms.actor_critic import ActorCriticBase, ActorCriticInfo, ActorCriticLoss
from alf_like.algorithms.base import OffPolicyAlgorithm
from alf_like.core.hyperparameter import Hyperparameter, ScheduledFraction, ScheduledWeight
from alf_like.core.time_step import Window


@configurable
class PPOLoss(ActorCriticLoss):
    """`ActorCriticLoss` with the clipped surrogate in place of the policy gradient."""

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

    def policy_loss(self, log_prob: Tensor, advantage: Tensor, info: ActorCriticInfo) -> Tensor:
        # The bound keeps a ratio that is far past the clipping range from overflowing.
        ratio = (log_prob - info.log_prob).clamp(max=20).exp()
        return ops.clipped_surrogate_loss(ratio, advantage, self.importance_ratio_clipping.value)


@configurable(denylist=["observation_spec", "action_spec"])
class PPOAlgorithm(ActorCriticBase, OffPolicyAlgorithm):
    """Several epochs of minibatch steps on each unroll. `loss_class` is `PPOLoss` by default."""

    is_on_policy = True
    window = Window(length=1, bootstraps=False)
    defaults = {
        "create_environment.num_parallel_environments": 8,
        "TrainerConfig.unroll_length": 128,
        "TrainerConfig.mini_batch_size": 128,
        "TrainerConfig.num_updates_per_train_iter": 10,
        "TrainerConfig.whole_replay_buffer_training": True,
        "Adam.lr": 5e-4,
    }
    default_loss_class = PPOLoss
