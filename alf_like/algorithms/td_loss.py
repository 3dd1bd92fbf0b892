"""The one-step temporal-difference loss."""

from collections.abc import Callable

from torch import Tensor, nn

from alf_like import ops
from alf_like.core._configurable import configurable
from alf_like.core.hyperparameter import Hyperparameter, ScheduledFraction
from alf_like.core.time_step import Experience


@configurable
class OneStepTDLoss(nn.Module):
    """The error between a value and `reward + gamma * discount * next_value`."""

    def __init__(
        self,
        gamma: ScheduledFraction = 0.99,
        td_error_loss_fn: Callable[[Tensor, Tensor], Tensor] = ops.element_wise_squared_loss,
    ) -> None:
        super().__init__()
        self.gamma = Hyperparameter(gamma)
        self._td_error_loss_fn = td_error_loss_fn

    def forward(self, value: Tensor, after: Experience, next_value: Tensor) -> Tensor:
        """`after` holds the steps that end the transitions. Everything is `[T, B]`."""
        target = ops.one_step_target(after.reward, self.gamma.value * after.discount, next_value)
        return self._td_error_loss_fn(target, value)
