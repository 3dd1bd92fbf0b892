"""MuZero (Schrittwieser et al., 2020): search with a learned model, and learn from the search."""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor, nn

from alf_like import configurable, ops
from alf_like.algorithms.base import OffPolicyAlgorithm
from alf_like.algorithms.mcts import MCTS, Search
from alf_like.core.checks import Fraction, PositiveCount, Range
from alf_like.core.errors import ConfigError
from alf_like.core.hyperparameter import Hyperparameter, ScheduledFraction, ScheduledWeight
from alf_like.core.nest import Nest, map_structure
from alf_like.core.specs import TensorSpec, action_mask, is_game
from alf_like.core.time_step import AlgStep, Experience, LossInfo, TimeStep, Window
from alf_like.networks import (
    CategoricalSupport,
    MlpModel,
    OutputSizes,
    ScalarSupport,
    Support,
    TargetNetwork,
)
from alf_like.optimizers import Adam, Optimizer

_Steps = Annotated[int, Range(1, 1000)]


class SearchResult(NamedTuple):
    """What replay keeps of a step's search."""

    policy: Tensor
    value: Tensor


class Targets(NamedTuple):
    """For each of the K + 1 steps of each unroll: `[K + 1, T, B, ...]`.

    `action[k]` leads from step k to step k + 1, and earns `reward[k + 1]`. A step that is not
    `known`, because it lies past a time limit, has no loss. A `policy` of zeros has none either.
    """

    action: Tensor
    reward: Tensor
    value: Tensor
    policy: Tensor
    known: Tensor


