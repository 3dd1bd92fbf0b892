"""Batches drawn by priority, from replay and from demonstrations."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from alf_like._runtime.agent import Agent
from alf_like._runtime.losses import WindowReduction
from alf_like.core import summary
from alf_like.core.errors import ConfigError
from alf_like.core.nest import map_structure
from alf_like.core.time_step import Experience
from alf_like.data.replay_buffer import ReplayBuffer
from alf_like.ops.masking import align

# The weight of a window of fillers, which is drawn again only if there is no other.
_NEXT_TO_NOTHING = 1e-30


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
    """One buffer, with a window for each column of the batch, and which of them are used."""

    def __init__(self, name: str, buffer: ReplayBuffer, batch_size: int, learns: bool) -> None:
        self.name = name
        self.buffer = buffer
        self.priorities = buffer._prioritize(batch_size, are_equal=not learns)
        self.learns = learns
        self.starts = torch.zeros(batch_size, dtype=torch.int64)
        self.is_used = torch.ones(batch_size, dtype=torch.bool)


class PrioritizedBatches:
    """`draw`, `read` and `note` are part of an update, which runs between `prepare` and `finish`.

    The priorities stay on the CPU, where a slot that is written twice keeps the later value.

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
        # One number to choose each window and, with demonstrations, one to choose its buffer.
        self._uniform = torch.zeros(len(self._sources), batch_size, dtype=torch.float64)
        self._totals = torch.zeros(2, batch_size)  # Each window's loss and number of steps.
        self.importance = torch.ones(batch_size)

    def prepare(self) -> None:
        self._uniform.uniform_(generator=self._generator)
        if not self._online.buffer.can_sample:
            self._uniform[1] = -1  # Below any ratio.
        for source in self._sources:
            source.priorities.prepare()

    def draw(self) -> None:
        size = len(self.importance)
        shares = (torch.arange(size) + self._uniform[0]) / size  # One from each equal part.
        if self._shown is not None:
            self._shown.is_used.copy_(self._uniform[1] < self._values["demonstration_ratio"].cpu())
            self._online.is_used.copy_(~self._shown.is_used)
        beta = self._values["priority_replay_beta"].cpu()
        for source in self._sources:
            starts, importance = source.priorities.draw(shares, beta, source.is_used)
            source.starts.copy_(starts)
            self.importance.copy_(torch.where(source.is_used, importance, self.importance))

    def read(self) -> Experience:
        """The raw windows that were drawn last."""
        batches = [source.buffer._windows(source.starts) for source in self._sources]
        if self._shown is None:
            return batches[0]
        online, shown, is_shown = map_structure(
            lambda leaf: leaf.to(self._device), (*batches, self._shown.is_used)
        )
        columns = is_shown.unsqueeze(0)
        return map_structure(lambda a, b: torch.where(align(columns, a), a, b), shown, online)

    def note(self, reduction: WindowReduction) -> None:
        """Give the windows their new priorities."""
        priority = reduction.window_priority(self._settings.eta)
        if priority is None and self._settings.for_replay:
            raise ConfigError(
                "priority_replay needs train_step to give a LossInfo.priority, such as the size "
                "of each TD error. Add one, or set TrainerConfig.priority_replay = False.",
                "TrainerConfig.priority_replay",
            )
        if priority is not None:
            weight = (priority + self._settings.eps) ** self._values["priority_replay_alpha"]
            weight = torch.where(reduction.has_steps, weight, _NEXT_TO_NOTHING).cpu()
            for source in (source for source in self._sources if source.learns):
                source.priorities.update(source.starts, weight, source.is_used)
        if self._shown is not None and summary.should_record_summaries():
            self._totals.copy_(torch.stack(reduction.window_totals()))

    def finish(self) -> None:
        logs_apart = self._shown is not None and summary.should_record_summaries()
        for source in self._sources:
            source.priorities.check()
            if logs_apart:
                loss, count = self._totals[:, source.is_used].sum(1).tolist()
                if count:
                    summary.scalar(f"loss/{source.name}", loss / count)
