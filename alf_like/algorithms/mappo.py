"""Multi-agent PPO (Yu et al., 2022, arXiv:2103.01955).

Each agent acts on its own observation. The critic, which only training needs, sees the global state
beside it. The platform does the rest: to this algorithm, a group's agents are rows of the batch.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from alf_like import configurable
from alf_like.algorithms.actor_critic import ActorCriticLoss
from alf_like.algorithms.intrinsic_reward import IntrinsicRewardCtor
from alf_like.algorithms.ppo import PPOAlgorithm
from alf_like.core.hyperparameter import ScheduledWeight
from alf_like.core.nest import Nest
from alf_like.core.specs import without_global_state
from alf_like.networks import ActorDistributionNetwork, Network, ValueNetwork
from alf_like.optimizers import Optimizer


class _Local(Network):
    """An actor from which the global state is hidden."""

    def __init__(self, actor: Network) -> None:
        super().__init__()
        self.network = actor

    def initial_state(self, batch_size: int) -> Nest:
        return self.network.initial_state(batch_size)

    def forward(self, observation: Nest, state: Nest = (), step_type: Tensor | None = None) -> Any:
        return self.network(without_global_state(observation), state, step_type)


@configurable(denylist=["observation_spec", "action_spec"])
class MappoAlgorithm(PPOAlgorithm):
    """`PPOAlgorithm` whose critic also sees the observation's `global_state`."""

    uses_global_state = True
    defaults = {"create_environment.global_state": True}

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
            lambda seen, action: _Local(actor_network_ctor(without_global_state(seen), action)),
            value_network_ctor,
            optimizer,
            loss_class,
            intrinsic_reward_ctor,
            target_kl,
        )
