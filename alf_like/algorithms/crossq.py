"""CrossQ (Bhatt et al., 2024, arXiv:1902.05605): SAC with batch norm, and no target critics.

The actions from replay and the policy's next actions have different distributions. So the critics
see both ends of the transitions as one batch, whose statistics then suit both.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from alf_like import configurable
from alf_like.algorithms.intrinsic_reward import IntrinsicRewardCtor
from alf_like.algorithms.sac import NumCritics, SacAlgorithm
from alf_like.algorithms.target_entropy import TargetEntropy
from alf_like.algorithms.td_loss import NStepTDLoss, OneStepTDLoss
from alf_like.algorithms.transitions import Transitions
from alf_like.core.checks import PositiveCount
from alf_like.core.errors import ConfigError
from alf_like.core.hyperparameter import ScheduledWeight
from alf_like.core.nest import Nest, flatten, map_structure
from alf_like.core.specs import TensorSpec
from alf_like.networks import ActorDistributionNetwork, CriticNetwork, Network, evaluating
from alf_like.optimizers import Optimizer


@configurable(denylist=["observation_spec", "action_spec"])
class CrossQAlgorithm(SacAlgorithm):
    """For bounded continuous actions. `SacAlgorithm` describes the arguments.

    The critics cannot have a memory. In the paper they are 2,048 units wide.
    """

    defaults = {"EncodingNetwork.norm": "renorm", "Adam.betas": (0.5, 0.999)}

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
        actor_update_period: PositiveCount = 3,
        critic_loss_ctor: Callable[..., NStepTDLoss] = OneStepTDLoss,
        intrinsic_reward_ctor: IntrinsicRewardCtor | None = None,
        num_critics: NumCritics = 2,
    ) -> None:
        if action_spec.is_discrete:
            raise ConfigError(
                "CrossQAlgorithm needs a bounded Box action space, but the action is "
                f"{action_spec}. Use SacAlgorithm or PqnAlgorithm.",
                "TrainerConfig.algorithm_ctor",
            )
        super().__init__(
            observation_spec,
            action_spec,
            actor_network_cls,
            critic_network_cls,
            actor_optimizer,
            critic_optimizer,
            alpha_optimizer,
            target_entropy,
            initial_log_alpha,
            temperature,
            actor_update_period=actor_update_period,
            critic_loss_ctor=critic_loss_ctor,
            intrinsic_reward_ctor=intrinsic_reward_ctor,
            num_critics=num_critics,
            num_sampled_critics=None,
        )
        if flatten(self.critics.initial_state(1)):
            raise ConfigError(
                "CrossQAlgorithm's critics take both ends of a transition as one batch, so they "
                "cannot have a memory. Use a FrameStacker, or SacAlgorithm."
            )
        del self.target

    def _draw(self, observation: Nest, state: Nest, step_type: Tensor) -> tuple[Nest, Nest]:
        with evaluating(self.actor):
            policy, actor_state = self.actor(observation, state[0], step_type)
        return policy.sample_with_log_prob(), (actor_state, state[1])

    def both_ends(self, steps: Transitions) -> tuple[list[Tensor], Tensor, Tensor]:
        next_action, log_prob = steps.at_end(self._draw)
        start = steps.now.observation, steps.now.action
        end = steps.next_observation, next_action
        values, _ = self.critics(map_structure(lambda *ends: torch.cat(ends), start, end))
        now, later = zip(*(q.chunk(2) for q in values))
        return list(now), self.value_for_target(list(later)).detach(), -log_prob

    def value_and_entropy(
        self, observation: Nest, state: Nest, step_type: Tensor, is_target: bool = False
    ) -> tuple[tuple[Tensor, Tensor], Nest]:
        with evaluating(self.critics):
            return super().value_and_entropy(observation, state, step_type)

    def after_update(self) -> None:
        """There is no target to move."""
