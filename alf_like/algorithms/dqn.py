"""Deep Q-learning (Mnih et al., 2015), with double Q-learning (van Hasselt et al., 2016)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from alf_like import ops
from alf_like.algorithms.base import OffPolicyAlgorithm
from alf_like.algorithms.td_loss import OneStepTDLoss
from alf_like.core._checks import PositiveCount
from alf_like.core._configurable import configurable
from alf_like.core.errors import ConfigError
from alf_like.core.hyperparameter import Hyperparameter, ScheduledFraction
from alf_like.core.nest import Nest
from alf_like.core.schedulers import LinearScheduler
from alf_like.core.specs import TensorSpec, action_mask
from alf_like.core.time_step import AlgStep, Experience, LossInfo, TimeStep
from alf_like.networks import Network, QNetwork, TargetNetwork
from alf_like.optimizers import Adam, Optimizer


@configurable(denylist=["observation_spec", "action_spec"])
class DqnAlgorithm(OffPolicyAlgorithm):
    """Learns Q(s, a) for one discrete action, and explores epsilon-greedily.

    Args:
        rollout_epsilon_greedy: The chance of a random legal action. Unset, it falls from 1 to 0.05
            over the first 10,000 environment steps.
        double_q: Whether the online network chooses the action that the target network values.
        target_update_tau: How far the target network moves; 1 is a copy.
        target_update_period: The number of updates between its moves.
    """

    random_initial_actions = True
    defaults = {
        "TrainerConfig.initial_collect_steps": 1000,
        "TrainerConfig.mini_batch_size": 64,
        "Adam.lr": 5e-4,
        "Adam.gradient_clipping": 10.0,
        "Adam.clip_by_global_norm": True,
    }

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: TensorSpec,
        q_network_cls: Callable[..., Network] = QNetwork,
        q_optimizer: Optimizer | None = None,
        rollout_epsilon_greedy: ScheduledFraction | None = None,
        double_q: bool = True,
        target_update_tau: ScheduledFraction = 1.0,
        target_update_period: PositiveCount = 100,
        critic_loss_ctor: Callable[..., nn.Module] = OneStepTDLoss,
    ) -> None:
        super().__init__(observation_spec, action_spec)
        if not action_spec.is_discrete or action_spec.shape:
            other = "PPOAlgorithm" if action_spec.is_discrete else "SacAlgorithm or PPOAlgorithm"
            raise ConfigError(
                f"DqnAlgorithm needs a Discrete action space, but the action is {action_spec}. "
                f"Use {other}.",
                "TrainerConfig.algorithm_ctor",
            )
        if rollout_epsilon_greedy is None:
            rollout_epsilon_greedy = LinearScheduler("env_steps", [(0, 1.0), (10_000, 0.05)])
        self.epsilon = Hyperparameter(rollout_epsilon_greedy)
        self.q_network = q_network_cls(observation_spec, action_spec)
        self.target = TargetNetwork(self.q_network, target_update_tau, target_update_period)
        self.td_loss = critic_loss_ctor()
        self._double_q = double_q
        self.add_optimizer(q_optimizer or Adam(), name="q")

    def initial_state(self, batch_size: int) -> Nest:
        return self.q_network.initial_state(batch_size)

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        q, state = self.q_network(time_step.observation, state)
        explores = torch.rand(len(q), device=q.device) < self.epsilon.value
        random_action = ops.random_legal_action(q, action_mask(time_step.observation))
        return AlgStep(torch.where(explores, random_action, q.argmax(-1)), state)

    def predict_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        q, state = self.q_network(time_step.observation, state)
        return AlgStep(q.argmax(-1), state)

    def predict_value(self, time_step: TimeStep, state: Nest) -> Tensor:
        return self.q_network(time_step.observation, state)[0].amax(-1)

    def train_step(self, batch: Experience) -> LossInfo:
        now, after = batch.transitions()
        value = ops.select(self.q_network(*now.network_inputs())[0], now.action)
        with torch.no_grad():
            next_q, _ = self.target(*after.network_inputs())
            chooser = self.q_network(*after.network_inputs())[0] if self._double_q else next_q
            next_value = ops.greedy_value(chooser, next_q)
        # A filler's action may be illegal, and its value of -1e30 would overflow the loss.
        value = torch.where(now.valid, value, 0)
        return LossInfo({"td": self.td_loss(value, after, next_value)}, extra={"q": value})

    def after_update(self) -> None:
        self.target.update()
