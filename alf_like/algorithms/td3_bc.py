"""TD3+BC (Fujimoto and Gu, 2021, arXiv:2106.06860): TD3 whose actor stays near the data."""

from collections.abc import Callable

from torch import Tensor

from alf_like import configurable, ops
from alf_like.algorithms.ddpg import Td3Algorithm
from alf_like.algorithms.sac import NumCritics
from alf_like.algorithms.td_loss import NStepTDLoss, OneStepTDLoss
from alf_like.core.checks import PositiveCount
from alf_like.core.errors import ConfigError
from alf_like.core.hyperparameter import Hyperparameter, ScheduledFraction, ScheduledWeight
from alf_like.core.nest import Nest
from alf_like.core.specs import TensorSpec
from alf_like.core.time_step import Experience
from alf_like.networks import ActorNetwork, CriticNetwork, Network
from alf_like.optimizers import Optimizer


@configurable(denylist=["observation_spec", "action_spec"])
class Td3BcAlgorithm(Td3Algorithm):
    """For bounded continuous actions. `Td3Algorithm` describes the other arguments.

    Args:
        alpha: The weight of the critic's value, once that is divided by its mean size, against
            the squared distance from the recorded action. 0 is cloning.
    """

    random_initial_actions = False
    defaults = {"Adam.lr": 3e-4}

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: TensorSpec,
        actor_network_ctor: Callable[..., Network] = ActorNetwork,
        critic_network_ctor: Callable[..., Network] = CriticNetwork,
        actor_optimizer: Optimizer | None = None,
        critic_optimizer: Optimizer | None = None,
        alpha: ScheduledWeight = 2.5,
        target_update_tau: ScheduledFraction = 0.005,
        actor_update_period: PositiveCount = 2,
        exploration_std: ScheduledWeight = 0.1,
        num_critics: NumCritics = 2,
        critic_loss_ctor: Callable[..., NStepTDLoss] = OneStepTDLoss,
        target_noise_std: ScheduledWeight = 0.2,
        target_noise_clip: ScheduledWeight = 0.5,
    ) -> None:
        if action_spec.is_discrete or not action_spec.is_bounded:
            raise ConfigError(
                f"Td3BcAlgorithm needs a bounded Box action space, but the action is "
                f"{action_spec}. Use IqlAlgorithm or BcAlgorithm.",
                "TrainerConfig.algorithm_ctor",
            )
        super().__init__(
            observation_spec,
            action_spec,
            actor_network_ctor,
            critic_network_ctor,
            actor_optimizer,
            critic_optimizer,
            target_update_tau,
            target_update_period=actor_update_period,
            actor_update_period=actor_update_period,
            exploration_std=exploration_std,
            num_critics=num_critics,
            critic_loss_ctor=critic_loss_ctor,
            target_noise_std=target_noise_std,
            target_noise_clip=target_noise_clip,
        )
        self.alpha = Hyperparameter(alpha)

    def actor_loss(self, action: Tensor, q: Tensor, now: Experience) -> Tensor:
        size = ops.masked_mean(q.detach().abs(), now.valid).clamp(min=1e-8)
        distance = (action - now.action).square().reshape(*q.shape, -1).mean(-1)
        return distance - self.alpha.value / size * q
