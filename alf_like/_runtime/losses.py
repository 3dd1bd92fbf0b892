"""Reduces an algorithm's losses to numbers, and finds the ones that each optimizer follows."""

import functools
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from alf_like.core.errors import ConfigError, _suggest
from alf_like.core.time_step import LossInfo
from alf_like.optimizers._assignment import Declaration
from alf_like.optimizers._groups import Gradients, ParameterGroup


def total(losses: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.add, losses)


class Reduction:
    """Averages the values of one `LossInfo` over what counts in its batch.

    Attributes:
        count: How many steps or samples that is.
        stops: What `should_stop_updates` says of it.
    """

    count: Tensor
    stops: Tensor | None = None
    _device: torch.device

    def __init__(self, info: LossInfo) -> None:
        if not isinstance(info, LossInfo):
            raise ConfigError(f"train_step must return a LossInfo, not {type(info).__name__}.")
        self.info = info
        self.unreduced = info.loss if isinstance(info.loss, dict) else {"main": info.loss}
        for name, value in self.unreduced.items():
            if not isinstance(value, Tensor):
                raise ConfigError(f"loss '{name}' must be a tensor, not {type(value).__name__}.")
        self._extras: dict[str, Tensor] = {}

    def _fits(self, value: Tensor) -> bool:
        """Whether it has a number for each step or sample."""
        raise NotImplementedError

    def _mean(self, name: str, value: Tensor, is_loss: bool) -> Tensor:
        raise NotImplementedError

    def losses(self) -> dict[str, Tensor]:
        means = {}
        for name, value in self.unreduced.items():
            wide = value.float() if value.dtype == torch.bfloat16 else value
            means[name] = self._mean(f"loss '{name}'", wide, True) if wide.ndim else wide
        return means

    def extra(self, name: str) -> Tensor | None:
        """Call it without gradients."""
        if name not in self._extras and self.info.extra and name in self.info.extra:
            value = torch.as_tensor(self.info.extra[name], dtype=torch.float32)
            if self._fits(value):
                mean = self._mean(name, value.to(self._device), False)
            else:
                mean = value.mean()
            self._extras[name] = mean
        return self._extras.get(name)


class WindowReduction(Reduction):
    """Over the valid steps of windows.

    Args:
        valid: `[T, B]`.
        first: The step at which a value that is shorter than the batch starts.
        num_trained: How many steps such a value must cover at least.
        importance: `[B]` weights for the losses that have a value for each step.

    Attributes:
        valid: Without the steps that the algorithm's own mask leaves out.
    """

    def __init__(
        self,
        info: LossInfo,
        valid: Tensor,
        first: int,
        num_trained: int,
        importance: Tensor | None = None,
    ) -> None:
        super().__init__(info)
        self.valid, self._device = valid, valid.device
        self._first, self.num_trained = first, num_trained
        self._importance = importance
        if info.mask is not None:
            rows = self._rows("mask", info.mask)
            self.valid = torch.zeros_like(valid)
            self.valid[rows] = valid[rows] & info.mask.bool()
        self.count = self.valid.sum()
        self._count = self.count.clamp(min=1)

    def _fits(self, value: Tensor) -> bool:
        steps, batch = self.valid.shape
        if value.ndim != 2 or value.shape[1] != batch:
            return False
        if self._first:  # Any other length could start before the burn-in or after it.
            return len(value) in (steps, self.num_trained)
        return self.num_trained <= len(value) <= steps

    def _rows(self, name: str, value: Tensor) -> slice:
        if not self._fits(value):
            shape = (self.num_trained, self.valid.shape[1])
            raise ConfigError(
                f"LossInfo's {name} has shape {tuple(value.shape)}. It must be {shape}, for time "
                f"and batch, or the batch's own {tuple(self.valid.shape)}, or a scalar."
            )
        first = 0 if len(value) == len(self.valid) else self._first
        return slice(first, first + len(value))

    def masked(self, name: str, value: Tensor) -> Tensor:
        return torch.where(self.valid[self._rows(name, value)], value, 0)

    def _mean(self, name: str, value: Tensor, is_loss: bool) -> Tensor:
        value, weight = self.masked(name, value), self._importance if is_loss else None
        return (value if weight is None else value * weight).sum() / self._count


class Outcome(NamedTuple):
    losses: dict[str, Tensor]
    gradients: Gradients
    reductions: list[Reduction]  # One for each batch that the losses are means over.
    in_use: list[Tensor]  # The losses of the optimizers whose turn it is.


def followed_losses(
    groups: Sequence[ParameterGroup], declarations: Sequence[Declaration], names: Collection[str]
) -> list[list[str]]:
    """For each group, those of `names` that it follows. A frozen optimizer has no group."""
    claimed = {name for declaration in declarations for name in declaration.losses or ()}
    rest = [name for name in names if name not in claimed]
    if rest and all(declaration.losses is not None for declaration in declarations):
        raise ConfigError(
            f"no optimizer follows the loss '{rest[0]}'.{_suggest(rest[0], claimed)} Name it in "
            "add_optimizer's `losses`, or move it to LossInfo.extra if it is only for the log."
        )
    return [rest if g.losses is None else [n for n in g.losses if n in names] for g in groups]
