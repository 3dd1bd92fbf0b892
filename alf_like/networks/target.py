"""A slowly moving copy of a network."""

import copy
from typing import Any, Self

import torch
from torch import Tensor, nn

from alf_like.core.hyperparameter import Hyperparameter
from alf_like.core.schedulers import Scheduler


class TargetNetwork(nn.Module):
    """A frozen copy of `online`, always in evaluation mode. Calling it calls the copy.

    On every `period`-th call of `update`, its parameters move `tau` of the way to those of
    `online`, and its buffers, such as batch-norm statistics, are copied. It shares the
    `Hyperparameter`s of `online`.
    """

    num_updates: Tensor

    def __init__(self, online: nn.Module, tau: float | Scheduler = 1.0, period: int = 1) -> None:
        super().__init__()
        shared: Any = {id(m): m for m in online.modules() if isinstance(m, Hyperparameter)}
        # A hook such as weight_norm's leaves a computed tensor, which torch refuses to copy.
        held = (value for module in online.modules() for value in vars(module).values())
        shared |= {id(t): t.detach() for t in held if isinstance(t, Tensor) and not t.is_leaf}
        self.network = copy.deepcopy(online, shared).requires_grad_(False).eval()
        self.target_update_tau = Hyperparameter(tau)
        self.register_buffer("num_updates", torch.zeros((), dtype=torch.int64))
        self._period = period
        # Plain lists, so that `online` does not become a child of this module.
        self._parameter_pairs = list(zip(self.network.parameters(), online.parameters()))
        self._buffer_owners = [
            (mine, theirs, name)
            for mine, theirs in zip(self.network.modules(), online.modules())
            for name, _ in mine.named_buffers(recurse=False)
            if mine is not theirs
        ]

    def train(self, mode: bool = True) -> Self:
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
