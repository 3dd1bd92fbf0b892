"""A slowly moving copy of a network."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from alf_like import configurable
from alf_like.core.hyperparameter import Hyperparameter
from alf_like.core.schedulers import Scheduler
from alf_like.networks.layers import copy_of


@configurable(denylist=["online", "tau", "period"])
class TargetNetwork(nn.Module):
    """A frozen copy of `online`. Calling it calls the copy.

    On every `period`-th call of `update`, its parameters move `tau` of the way to those of
    `online`, and its buffers, such as batch-norm statistics, are copied. It shares the
    `Hyperparameter`s of `online`.

    Args:
        training: Whether, during an update, its dropout acts and its batch norm uses the batch's
            statistics, as far as those of `online` do. Otherwise it is always in evaluation mode.
    """

    num_updates: Tensor

    def __init__(
        self,
        online: nn.Module,
        tau: float | Scheduler = 1.0,
        period: int = 1,
        training: bool = False,
    ) -> None:
        super().__init__()
        shared = (module for module in online.modules() if isinstance(module, Hyperparameter))
        self.network = copy_of(online, shared).requires_grad_(False)
        self._follows_mode = training
        if not training:
            self.network.eval()
        self.target_update_tau = Hyperparameter(tau)
        self.register_buffer("num_updates", torch.zeros((), dtype=torch.int64))
        self._period = period
        # Plain lists, so that `online` does not become a child of this module.
        self._parameter_pairs = list(zip(self.network.parameters(), online.parameters()))
        self._module_pairs = list(zip(self.network.modules(), online.modules()))
        self._buffer_owners = [
            (mine, theirs, name)
            for mine, theirs in self._module_pairs
            for name, _ in mine.named_buffers(recurse=False)
            if mine is not theirs
        ]

    def train(self, mode: bool = True) -> Self:
        if self._follows_mode:
            return super().train(mode)
        return super().train(False) if self.training or self.network.training else self

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.network(*args, **kwargs)

    @torch.no_grad()
    def update(self) -> None:
        is_due = self.num_updates.add_(1) % self._period == 0
        share = self.target_update_tau.value * is_due
        for mine, theirs in self._parameter_pairs:
            mine.lerp_(theirs, share)
        for my_owner, their_owner, name in self._buffer_owners:
            buffer = getattr(my_owner, name)
            buffer.copy_(torch.where(is_due, getattr(their_owner, name), buffer))
