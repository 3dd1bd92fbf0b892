"""Reduces an algorithm's losses to numbers, and finds the ones that each optimizer follows."""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Iterable, Sequence

import torch
from torch import Tensor

from alf_like.core.errors import ConfigError, _suggest
from alf_like.core.time_step import LossInfo
from alf_like.ops.masking import masked_mean
from alf_like.optimizers._groups import Declaration, ParameterGroup


def total(losses: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.add, losses)


class Reduction:
    """Averages the values of one `LossInfo` over what counts in its batch.

    Attributes:
        count: How many steps or samples that is.
    """

    count: Tensor
    _device: torch.device

    def __init__(self, info: LossInfo) -> None:
        if not isinstance(info, LossInfo):
            raise ConfigError(f"train_step must return a LossInfo, not {type(info).__name__}.")
        self._info = info
        self._losses = info.loss if isinstance(info.loss, dict) else {"main": info.loss}
        for name, value in self._losses.items():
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
        for name, value in self._losses.items():
            wide = value.float() if value.dtype == torch.bfloat16 else value
            means[name] = self._mean(f"loss '{name}'", wide, True) if wide.ndim else wide
        return means

    @property
    def extra_names(self) -> Collection[str]:
        return self._info.extra or ()

    def extra(self, name: str) -> Tensor | None:
        """Call it without gradients."""
        if name not in self._extras and self._info.extra and name in self._info.extra:
            value = torch.as_tensor(self._info.extra[name], dtype=torch.float32)
            if self._fits(value):
                mean = self._mean(name, value.to(self._device), False)
            else:
                mean = value.mean()
            self._extras[name] = mean
        return self._extras.get(name)


class SampleReduction(Reduction):
    """Over the `size` samples of a supervised batch, or those that the algorithm's mask keeps."""

    def __init__(self, info: LossInfo, size: int, device: torch.device) -> None:
        super().__init__(info)
        self._size, self._device = size, device
        self._mask = None if info.mask is None else self._checked("mask", info.mask).bool()

    @functools.cached_property
    def count(self) -> Tensor:  # type: ignore[override]
        if self._mask is None:
            return torch.full((), self._size, device=self._device)
        return self._mask.sum()

    def _fits(self, value: Tensor) -> bool:
        return value.shape == (self._size,)

    def _checked(self, name: str, value: Tensor) -> Tensor:
        if not self._fits(value):
            raise ConfigError(
                f"LossInfo's {name} has shape {tuple(value.shape)}. It must be ({self._size},), "
                "with a number for each sample, or a scalar."
            )
        return value

    def _mean(self, name: str, value: Tensor, is_loss: bool) -> Tensor:
        value = self._checked(name, value)
        if self._mask is not None:
            return masked_mean(value, self._mask)
        return value.mean() if value.is_floating_point() else value.float().mean()


class WindowReduction(Reduction):
    """Over the valid steps of windows.

    Args:
        valid: `[T, B]`.
        first: The step at which a value that is shorter than the batch starts.
        num_trained: How many steps such a value must cover at least.
        importance: `[B]` weights for the losses that have a value for each step.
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
        self._valid, self._device = valid, valid.device
        self._first, self._num_trained = first, num_trained
        self._stored_valid, self._importance = valid, importance
        if info.mask is not None:
            rows = self._rows("mask", info.mask)
            self._valid = torch.zeros_like(valid)
            self._valid[rows] = valid[rows] & info.mask.bool()
        self.count = self._valid.sum()
        self._count = self.count.clamp(min=1)

    def _fits(self, value: Tensor) -> bool:
        steps, batch = self._valid.shape
        if value.ndim != 2 or value.shape[1] != batch:
            return False
        if self._first:  # Any other length could start before the burn-in or after it.
            return len(value) in (steps, self._num_trained)
        return self._num_trained <= len(value) <= steps

    def _rows(self, name: str, value: Tensor) -> slice:
        if not self._fits(value):
            shape = (self._num_trained, self._valid.shape[1])
            raise ConfigError(
                f"LossInfo's {name} has shape {tuple(value.shape)}. It must be {shape}, for time "
                f"and batch, or the batch's own {tuple(self._valid.shape)}, or a scalar."
            )
        first = 0 if len(value) == len(self._valid) else self._first
        return slice(first, first + len(value))

    def _masked(self, name: str, value: Tensor) -> Tensor:
        return torch.where(self._valid[self._rows(name, value)], value, 0)

    def _mean(self, name: str, value: Tensor, is_loss: bool) -> Tensor:
        value, weight = self._masked(name, value), self._importance if is_loss else None
        return (value if weight is None else value * weight).sum() / self._count

    @property
    def has_steps(self) -> Tensor:
        """Which windows, `[B]`, hold any transition, whatever the algorithm's own mask."""
        return self._stored_valid.any(0)

    def window_priority(self, eta: float) -> Tensor | None:
        """`[B]`: the highest priority of a valid step, mixed with their mean as in R2D2."""
        priority = self._info.priority
        if priority is None:
            return None
        priority = self._masked("priority", priority.detach().float())
        mixed = priority.amax(0)
        if self._num_trained > 1:
            mean = priority.sum(0) / self._valid.sum(0).clamp(min=1)
            mixed = eta * mixed + (1 - eta) * mean
        return torch.where(priority.amin(0) < 0, torch.nan, mixed)

    def window_totals(self) -> tuple[Tensor, Tensor]:
        """`[B]`: the sum of the unweighted losses of the valid steps, and their number."""
        counts = self._valid.sum(0).float()
        named = self._losses.items()
        sums = (self._masked(name, v.detach().float()).sum(0) for name, v in named if v.ndim)
        return sum(sums, torch.zeros_like(counts)), counts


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
