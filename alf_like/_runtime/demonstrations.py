"""A second replay buffer of demonstrations, and their share of a batch (Paine et al., 2020)."""

import hashlib
import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor

from alf_like._runtime.agent import Agent
from alf_like._runtime.losses import WindowReduction
from alf_like._runtime.prioritized import PrioritizedSampler, PrioritySettings
from alf_like.core import summary
from alf_like.core._table import as_tensors
from alf_like.core.errors import ConfigError
from alf_like.core.nest import flatten, map_structure
from alf_like.core.time_step import Experience, TimeStep, Window
from alf_like.data._replay import checks
from alf_like.data.replay_buffer import ReplayBuffer
from alf_like.data.sampler import Sampler
from alf_like.ops.masking import align

_log = logging.getLogger(__name__)

_STEPS_AT_A_TIME = 256


def _show_to_transformers(agent: Agent, time_step: TimeStep) -> None:
    """Statistics of the agent's own steps alone would clip all that only an expert reaches."""
    count, history = len(time_step.step_type), agent.transformers.history
    for start in range(0, count, _STEPS_AT_A_TIME):
        rows = torch.arange(start - history, min(start + _STEPS_AT_A_TIME, count)).clamp(min=0)
        part = map_structure(lambda leaf, rows=rows: leaf[rows].to(agent.device), time_step)
        agent.transformers.observe(part)


class Demonstrations:
    """Episodes end to end, as one environment's. Checkpoints hold only their priorities.

    Args:
        steps: The time steps and the action at each.
        spec: That of a step in replay.

    Attributes:
        inexact: After loading a state, why the run does not go on as it would have.
    """

    def __init__(
        self,
        agent: Agent,
        steps: tuple[TimeStep, np.ndarray[Any, Any]],
        spec: Experience,
        window: Window,
    ) -> None:
        if flatten(spec.rollout_info):
            raise ConfigError(
                f"{type(agent.algorithm).__name__} trains on what it noted while acting "
                "(rollout_info), which demonstrations lack. Use DqnAlgorithm, SacAlgorithm or "
                "Td3Algorithm.",
                "TrainerConfig.demonstrations",
            )
        count, padding = len(steps[1]), window.length + window.look_ahead - 1
        self.buffer = ReplayBuffer(spec, 1, count + padding, window, agent.transformers.history)
        # Nobody knows the state that a policy would have had, so each window starts afresh.
        initial = agent.algorithm.initial_state(1) if flatten(spec.state) else spec.state
        state = map_structure(lambda leaf: leaf.expand(count, *leaf.shape), initial)
        time_step, action = map_structure(lambda leaf: leaf.unsqueeze(1), as_tensors(steps))
        parts: Any = (time_step, action, state, spec.rollout_info, ())
        rows = Experience(*parts)
        self.buffer.add(rows)
        # The last step is LAST, so repeating it makes fillers that complete the last windows.
        self.buffer.add(map_structure(lambda x: x[-1].expand(padding + 2, *x.shape[1:]), rows))
        if agent.transformers.has_statistics:
            _show_to_transformers(agent, time_step)
        digest = hashlib.sha256()
        for leaf in flatten(steps):
            digest.update(np.ascontiguousarray(leaf).data)
        self._sha256 = digest.hexdigest()
        self.inexact: list[str] = []
        episodes = int(time_step.is_first().sum())
        _log.info("Read %s demonstrations of %s steps.", f"{episodes:,}", f"{count - episodes:,}")

    def state_dict(self) -> dict[str, Any]:
        assert self.buffer._priorities is not None
        return {"sha256": self._sha256, "priorities": self.buffer._priorities.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        assert self.buffer._priorities is not None
        if state["sha256"] == self._sha256:
            self.buffer._priorities.load_state_dict(state["priorities"])
        else:
            self.inexact = ["the demonstrations are not those that it was saved with"]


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
