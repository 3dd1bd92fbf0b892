"""The learner of supervised phases, whose updates take one batch or accumulate several."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

import torch

from alf_like._runtime.learner import Learner, Outcome
from alf_like._runtime.losses import Reduction, SampleReduction, total
from alf_like._runtime.precision import mixed_precision
from alf_like.core import _ranks, summary
from alf_like.core.batch import Batch
from alf_like.core.nest import flatten_with_names


class SupervisedLearner(Learner):
    """
    Attributes:
        running: For the loss and the accuracy, a sum over samples and their number.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        device = self._agent.device
        self.running = torch.zeros(2, 2, dtype=torch.float64, device=device)
        self._runs_ahead = device.type != "cpu"
        self._running_array = None if self._runs_ahead else self.running.numpy()

    def train_on(self, batches: list[Batch], options: dict[str, Hashable]) -> None:
        self._run(tuple(sorted(options.items())), batches)
        self._has_finished_an_iteration = True

    def _reductions(self, kind: Any, batch: list[Batch]) -> Iterator[Reduction]:
        algorithm: Any = self._algorithm
        for part in batch:
            with mixed_precision(self._agent.device, self._settings.enable_amp), _ranks.pooling():
                info = algorithm.train_step(part, **dict(kind))
            yield SampleReduction(info, part.targets.shape[0], self._agent.device)

    def _note(self, kind: Any, batch: list[Batch], outcome: Outcome) -> None:
        size = sum(part.targets.shape[0] for part in batch)
        for row, value in enumerate((total(outcome.losses.values()), outcome.extra("accuracy"))):
            if value is None:
                continue
            if self.update.is_compiled or self._running_array is None:
                sums = torch.stack([value, torch.ones_like(value)])
                self.running[row].add_(sums.to(self.running.device), alpha=size)
            else:  # Eager code adds numbers faster than tensors.
                self._running_array[row, 0] += value.item() * size
                self._running_array[row, 1] += size

    def _summarize_batch(self, batch: list[Batch]) -> None:
        for name, leaf in flatten_with_names(batch[0]):
            summary.histogram(f"batch/{name}", leaf)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"running": self.running.clone()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.running.copy_(state["running"])
