"""Batches drawn by priority, from replay and from demonstrations."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from alf_like._runtime.agent import Agent
from alf_like._runtime.losses import WindowReduction
from alf_like.core import summary
from alf_like.core.checks import Fraction, Positive
from alf_like.core.errors import ConfigError
from alf_like.core.hyperparameter import ScheduledFraction
from alf_like.core.nest import map_structure
from alf_like.core.time_step import Experience
from alf_like.data.replay_buffer import ReplayBuffer
from alf_like.ops.masking import align

# The weight of a window of fillers, which is drawn again only if there is no other.
_NEXT_TO_NOTHING = 1e-30


@dataclasses.dataclass(kw_only=True)
class PrioritySettings:
    """`eta` is the share of a window's highest step in its priority, and the rest is their mean."""

    priority_replay_alpha: ScheduledFraction = 0.6
    priority_replay_beta: ScheduledFraction = 0.4
    priority_replay_eta: Fraction = 0.9
    priority_replay_eps: Positive = 1e-6  # Added, so that no window's chance falls to 0.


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

    Args:
        for_replay: If not, only demonstrations are prioritised.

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
        for_replay: bool,
        generator: torch.Generator,
    ) -> None:
        self._settings = settings
        self._generator = generator
        self._device = agent.device
        self._values: dict[str, Any] = {name: h.value for name, h in agent.settings.items()}
        self._online = _Source("online", replay, batch_size, learns=for_replay)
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

    def note(self, batch: Experience, reduction: WindowReduction) -> None:
        """Give the windows their new priorities."""
        priority = _window_priority(reduction, self._settings.priority_replay_eta)
        if priority is None and self._online.learns:
            raise ConfigError(
                "priority_replay needs train_step to give a LossInfo.priority, such as the size "
                "of each TD error. Add one, or set TrainerConfig.priority_replay = False.",
                "TrainerConfig.priority_replay",
            )
        if priority is not None:
            eps, alpha = self._settings.priority_replay_eps, self._values["priority_replay_alpha"]
            weight = (priority + eps) ** alpha
            weight = torch.where(batch.valid.any(0), weight, _NEXT_TO_NOTHING).cpu()
            for source in (source for source in self._sources if source.learns):
                source.priorities.update(source.starts, weight, source.is_used)
        if self._shown is not None and summary.should_record_summaries():
            self._totals.copy_(torch.stack(_window_totals(reduction)))

    def finish(self) -> None:
        logs_apart = self._shown is not None and summary.should_record_summaries()
        for source in self._sources:
            source.priorities.check()
            if logs_apart:
                loss, count = self._totals[:, source.is_used].sum(1).tolist()
                if count:
                    summary.scalar(f"loss/{source.name}", loss / count)


def _window_priority(reduction: WindowReduction, eta: float) -> Tensor | None:
    """`[B]`: the highest priority of a valid step, mixed with their mean as in R2D2."""
    if reduction.info.priority is None:
        return None
    priority = reduction.masked("priority", reduction.info.priority.detach().float())
    mixed = priority.amax(0)
    if reduction.num_trained > 1:
        mean = priority.sum(0) / reduction.valid.sum(0).clamp(min=1)
        mixed = eta * mixed + (1 - eta) * mean
    return torch.where(priority.amin(0) < 0, torch.nan, mixed)


def _window_totals(reduction: WindowReduction) -> tuple[Tensor, Tensor]:
    """`[B]`: the sum of the unweighted losses of the valid steps, and their number."""
    counts, losses = reduction.valid.sum(0).float(), reduction.unreduced.items()
    sums = (reduction.masked(name, v.detach().float()).sum(0) for name, v in losses if v.ndim)
    return sum(sums, torch.zeros_like(counts)), counts
