"""Temporal-difference losses, for plain values and for distributions of returns."""

from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

import torch
from torch import Tensor, nn

from alf_like import configurable, ops
from alf_like.algorithms.base import Algorithm
from alf_like.algorithms.transitions import Transitions
from alf_like.core.checks import NonNegative, Range
from alf_like.core.errors import ConfigError
from alf_like.core.hyperparameter import Hyperparameter, ScheduledFraction
from alf_like.core.nest import flatten
from alf_like.core.time_step import Experience, Window
from alf_like.networks import CategoricalReturns, QuantileReturns

Value: TypeAlias = Tensor | CategoricalReturns | QuantileReturns
_ErrorLoss = Callable[[Tensor, Tensor], Tensor]
_BurnIn = Annotated[int, Range(0, 10_000)]


@configurable
class NStepTDLoss(nn.Module):
    """The error between a value and `num_steps` rewards plus the discounted value after them.

    The kind of value decides the loss: `td_error_loss_fn` for a number, the cross-entropy with the
    projected target for `CategoricalReturns`, and quantile regression for `QuantileReturns`.

    Args:
        rescale_values: Whether networks learn `ops.rescale_value` of the return, as in R2D2.
        burn_in_steps: Steps before each window that only warm up a recurrent state.
        huber_kappa: The error up to which quantile regression is quadratic. 0 gives the true
            quantiles; more draws those that are this close to one another towards their mean.
    """

    def __init__(
        self,
        gamma: ScheduledFraction = 0.99,
        td_error_loss_fn: _ErrorLoss = ops.element_wise_squared_loss,
        rescale_values: bool = False,
        burn_in_steps: _BurnIn = 0,
        huber_kappa: NonNegative = 1.0,
        num_steps: Annotated[int, Range(1, 1000)] = 3,
    ) -> None:
        super().__init__()
        self.gamma = Hyperparameter(gamma)
        self.window = Window(burn_in=burn_in_steps, look_ahead=num_steps - 1)
        self._td_error_loss_fn = td_error_loss_fn
        # A buffer that is 1 or absent, so that a checkpoint cannot be read on the other scale.
        self.register_buffer("is_rescaled", torch.ones(()) if rescale_values else None)
        self._rescales = rescale_values
        self._kappa = huber_kappa

    @staticmethod
    def why_unused(parameter: str, algorithm: Algorithm) -> str | None:
        if parameter == "burn_in_steps" and not flatten(algorithm.initial_state(1)):
            return "no network has a memory"
        return None

    def transitions(self, batch: Experience) -> Transitions:
        window = self.window
        return Transitions(batch, self.gamma.value, window.look_ahead + 1, window.burn_in)

    def expected(self, value: Value) -> Tensor:
        """The mean return that a network's output stands for, on the scale of the rewards."""
        if isinstance(value, Tensor):
            return self._unscaled(value)
        if isinstance(value, QuantileReturns):
            return self._unscaled(value.quantiles).mean(-1)
        returns = self._unscaled(value.support)
        if returns.ndim < value.logits.ndim:  # The actions share one support.
            returns = returns.unsqueeze(-2)
        return (value.logits.softmax(-1) * returns).sum(-1)

    def forward(self, value: Value, steps: Transitions, next_value: Any) -> tuple[Tensor, Tensor]:
        """The loss and the priority of each transition, `[T, B]`.

        A distribution's `next_value` is a network's output, like `value`. A number's is a return
        on the scale of the rewards, as `expected` gives it. That of quantiles may also be equally
        likely returns on that scale, `[T, B, N]`.
        """
        if not isinstance(steps, Transitions):
            raise ConfigError(f"give {type(self).__name__} what its transitions(batch) returns.")
        if self._kappa != 1 and not isinstance(value, QuantileReturns):
            name = f"{type(self).__name__}.huber_kappa"
            raise ConfigError(
                f"{name} is for quantile heads. Unset it. For plain values, td_error_loss_fn can "
                "be @element_wise_huber_loss.",
                name,
            )
        if isinstance(value, Tensor):
            # A filler's action may be illegal, and its value of -1e30 would overflow the loss.
            value = torch.where(ops.align(steps.now.valid, value), value, 0)
            target = self._scaled(ops.one_step_target(steps.reward, steps.discount, next_value))
            return self._td_error_loss_fn(target, value), (target - value.detach()).abs()
        if self._td_error_loss_fn is not ops.element_wise_squared_loss:
            name = f"{type(self).__name__}.td_error_loss_fn"
            raise ConfigError(f"a distributional head has a loss of its own. Unset {name}.", name)
        if isinstance(value, QuantileReturns):
            if not isinstance(next_value, Tensor):
                next_value = self._unscaled(next_value.quantiles)
            targets = self._moved(next_value, steps)
            loss = ops.quantile_huber_loss(targets, *value, self._kappa) / (self._kappa or 1)
            return loss, (targets.mean(-1) - value.quantiles.detach().mean(-1)).abs()
        atoms = self._moved(self._unscaled(next_value.support), steps)
        probs = next_value.logits.softmax(-1)
        target = ops.categorical_projection(atoms, probs.detach(), value.support)
        log_target = target.clamp(min=1e-30).log()
        divergence = (target * (log_target - value.logits.log_softmax(-1))).sum(-1)
        return divergence, divergence.detach().abs()

    def _moved(self, returns: Tensor, steps: Transitions) -> Tensor:
        """`[T, B, N]` returns from the end of the transitions, as seen from their start."""
        reward, discount = steps.reward.unsqueeze(-1), steps.discount.unsqueeze(-1)
        return self._scaled(ops.one_step_target(reward, discount, returns))

    def _scaled(self, value: Tensor) -> Tensor:
        return ops.rescale_value(value) if self._rescales else value

    def _unscaled(self, value: Tensor) -> Tensor:
        return ops.unscale_value(value) if self._rescales else value


@configurable
class OneStepTDLoss(NStepTDLoss):
    """`NStepTDLoss` with one step: the target is `reward + gamma * discount * next_value`."""

    def __init__(
        self,
        gamma: ScheduledFraction = 0.99,
        td_error_loss_fn: _ErrorLoss = ops.element_wise_squared_loss,
        rescale_values: bool = False,
        burn_in_steps: _BurnIn = 0,
        huber_kappa: NonNegative = 1.0,
    ) -> None:
        super().__init__(gamma, td_error_loss_fn, rescale_values, burn_in_steps, huber_kappa, 1)
