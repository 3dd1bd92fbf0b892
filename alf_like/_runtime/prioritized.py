"""Prioritised replay: its settings, its sampler, and the priority that a window's losses give."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from alf_like._runtime.agent import Agent
from alf_like._runtime.losses import WindowReduction
from alf_like.core.checks import Fraction, Positive
from alf_like.core.hyperparameter import ScheduledFraction
from alf_like.data.replay_buffer import ReplayBuffer
from alf_like.data.sampler import Sampler

# The weight of a window of fillers, which is drawn again only if there is no other.
_NEXT_TO_NOTHING = 1e-30


@dataclasses.dataclass(kw_only=True)
class PrioritySettings:
    """`eta` is the share of a window's highest step in its priority, and the rest is their mean."""

    priority_replay_alpha: ScheduledFraction = 0.6
    priority_replay_beta: ScheduledFraction = 0.4
    priority_replay_eta: Fraction = 0.9
    priority_replay_eps: Positive = 1e-6  # Added, so that no window's chance falls to 0.


class PrioritizedSampler(Sampler):
    """Draws by priority (Schaul et al., 2016). The buffer saves the priorities with its steps.

    They stay on the CPU, where a slot that is written twice keeps the later value.

    Args:
        learns: If not, the priorities stay equal.

    Attributes:
        shares: Where in the total priority its latest windows lie.
        is_used: Which of them the batch has, where two buffers share it.
    """

    def __init__(self, agent: Agent, settings: PrioritySettings, learns: bool) -> None:
        super().__init__()
        self._alpha: Any = agent.settings["priority_replay_alpha"].value
        self._beta: Any = agent.settings["priority_replay_beta"].value
        self._eps, self._learns = settings.priority_replay_eps, learns

    def start(self, buffer: ReplayBuffer, batch_size: int) -> None:
        self._priorities = buffer._prioritize(batch_size, are_equal=not self._learns)
        self.shares = torch.zeros(batch_size, dtype=torch.float64)
        self.is_used = torch.ones(batch_size, dtype=torch.bool)

    def prepare(self, buffer: ReplayBuffer) -> None:
        self._priorities.prepare()

    def draw(self, buffer: ReplayBuffer, batch_size: int) -> Tensor:
        offsets = torch.rand(batch_size, dtype=torch.float64)
        self.shares.copy_((torch.arange(batch_size) + offsets) / batch_size)  # One in each part.
        return self.starts_at(buffer, self.shares)

    def starts_at(self, buffer: ReplayBuffer, shares: Tensor) -> Tensor:
        return buffer.first + (self._priorities.draw(shares) - buffer.first) % buffer.capacity

    def weights(self, buffer: ReplayBuffer, starts: Tensor) -> Tensor:
        return self._priorities.importance(starts % buffer.capacity, self._beta.cpu(), self.is_used)

    def update(self, buffer: ReplayBuffer, starts: Tensor, priority: Tensor, valid: Tensor) -> None:
        weights = torch.where(valid, (priority + self._eps) ** self._alpha.cpu(), _NEXT_TO_NOTHING)
        self._priorities.update(starts % buffer.capacity, weights, self.is_used)


def window_priority(reduction: WindowReduction, eta: float) -> Tensor:
    """`[B]`: the highest priority of a valid step, mixed with their mean as in R2D2."""
    assert reduction.info.priority is not None
    priority = reduction.masked("priority", reduction.info.priority.detach().float())
    mixed = priority.amax(0)
    if reduction.num_trained > 1:
        mean = priority.sum(0) / reduction.valid.sum(0).clamp(min=1)
        mixed = eta * mixed + (1 - eta) * mean
    return torch.where(priority.amin(0) < 0, torch.nan, mixed)
