"""The share of a batch that comes from demonstrations (Paine et al., 2020)."""

from typing import Any

import torch
from torch import Tensor

from alf_like._runtime.agent import Agent
from alf_like._runtime.losses import WindowReduction
from alf_like._runtime.prioritized import PrioritizedSampler, PrioritySettings
from alf_like.core import summary
from alf_like.core.nest import map_structure
from alf_like.core.time_step import Experience
from alf_like.data._replay import checks
from alf_like.data.replay_buffer import ReplayBuffer
from alf_like.data.sampler import Sampler
from alf_like.ops.masking import align


class Mixer:
    """Gives some columns of each batch to demonstrations, which are drawn by priority.

    Args:
        drawing: The sampler that draws from `replay`.
        relabelling: One that relabels the windows of both buffers.
    """

    def __init__(
        self,
        agent: Agent,
        settings: PrioritySettings,
        buffer: ReplayBuffer,
        batch_size: int,
        replay: ReplayBuffer,
        drawing: Sampler,
        relabelling: Sampler | None,
    ) -> None:
        self._buffer, self._replay, self._device = buffer, replay, agent.device
        self._drawing, self._relabelling = drawing, relabelling
        self._ratio: Any = agent.settings["demonstration_ratio"].value
        self._sampler = PrioritizedSampler(agent, settings, learns=True)
        self._sampler.start(buffer, batch_size)
        self._is_shown = self._sampler.is_used
        self._starts = torch.zeros(batch_size, dtype=torch.int64)
        self._weights = torch.ones(batch_size)
        self._totals = torch.zeros(2, batch_size)  # Each window's loss and number of steps.
        self._is_alone = torch.zeros((), dtype=torch.bool)  # Replay has no window to give.
        self._is_alone_array = self._is_alone.numpy()

    def prepare(self) -> None:
        self._is_alone_array[...] = not self._replay.can_sample
        self._sampler.prepare(self._buffer)

    def draw(self, again: bool) -> None:
        """Call it between the `draw` and the `weights` of replay's sampler."""
        size, other = len(self._starts), self._drawing
        choices = torch.rand(size, dtype=torch.float64)
        self._is_shown.copy_((choices < self._ratio.cpu()) | self._is_alone)
        if isinstance(other, PrioritizedSampler):  # No column needs two random numbers.
            other.is_used.copy_(~self._is_shown)
            starts = self._sampler.starts_at(self._buffer, other.shares)
        else:
            starts = self._sampler.draw(self._buffer, size)
        if not again:
            self._starts.copy_(starts)
            self._weights.copy_(self._sampler.weights(self._buffer, starts))

    def mix(self, online: Experience, weights: Any) -> Experience:
        """Put the demonstrations into raw windows and, in place, into their weights."""
        weights.copy_(torch.where(self._is_shown, self._weights, weights))
        shown = self._buffer.windows(self._starts)
        if self._relabelling is not None:
            shown = checks.relabelled(self._relabelling, self._buffer, self._starts, shown)
        online, shown, is_shown = map_structure(
            lambda leaf: leaf.to(self._device), (online, shown, self._is_shown)
        )
        columns = is_shown.unsqueeze(0)
        return map_structure(lambda a, b: torch.where(align(columns, a), a, b), shown, online)

    def update(self, priority: Tensor, valid: Tensor) -> None:
        self._sampler.update(self._buffer, self._starts, priority, valid)

    def note_losses(self, reduction: WindowReduction) -> None:
        self._totals.copy_(torch.stack(_window_totals(reduction)))

    def summarize(self) -> None:
        for name, columns in {"online": ~self._is_shown, "demonstration": self._is_shown}.items():
            loss, count = self._totals[:, columns].sum(1).tolist()
            if count:
                summary.scalar(f"loss/{name}", loss / count)


def _window_totals(reduction: WindowReduction) -> tuple[Tensor, Tensor]:
    """`[B]`: the sum of the unweighted losses of the valid steps, and their number."""
    counts, losses = reduction.valid.sum(0).float(), reduction.unreduced.items()
    sums = (reduction.masked(name, v.detach().float()).sum(0) for name, v in losses if v.ndim)
    return sum(sums, torch.zeros_like(counts)), counts
