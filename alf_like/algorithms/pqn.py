"""The parallelised Q-network (Gallici et al., 2025, arXiv:2407.04811).

Q-learning without replay or a target network: many environments take the place of the one, and
layer norm that of the other. Its targets are Peng's Q(lambda) returns.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from alf_like import configurable, ops
from alf_like.algorithms.base import OffPolicyAlgorithm
from alf_like.algorithms.intrinsic_reward import IntrinsicRewardCtor
from alf_like.core.errors import ConfigError
from alf_like.core.hyperparameter import Hyperparameter, ScheduledFraction
from alf_like.core.nest import Nest
from alf_like.core.schedulers import LinearScheduler
from alf_like.core.specs import TensorSpec, action_mask
from alf_like.core.time_step import AlgStep, Experience, LossInfo, TimeStep, Window
from alf_like.networks import Network, QNetwork, require_plain_values
from alf_like.optimizers import Optimizer, RAdam


@configurable(denylist=["observation_spec", "action_spec"])
class PqnAlgorithm(OffPolicyAlgorithm):
    """Several epochs of minibatch steps on each unroll, for one discrete action.

    Args:
        rollout_epsilon_greedy: The chance of a random legal action. Unset, it falls from 1 to 0.05
            over the first 50,000 environment steps.
        td_lambda: 0 gives Q-learning's one-step target, and 1 the rewards of the whole unroll.
    """

    is_on_policy = True
    window = Window(length=1, bootstraps=False)
    defaults = {
        "create_environment.num_parallel_environments": 32,
        "TrainerConfig.unroll_length": 32,
        "TrainerConfig.mini_batch_size": 128,
        "TrainerConfig.num_updates_per_train_iter": 2,
        "TrainerConfig.whole_replay_buffer_training": True,
        "EncodingNetwork.norm": "layer",
        "RAdam.lr": 5e-4,
        "RAdam.gradient_clipping": 10.0,
        "RAdam.clip_by_global_norm": True,
    }

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: TensorSpec,
        q_network_cls: Callable[..., Network] = QNetwork,
        optimizer: Optimizer | None = None,
        rollout_epsilon_greedy: ScheduledFraction | None = None,
        gamma: ScheduledFraction = 0.99,
        td_lambda: ScheduledFraction = 0.65,
        intrinsic_reward_ctor: IntrinsicRewardCtor | None = None,
    ) -> None:
        super().__init__(observation_spec, action_spec)
        if not action_spec.is_discrete or action_spec.shape:
            raise ConfigError(
                f"PqnAlgorithm needs a Discrete action space, but the action is {action_spec}. "
                "Use PPOAlgorithm.",
                "TrainerConfig.algorithm_ctor",
            )
        self.q_network = q_network_cls(observation_spec, action_spec)
        require_plain_values(self, [self.q_network])
        if rollout_epsilon_greedy is None:
            rollout_epsilon_greedy = LinearScheduler("env_steps", [(0, 1.0), (50_000, 0.05)])
        self.epsilon = Hyperparameter(rollout_epsilon_greedy)
        self.gamma, self.td_lambda = Hyperparameter(gamma), Hyperparameter(td_lambda)
        self.add_optimizer(optimizer or RAdam(), name="q")
        self.use_window(self.window)
        self.use_intrinsic_reward(intrinsic_reward_ctor)

    def initial_state(self, batch_size: int) -> Nest:
        return self.q_network.initial_state(batch_size)

    def _q(
        self, observation: Nest, state: Nest, step_type: Tensor | None = None
    ) -> tuple[Tensor, Nest]:
        q, state = self.q_network(observation, state, step_type)
        return ops.mask_illegal(q, action_mask(observation)), state

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        q, state = self._q(time_step.observation, state)
        mask = action_mask(time_step.observation)
        return AlgStep(ops.epsilon_greedy(q, self.epsilon.value, mask), state, q.amax(-1))

    def predict_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        q, state = self._q(time_step.observation, state)
        return AlgStep(q.argmax(-1), state)

    def predict_value(self, time_step: TimeStep, state: Nest) -> Tensor:
        return self._q(time_step.observation, state)[0].amax(-1)

    def preprocess_experience(self, experience: Experience) -> Experience:
        """Acting has left each step's best value in `rollout_info`. This puts its target there."""
        last = self._q(*experience.steps(start=-1).network_inputs())[0].amax(-1)
        best = torch.cat([experience.rollout_info[:-1], last])
        reward, discount = experience.reward[1:], self.gamma.value * experience.discount[1:]
        valid = experience.valid[:-1]
        target = ops.lambda_return(reward, discount, best, self.td_lambda.value, valid)
        return experience._replace(rollout_info=torch.cat([target, last]))

    def train_step(self, batch: Experience) -> LossInfo:
        batch = self.without_extra_step(batch)
        q = ops.select(self._q(*batch.network_inputs())[0], batch.action)
        q = torch.where(batch.valid, q, 0)  # A filler's action may be illegal.
        return LossInfo({"td": 0.5 * (batch.rollout_info - q).square()}, extra={"q": q})
