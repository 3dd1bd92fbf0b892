"""The batches of an iteration that trains from replay: drawn at random, or in epochs."""

from collections.abc import Generator, Iterator
from typing import cast

import numpy as np
import torch

from alf_like._runtime.agent import Agent
from alf_like._runtime.learner import BatchSource, Outcome
from alf_like._runtime.losses import WindowReduction
from alf_like._runtime.replay import Replay
from alf_like._runtime.unroll_batches import summarize_steps
from alf_like.core import _ranks
from alf_like.core._streams import Stream
from alf_like.core.nest import map_structure
from alf_like.core.time_step import Experience, LossInfo


class ReplayBatches(BatchSource):
    is_unroll = False

    def __init__(self, agent: Agent, replay: Replay, stream: Stream) -> None:
        self._agent, self._stream = agent, stream
        self._settings, self._buffer = replay.settings, replay.buffer
        self._size, self._prioritized = replay.batch_size, replay.prioritized
        self._has_demonstrations = replay.demonstrations is not None
        self._ranks = _ranks.current()
        self._all_can_sample = False
        self._starts = torch.zeros(self._size, dtype=torch.int64)  # Of an epoch's next windows.
        self._starts_array = self._starts.numpy()
        self._prepares = agent.algorithm._overrides("prepare_batch")

    def batches(self) -> Generator[tuple[Experience | None, int]]:
        buffer, is_whole = self._buffer, self._settings.whole_replay_buffer_training
        buffer._catch_up()
        if not is_whole and not self._can_sample():
            return
        for num_windows in self._epochs() if is_whole else self._draws():
            batch = None
            if self._prepares:
                with self._stream, torch.no_grad():
                    batch = self._agent.algorithm.prepare_batch(self.read(None))
            yield batch, num_windows * buffer.window.num_trained
        if self._settings.clear_replay_buffer:
            buffer.clear()
            self._all_can_sample = False

    def _can_sample(self) -> bool:
        can_sample = self._buffer.can_sample or self._has_demonstrations
        if self._ranks.size == 1:
            return can_sample
        self._all_can_sample = self._all_can_sample or self._ranks.all(can_sample)
        return self._all_can_sample

    def _draws(self) -> Iterator[int]:
        for _ in range(self._settings.num_updates_per_train_iter):
            if self._prioritized is not None:
                self._prioritized.prepare()
            yield self._size
            if self._prioritized is not None:
                self._prioritized.finish()

    def _epochs(self) -> Iterator[int]:
        starts, size = self._buffer.window_starts().numpy(), self._size
        most = max(self._ranks.gather(len(starts)))  # A rank that joined late has fewer.
        padding = np.full(most - len(starts) + -most % size, -1)
        for _ in range(self._settings.num_updates_per_train_iter if most else 0):
            order = torch.randperm(len(starts), generator=self._stream.generator)
            parts = np.concatenate([starts[order.numpy()], padding]).reshape(-1, size)
            for number, part in enumerate(parts):
                self._starts_array[:] = part
                yield max(0, min(size, len(starts) - number * size))

    @torch.no_grad()
    def read(self, given: Experience | None, again: bool = False) -> Experience:
        if given is not None:
            return given
        if self._settings.whole_replay_buffer_training:
            raw = self._buffer.gather(self._starts)
        elif self._prioritized is not None:
            if not again:  # The update has changed the priorities.
                self._prioritized.draw()
            raw = self._prioritized.read()
        else:
            raw = self._buffer.sample(self._size)
        if (device := self._agent.device).type != "cpu":
            raw = map_structure(lambda leaf: leaf.to(device), raw)
        return self._agent.with_state(self._agent.transformers.transform_experience(raw))

    def reduction(self, info: LossInfo, batch: Experience) -> WindowReduction:
        window, prioritized = self._buffer.window, self._prioritized
        importance = None if prioritized is None else prioritized.importance.to(self._agent.device)
        return WindowReduction(info, batch.valid, window.burn_in, window.num_trained, importance)

    def note(self, batch: Experience, outcome: Outcome, summarize_batch: bool) -> None:
        if self._prioritized is not None:
            self._prioritized.note(batch, cast(WindowReduction, outcome.reductions[0]))
        if summarize_batch:
            summarize_steps(batch)
