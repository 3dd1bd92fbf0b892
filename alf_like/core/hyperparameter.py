"""A number that may change during a run, held in a tensor so that compiled code sees it change."""

import math
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from alf_like.core.checks import Range
from alf_like.core.schedulers import Progress, Scheduler

ScheduledWeight = Annotated[float | Scheduler, Range(0)]
ScheduledFraction = Annotated[float | Scheduler, Range(0, 1)]


class Hyperparameter(nn.Module):
    """A constant or a scheduler, read through the 0-d tensor `value`.

    Keep it as an attribute of an algorithm or of one of its modules. The trainer then updates it
    before each iteration and logs it as `values/<attribute name>`. A callback may assign
    another `source`.
    """

    value: Tensor
    source: float | Scheduler | None
    _num_assignments = 0  # To any of them. Schedules look at the sources again when it changes.

    def __init__(self, source: float | Scheduler | None) -> None:
        super().__init__()
        self._configure(source)
        self.register_buffer("value", torch.zeros(()), persistent=False)
        self.follow(Progress())

    def follow(self, progress: Progress) -> None:
        source = self.source
        number = source(progress) if isinstance(source, Scheduler) else source
        self.value.fill_(math.nan if number is None else number)

    def _configure(self, source: float | Scheduler | None) -> None:
        """For a source that comes from the run's configuration, and so comes back on a resume."""
        object.__setattr__(self, "source", source)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "source":
            self.assigned = value  # No checkpoint holds it, and a run warns when this changes.
            self.follow(Progress())
            Hyperparameter._num_assignments += 1

    def _is_set_by_hand(self) -> bool:
        """Whether `value` is no longer the constant that `source` says."""
        source = self.source
        return isinstance(source, int | float) and bool(self.value != self.value.new_tensor(source))

    def or_else(self, other: Tensor) -> Tensor:
        """`value`, or `other` while the source is None."""
        return torch.where(self.value.isnan(), other, self.value)

    def extra_repr(self) -> str:
        return repr(self.source)
