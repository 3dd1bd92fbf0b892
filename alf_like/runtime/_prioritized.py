"""Batches drawn by priority, from replay and from demonstrations.

Drawing and the sum trees are NumPy, between updates. The update only reads the chosen positions
and their weights from fixed tensors, and writes what it found to another.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from alf_like.core import summary
from alf_like.core.errors import ConfigError, TrainingError
from alf_like.core.nest import map_structure
from alf_like.core.time_step import Experience
from alf_like.data.replay_buffer import ReplayBuffer
from alf_like.runtime._agent import Agent
from alf_like.runtime._losses import Reduction


@dataclasses.dataclass(frozen=True)
class PrioritySettings:
    """
    Attributes:
        for_replay: If not, only demonstrations are prioritised.
        eta: How much of a window's priority is its highest step's. The rest is their mean.
        eps: Added to each priority, so that no window's chance falls to 0.
    """

    for_replay: bool
    eta: float
    eps: float


class _Source:
    """One buffer, and the windows that it gives to the current batch."""

    def __init__(self, name: str, buffer: ReplayBuffer, batch_size: int, learns: bool) -> None:
        self.name = name
        self.buffer = buffer
        self.priorities = buffer._prioritize()
        self.learns = learns
        self.columns = slice(0)
        self.starts = torch.zeros(batch_size, dtype=torch.int64)
        self.starts_array = self.starts.numpy()


class PrioritizedBatches:
    """Call `draw`, then `read` and `note` as part of the update, then `feed_back`.

    Attributes:
        importance: The weight of each window's losses.
    """

    def __init__(
        self,
        agent: Agent,
        replay: ReplayBuffer,
        demonstrations: ReplayBuffer | None,
        batch_size: int,
        settings: PrioritySettings,
        generator: torch.Generator,
    ) -> None:
        self._settings = settings
        self._generator = generator
        self._device = agent.device
        self._values: dict[str, Any] = {name: h.value for name, h in agent.settings.items()}
        self._online = _Source("online", replay, batch_size, settings.for_replay)
        self._sources = [self._online]
        self._shown: _Source | None = None
        if demonstrations is not None:
            self._shown = _Source("demonstration", demonstrations, batch_size, learns=True)
            self._sources.append(self._shown)
        self._uniform = torch.zeros(len(self._sources), batch_size, dtype=torch.float64)
        self._is_shown = torch.zeros(batch_size, dtype=torch.bool)
        self.importance = torch.ones(batch_size)
        self._found = torch.ones(3, batch_size)  # New weights, sums of losses, numbers of steps.
        arrays = (self._uniform, self._is_shown, self.importance, self._found)
        self._arrays: Any = [tensor.numpy() for tensor in arrays]

    def draw(self) -> bool:
        """Choose the windows of the next batch. False if there are none yet."""
        uniform, is_shown, importance, _ = self._arrays
        has_replay, size = not self._online.priorities.is_empty, len(importance)
        if not has_replay and self._shown is None:
            return False
        self._uniform.uniform_(generator=self._generator)
        num_shown = 0
        if self._shown is not None:
            ratio = self._values["demonstration_ratio"].item()
            num_shown = int(np.count_nonzero(uniform[1] < ratio)) if has_replay else size
            self._shown.columns = slice(num_shown)
            is_shown[:num_shown], is_shown[num_shown:] = True, False
        self._online.columns = slice(num_shown, None)
        beta = self._values["priority_replay_beta"].item()
        for source in self._sources:
            if len(mine := uniform[0, source.columns]):
                drawn = source.priorities.draw(mine, beta)
                source.starts_array[source.columns], importance[source.columns] = drawn
        return True

    def read(self) -> Experience:
        """The raw windows."""
        online, *shown = (
            map_structure(lambda leaf: leaf.to(self._device), s.buffer._windows(s.starts))
            if self._device.type != "cpu"
            else s.buffer._windows(s.starts)
            for s in self._sources
        )
        if not shown:
            return online
        choose = functools.partial(_by_column, self._is_shown.to(self._device))
        return map_structure(choose, shown[0], online)

    def note(self, reduction: Reduction) -> None:
        """Keep what `feed_back` needs of an update."""
        priority = reduction.window_priority(self._settings.eta)
        if priority is None and self._settings.for_replay:
            raise ConfigError(
                "priority_replay needs train_step to give a LossInfo.priority, such as the size "
                "of each TD error. Add one, or set TrainerConfig.priority_replay = False.",
                "TrainerConfig.priority_replay",
            )
        if priority is not None:
            weight = (priority + self._settings.eps) ** self._values["priority_replay_alpha"]
            # A window of fillers alone can never be trained on.
            self._found[0].copy_(torch.where(reduction.has_steps, weight, 0))
        if self._shown is not None and summary.should_record_summaries():
            self._found[1:].copy_(torch.stack(reduction.window_totals()))

    def feed_back(self) -> None:
        weights, losses, counts = self._arrays[-1]
        if not 0 <= np.minimum.reduce(weights) <= np.maximum.reduce(weights) < np.inf:
            raise TrainingError("LossInfo.priority has a negative number, a NaN or an infinity.")
        logs_apart = self._shown is not None and summary.should_record_summaries()
        for source in self._sources:
            columns = source.columns
            if source.learns and len(starts := source.starts_array[columns]):
                source.priorities.update(starts, weights[columns])
            if logs_apart and (count := counts[columns].sum()):
                summary.scalar(f"loss/{source.name}", losses[columns].sum() / count)


def _by_column(condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    return torch.where(condition.reshape(-1, *[1] * (chosen.ndim - 2)), chosen, other)
