"""Deep Q-learning (Mnih et al., 2015), with double Q-learning (van Hasselt et al., 2016).

Rainbow, QR-DQN, IQN and R2D2 are this algorithm with other heads, losses and replay.
"""

from collections.abc import Callable

from torch import Tensor

from alf_like import configurable, ops
from alf_like.algorithms.base import Algorithm, OffPolicyAlgorithm
from alf_like.algorithms.intrinsic_reward import IntrinsicRewardCtor
from alf_like.algorithms.td_loss import NStepTDLoss, OneStepTDLoss, Value
from alf_like.core.checks import NonNegative, PositiveCount
from alf_like.core.errors import ConfigError
from alf_like.core.hyperparameter import Hyperparameter, ScheduledFraction
from alf_like.core.nest import Nest
from alf_like.core.schedulers import LinearScheduler
from alf_like.core.specs import TensorSpec, action_mask
from alf_like.core.time_step import AlgStep, Experience, LossInfo, TimeStep
from alf_like.networks import Network, QNetwork, TargetNetwork, with_noise
from alf_like.optimizers import Adam, Optimizer


def _of_action(q: Value, action: Tensor) -> Value:
    if isinstance(q, Tensor):
        return ops.select(q, action)
    per_action, shared = q
    index = action[..., None, None].expand(*action.shape, 1, per_action.shape[-1])
    return type(q)(per_action.gather(-2, index).squeeze(-2), shared)


@configurable(denylist=["observation_spec", "action_spec"])
class DqnAlgorithm(OffPolicyAlgorithm):
    """Learns Q(s, a) for one discrete action, and explores epsilon-greedily.

    Args:
        rollout_epsilon_greedy: The chance of a random legal action. Unset, it falls from 1 to 0.05
            over the first 10,000 environment steps.
        double_q: Whether the online network chooses the action that the target network values.
        target_update_tau: How far the target network moves; 1 is a copy.
        target_update_period: The number of updates between its moves.
        epsilon_spread: Environment i of N explores with the chance
            `epsilon ** (1 + epsilon_spread * i / (N - 1))`. Ape-X has 7, with an epsilon of 0.4.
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
        critic_loss_ctor: Callable[..., NStepTDLoss] = OneStepTDLoss,
        epsilon_spread: NonNegative = 0.0,
        intrinsic_reward_ctor: IntrinsicRewardCtor | None = None,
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
        self.use_window(self.td_loss.window)
        self._double_q = double_q
        self._epsilon_spread = epsilon_spread
        self.add_optimizer(q_optimizer or Adam(), name="q")
        self.use_intrinsic_reward(intrinsic_reward_ctor)

    @staticmethod
    def why_unused(parameter: str, algorithm: Algorithm) -> str | None:
        if parameter == "epsilon_spread" and algorithm.num_environments == 1:
            return "there is only one environment"
        return None

    def initial_state(self, batch_size: int) -> Nest:
        return self.q_network.initial_state(batch_size)

    def _legal_values(self, q: Value, observation: Nest) -> Tensor:
        return ops.mask_illegal(self.td_loss.expected(q), action_mask(observation))

    def _act(self, time_step: TimeStep, state: Nest) -> tuple[Tensor, Nest]:
        q, state = self.q_network(time_step.observation, state)
        return self._legal_values(q, time_step.observation), state

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        with with_noise():
            q, state = self._act(time_step, state)
        epsilon = self.epsilon.value
        if self._epsilon_spread:
            last = max(self.num_environments - 1, len(q) - 1, 1)
            epsilon = epsilon ** (1 + self._epsilon_spread / last * time_step.env_id)
        return AlgStep(ops.epsilon_greedy(q, epsilon, action_mask(time_step.observation)), state)

    def predict_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        q, state = self._act(time_step, state)
        return AlgStep(q.argmax(-1), state)

    def predict_value(self, time_step: TimeStep, state: Nest) -> Tensor:
        return self._act(time_step, state)[0].amax(-1)

    def train_step(self, batch: Experience) -> LossInfo:
        steps = self.td_loss.transitions(batch)
        with with_noise():
            (q, own_losses), _ = self.q_network.with_losses(*steps.inputs(self.q_network))
            next_q = steps.at_end(self.target)
            chooser = steps.at_end(self.q_network) if self._double_q else next_q
        next_action = self._legal_values(chooser, steps.next_observation).argmax(-1)
        value, next_value = _of_action(q, steps.now.action), _of_action(next_q, next_action)
        if isinstance(value, Tensor):
            next_value = self.td_loss.expected(next_value)
        loss, priority = self.td_loss(value, steps, next_value)
        extra = {"q": self.td_loss.expected(value)}
        return LossInfo({"td": loss, **own_losses}, extra=extra, priority=priority)

    def after_update(self) -> None:
        self.target.update()