@configurable(denylist=["observation_spec", "action_spec"])
class MuzeroAlgorithm(OffPolicyAlgorithm):
    """For one discrete action. An observation with `to_play` makes it a two-player game.

    Args:
        model_ctor: Builds a module with `initial_inference` and `recurrent_inference`.
        search: Unset, `MCTS()`.
        discount: Unset, 1 in a game and 0.997 otherwise.
        num_unroll_steps: How far the model is unrolled in training.
        td_steps: How many rewards a value target sums before it bootstraps.
        value_support: Unset, `ScalarSupport()` in a game and `CategoricalSupport()` otherwise. So
            is `reward_support`.
        recurrent_gradient_scaling_factor: What each step of the dynamics scales the gradient by.
        reanalyze_ratio: The share of each batch whose targets are worked out anew: the policy by
            a search, and the value to bootstrap from by the network.
        target_update_period: The updates between copies of the network that does so. With 1 it is
            the current one.
    """

    plays_games = True
    defaults = {
        "create_environment.num_parallel_environments": 16,
        "TrainerConfig.initial_collect_steps": 1000,
        "TrainerConfig.mini_batch_size": 128,
        "Adam.lr": 2e-3,
        "Adam.gradient_clipping": 5.0,
        "Adam.clip_by_global_norm": True,
    }

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: TensorSpec,
        model_ctor: Callable[..., nn.Module] = MlpModel,
        search: Search | None = None,
        optimizer: Optimizer | None = None,
        discount: ScheduledFraction | None = None,
        num_unroll_steps: _Steps = 5,
        td_steps: _Steps = 10,
        value_support: Support | None = None,
        reward_support: Support | None = None,
        value_loss_weight: ScheduledWeight = 1.0,
        reward_loss_weight: ScheduledWeight = 1.0,
        recurrent_gradient_scaling_factor: Fraction = 0.5,
        reanalyze_ratio: Fraction = 0.0,
        target_update_period: PositiveCount = 1,
    ) -> None:
        super().__init__(observation_spec, action_spec)
        if not action_spec.is_discrete or action_spec.shape:
            other = "PPOAlgorithm" if action_spec.is_discrete else "SacAlgorithm or PPOAlgorithm"
            raise ConfigError(
                f"MuzeroAlgorithm needs a Discrete action space, but the action is {action_spec}. "
                f"Use {other}.",
                "TrainerConfig.algorithm_ctor",
            )
        has_opponent = is_game(observation_spec)
        # A value is that of the player to move, so each move of a game turns its sign.
        self._sign = -1.0 if has_opponent else 1.0
        usual_discount, usual_support = (
            (1.0, ScalarSupport) if has_opponent else (0.997, CategoricalSupport)
        )
        self.discount = Hyperparameter(usual_discount if discount is None else discount)
        self.value_loss_weight = Hyperparameter(value_loss_weight)
        self.reward_loss_weight = Hyperparameter(reward_loss_weight)
        self.value_support = value_support or usual_support()
        self.reward_support = reward_support or usual_support()
        self._num_actions = action_spec.num_categories[0]
        sizes = OutputSizes(self._num_actions, self.value_support.size, self.reward_support.size)
        self.model: Any = model_ctor(observation_spec, sizes)
        self.search = search or MCTS()
        self.target = (
            TargetNetwork(self.model, period=target_update_period) if reanalyze_ratio else None
        )
        self._unroll_steps, self._td_steps = num_unroll_steps, td_steps
        self._gradient_scale = recurrent_gradient_scaling_factor
        self._reanalyze_ratio = reanalyze_ratio
        self.use_window(Window(look_ahead=num_unroll_steps + td_steps - 1))
        self.add_optimizer(optimizer or Adam())

    def plan(self, observation: Nest, explores: bool, model: Any = None) -> ops.Plan:
        """Search from observations `[B, ...]`."""
        model = model or self.model
        first = model.initial_inference(observation)
        value = self.value_support.number(first.value)
        discount = (self._sign * self.discount.value).expand(len(value))

        def step(state: Nest, action: Tensor) -> ops.Leaf:
            found = model.recurrent_inference(state, action)
            value = self.value_support.number(found.value)
            reward = self.reward_support.number(found.reward)
            return ops.Leaf(found.state, value, found.logits, reward, discount)

        root = ops.Root(first.state, value, first.logits, action_mask(observation))
        return self.search(root, step, explores)

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        plan = self.plan(time_step.observation, explores=True)
        return AlgStep(plan.action, info=SearchResult(plan.policy, plan.value))

    def predict_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        return AlgStep(self.plan(time_step.observation, explores=False).action)

    def predict_value(self, time_step: TimeStep, state: Nest) -> Tensor:
        return self.value_support.number(self.model.initial_inference(time_step.observation).value)

    @torch.no_grad()
    def _reanalyzed(self, batch: Experience, model: Any) -> SearchResult:
        stored, size = batch.rollout_info, batch.valid.shape[1]
        count = max(1, round(self._reanalyze_ratio * size))
        chosen = torch.randperm(size)[:count].to(batch.valid.device)
        seen = map_structure(lambda leaf: leaf.index_select(1, chosen), batch.observation)
        searched = len(batch.valid) - self._td_steps  # Later steps only serve to bootstrap.
        policy = self.plan(_as_batch(seen, searched), True, model).policy
        value = self.value_support.number(model.initial_inference(_as_batch(seen)).value)
        return SearchResult(
            stored.policy[:searched].index_copy(1, chosen, policy.unflatten(0, (-1, count))),
            stored.value.index_copy(1, chosen, value.unflatten(0, (-1, count))),
        )

    def targets(self, batch: Experience) -> Targets:
        """What the model is to predict when it is unrolled from each step that is trained on."""
        found = batch.rollout_info
        if self.target is not None:
            found = self._reanalyzed(batch, self.target.network)
        is_last, goes_on = batch.time_step.is_last(), batch.discount > 0
        discount = self._sign * self.discount.value * batch.discount
        rewards, decay, span = ops.n_step_transition(
            batch.reward[1:], discount[1:], is_last[1:], self._td_steps
        )
        length = len(rewards)
        later = torch.arange(length, device=span.device).unsqueeze(1) + span
        returns = rewards + decay * found.value.gather(0, later)
        returns = torch.where(is_last[:length], (goes_on * found.value)[:length], returns)

        def unrolled(values: Tensor) -> Tensor:
            starts = length - self._unroll_steps
            return torch.stack([values[k : k + starts] for k in range(self._unroll_steps + 1)])

        # A true ending absorbs, under any action. What follows a time limit is unknown.
        last = unrolled(is_last)
        ends = last.cumsum(0) - last.long()  # How many came before each step.
        is_real, has_move = ends == 0, (ends == 0) & ~last
        absorbs = (is_real & last & ~unrolled(goes_on)).any(0)
        any_action = torch.randint(self._num_actions, last.shape, device=last.device)
        return Targets(
            torch.where(has_move, unrolled(batch.action), any_action),
            torch.where(is_real, unrolled(batch.reward), 0),
            torch.where(is_real, unrolled(returns), 0),
            torch.where(has_move.unsqueeze(-1), unrolled(found.policy), 0),
            is_real | absorbs,
        )

    def train_step(self, batch: Experience) -> LossInfo:
        targets = self.targets(batch)
        shape = targets.known.shape[1:]
        steps = [self.model.initial_inference(_as_batch(batch.observation, shape[0]))]
        for action in targets.action[:-1]:
            state = steps[-1].state
            if len(steps) > 1:
                state = map_structure(lambda x: ops.scale_gradient(x, self._gradient_scale), state)
            steps.append(self.model.recurrent_inference(state, action.flatten()))

        def stacked(outputs: list[Tensor]) -> Tensor:
            return torch.stack(outputs).unflatten(1, shape)

        logits, value = stacked([s.logits for s in steps]), stacked([s.value for s in steps])
        policy_loss = ops.cross_entropy(logits, targets.policy)
        value_loss = self.value_support.loss(value, targets.value) * targets.known
        reward = stacked([s.reward for s in steps[1:]])
        reward_loss = self.reward_support.loss(reward, targets.reward[1:]) * targets.known[1:]
        # The first step has the weight 1, and each recurrent one 1 / K.
        losses = {
            "policy": policy_loss[0] + policy_loss[1:].mean(0),
            "value": self.value_loss_weight.value * (value_loss[0] + value_loss[1:].mean(0)),
            "reward": self.reward_loss_weight.value * reward_loss.mean(0),
        }
        predicted = self.value_support.number(value[0].detach())
        extra = {"value": predicted, "value_target": targets.value[0]}
        return LossInfo(losses, extra=extra, priority=(predicted - targets.value[0]).abs())

    def after_update(self) -> None:
        if self.target is not None:
            self.target.update()


def _as_batch(observation: Nest, num_steps: int | None = None) -> Nest:
    return map_structure(lambda leaf: leaf[:num_steps].flatten(0, 1), observation)
