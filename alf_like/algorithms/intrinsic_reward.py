"""A bonus on the reward that is learned from. docs/extending/intrinsic_reward.md has examples."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from alf_like import configurable, ops
from alf_like.core import summary
from alf_like.core.errors import ConfigError
from alf_like.core.hyperparameter import Hyperparameter, ScheduledWeight
from alf_like.core.nest import Nest
from alf_like.core.time_step import Experience, LossInfo
from alf_like.optimizers import Adam, Optimizer

_NAME = "intrinsic_reward"  # Of the algorithm's attribute, the loss and the optimizer.


@configurable(denylist=["observation_spec", "action_spec"])
class IntrinsicReward(nn.Module):
    """The base class of intrinsic rewards. Define `reward`, and `loss` if there are parameters.

    Each method gets `[T, B]` transitions, as the steps that start them and the steps that end them.
    Those that are not `now.valid` may be no real transitions.

    Args:
        weight: What the bonus is multiplied by.
        optimizer: Moves the parameters against `loss`. Unset, `Adam()`.
    """

    optimizer: Optimizer | None

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        weight: ScheduledWeight = 1.0,
        optimizer: Optimizer | None = None,
    ) -> None:
        super().__init__()
        self.intrinsic_weight = Hyperparameter(weight)
        vars(self)["optimizer"] = optimizer  # It is the algorithm's, and so no submodule.

    def reward(self, now: Experience, after: Experience) -> Tensor:
        """The bonus of each transition, with the shape of `after.reward`. It gets no gradient."""
        raise NotImplementedError

    def loss(self, now: Experience, after: Experience) -> Tensor:
        """`[T, B]` losses for the parameters, on the transitions of each update."""
        raise NotImplementedError

    def observe(self, now: Experience, after: Experience) -> None:
        """Gather statistics in buffers. Each collected step comes once, before it is trained on."""

    # What the platform calls.

    def overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(IntrinsicReward, method)

    def add_to(self, batch: Experience, logs: bool = True) -> Experience:
        """`batch` with the bonus in each reward but the first, whose transition it lacks."""
        if len(batch.valid) == 1:
            return batch
        now, after = batch.transitions()
        bonus = self._checked("reward", self.reward(now, after), after.reward.shape).detach()
        bonus = self.intrinsic_weight.value * bonus.to(after.reward.dtype)
        # Steps that only look ahead are not valid, and n-step returns need their bonus too.
        bonus = torch.where(ops.align(now.time_step.is_last(), bonus), 0, bonus)
        if logs and summary.should_record_summaries():
            total = torch.where(ops.align(now.valid, bonus), bonus, 0).sum((0, 1))
            summary.scalar(f"values/{_NAME}", total / now.valid.sum().clamp(min=1))
        reward = torch.cat([batch.reward[:1], after.reward + bonus])
        return batch._replace(time_step=batch.time_step._replace(reward=reward))

    def add_loss(self, info: LossInfo, batch: Experience, first: int, count: int) -> LossInfo:
        """`info` with the loss of the `count` transitions of `batch` from step `first` on."""
        if not self.overrides("loss") or not isinstance(info, LossInfo):
            return info
        if len(batch.valid) <= first + count:
            raise ConfigError(
                f"{type(self).__name__}.loss needs the step after those that are trained on. Call "
                "use_intrinsic_reward after the algorithm's window is set."
            )
        now, after = batch.steps(first, first + count + 1).transitions()
        loss = self._checked("loss", self.loss(now, after), now.valid.shape)
        losses = info.loss if isinstance(info.loss, dict) else {"main": info.loss}
        return info._replace(loss=losses | {_NAME: loss})

    def _checked(self, method: str, value: Any, shape: torch.Size) -> Tensor:
        if isinstance(value, Tensor) and value.shape == shape:
            return value
        found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise ConfigError(
            f"{type(self).__name__}.{method} must return a tensor with a number for each "
            f"transition, of shape {tuple(shape)} for time and batch, not {found}."
        )


IntrinsicRewardCtor = Callable[..., IntrinsicReward]


def attach(ctor: IntrinsicRewardCtor, algorithm: Any) -> None:
    """Build the module into `algorithm`, with an optimizer and the window that its loss needs."""
    key = f"{type(algorithm).__name__}.intrinsic_reward_ctor"
    specs = algorithm.observation_spec, algorithm.action_spec
    try:
        inspect.signature(ctor).bind_partial(*specs)
    except TypeError:
        raise ConfigError(
            f"{key} is called with two specs. Write __init__(self, observation_spec, action_spec), "
            "and pass both on to super().__init__.",
            key,
        ) from None
    kind = type(module := ctor(*specs)).__name__
    if not isinstance(module, IntrinsicReward):
        raise ConfigError(
            f"{key} built a {kind}. It must build an alf_like.algorithms.IntrinsicReward.", key
        )
    if not module.overrides("reward"):
        raise ConfigError(f"{kind} must define reward(self, now, after).", key)
    is_trained = any(parameter.requires_grad for parameter in module.parameters())
    if is_trained and not module.overrides("loss"):
        raise ConfigError(
            f"{kind} has parameters, so it must define loss(self, now, after). Or freeze them with "
            "requires_grad_(False).",
            key,
        )
    if not is_trained and (module.overrides("loss") or module.optimizer is not None):
        raise ConfigError(f"{kind} has a loss or an optimizer, but no parameter to train.", key)
    algorithm.add_module(_NAME, module)
    if is_trained:
        algorithm.add_optimizer(module.optimizer or Adam(), [module], losses=[_NAME])
        if not algorithm.window.bootstraps and not algorithm.window.look_ahead:
            algorithm.window = dataclasses.replace(algorithm.window, look_ahead=1)
