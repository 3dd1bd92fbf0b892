"""The learner of supervised phases, whose updates take one batch or accumulate several."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from alf_like.core import summary
from alf_like.core.batch import Batch
from alf_like.core.errors import ConfigError
from alf_like.core.nest import flatten_with_names
from alf_like.core.time_step import LossInfo
from alf_like.runtime._learner import Learner, Outcome
from alf_like.runtime._losses import Reduction, total
from alf_like.runtime._precision import mixed_precision


class SupervisedLearner(Learner):
    """
    Attributes:
        running: For the loss and the accuracy, a sum over samples and their number.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.running = torch.zeros(2, 2, dtype=torch.float64)

    def train_on(self, batches: list[Batch], options: dict[str, Hashable]) -> None:
        self._run(tuple(sorted(options.items())), batches)
        self._has_finished_an_iteration = True

    def _reductions(self, kind: Any, batch: list[Batch]) -> Iterator[Reduction]:
        algorithm: Any = self._algorithm
        for part in batch:
            with mixed_precision(self._agent.device, self._settings.enable_amp):
                info = algorithm.train_step(part, **dict(kind))
            size = len(part.targets)
            valid = torch.ones(1, size, dtype=torch.bool, device=part.targets.device)
            yield Reduction(_as_one_step(info, size), valid, 0, 1)

    def _note(self, kind: Any, batch: list[Batch], outcome: Outcome) -> None:
        size, accuracy = sum(len(part.targets) for part in batch), outcome.extra("accuracy")
        for sums, value in zip(self.running, (total(outcome.losses.values()), accuracy)):
            if value is not None:
                sums.add_(torch.stack([value, torch.ones_like(value)]).cpu(), alpha=size)

    def _summarize_batch(self, batch: list[Batch]) -> None:
        for name, leaf in flatten_with_names(batch[0]):
            summary.histogram(f"batch/{name}", leaf)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"running": self.running.clone()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.running.copy_(state["running"])


def _as_one_step(info: LossInfo, size: int) -> LossInfo:
    """`[B]` values as `[1, B]`, which is how a `Reduction` takes them."""
    if not isinstance(info, LossInfo):
        return info

    def is_per_sample(value: Any) -> bool:
        return isinstance(value, Tensor) and value.shape == (size,)

    def row(name: str, value: Any) -> Any:
        if isinstance(value, Tensor) and value.ndim and not is_per_sample(value):
            raise ConfigError(
                f"LossInfo's {name} has shape {tuple(value.shape)}. It must be ({size},), with a "
                "number for each sample, or a scalar."
            )
        return value.unsqueeze(0) if is_per_sample(value) else value

    named = info.loss if isinstance(info.loss, dict) else {"main": info.loss}
    return LossInfo(
        {name: row(f"loss '{name}'", value) for name, value in named.items()},
        row("mask", info.mask),
        {k: v.unsqueeze(0) if is_per_sample(v) else v for k, v in (info.extra or {}).items()},
    )
