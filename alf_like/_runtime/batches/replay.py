"""The batches of an iteration that trains from replay: drawn by a sampler, or in epochs."""

from collections.abc import Generator, Iterator
from typing import Any

import torch

from alf_like._runtime.agent import Agent
from alf_like._runtime.batches import Batches, BatchSource
from alf_like._runtime.losses import Outcome, WindowReduction
from alf_like._runtime.recorded.offline import OfflineReplay
from alf_like._runtime.replay import Replay
from alf_like._runtime.update_summaries import summarize_steps
from alf_like.core import _ranks
from alf_like.core._streams import Stream
from alf_like.core.nest import map_structure
from alf_like.core.time_step import Experience, LossInfo
from alf_like.data._replay import checks


class ReplayBatches(BatchSource):
    is_unroll = False

    def __init__(self, agent: Agent, replay: Replay | OfflineReplay, stream: Stream) -> None:
        self._agent, self._stream, self._ranks = agent, stream, _ranks.current()
        self._settings, self._buffer, self._size = replay.settings, replay.buffer, replay.batch_size
        self._epochs, self._samplers = replay.epochs, replay.samplers
        self._all_can_sample = False
        self._starts = torch.zeros(self._size, dtype=torch.int64)
        self._weights = torch.ones(self._size) if self._samplers.weighs else None
        self._intrinsic = agent.algorithm._intrinsic_reward
        self._logs_bonus = replay.preprocessing is None  # Which logs it otherwise.
        # An on-policy algorithm that preprocesses has had its bonus there, once for the unroll.
        self._adds_bonus = self._logs_bonus or not agent.algorithm.is_on_policy
        self._prepares = agent.algorithm._overrides("prepare_batch")
        self.draws_ahead = self._prepares or not self._samplers.compiles  # Of the compiled part.

    def batches(self) -> Generator[Batches]:
        buffer = self._buffer
        buffer._catch_up()
        if self._epochs is None and not self._can_sample():
            return
        for times, num_windows in self._epochs.shuffled() if self._epochs else self._draws():
            num_samples = num_windows * buffer.window.num_trained
            if not self.draws_ahead:
                yield Batches(None, num_samples, times)
            for number in range(times * self.draws_ahead):
                yield Batches(self._ahead(), 0 if number else num_samples)
        if self._settings.clear_replay_buffer:
            buffer.clear()
            self._all_can_sample = False

    def _can_sample(self) -> bool:
        can_sample = self._buffer.can_sample or self._samplers.mixer is not None
        if self._ranks.size == 1:
            return can_sample
        self._all_can_sample = self._all_can_sample or self._ranks.all(can_sample)
        return self._all_can_sample

    def _draws(self) -> Iterator[tuple[int, int]]:
        """Numbers of updates that need no Python between them, and of their windows."""
        samplers, count = self._samplers, self._settings.num_updates_per_train_iter
        if not samplers.need_python:
            yield count, count * self._size
            return
        for _ in range(count):
            samplers.prepare()
            yield 1, self._size
            samplers.finish()

    def _ahead(self) -> Experience:
        with self._stream, torch.no_grad():
            if self._prepares:
                return self._agent.algorithm.prepare_batch(self.read(None))
            return self._raw_windows(again=False)

    def _raw_windows(self, again: bool) -> Experience:
        if self._epochs is not None:
            return self._epochs.read(again)
        buffer, sampler, mixer = self._buffer, self._samplers.drawing, self._samplers.mixer
        starts = sampler.draw(buffer, self._size)
        checks.check_starts(sampler, buffer, starts, self._size)
        if mixer is not None:
            mixer.draw(again)
        if not again:  # The update may have changed what the sampler draws by.
            self._starts.copy_(starts)
            if self._weights is not None:
                self._weights.copy_(checks.weights(sampler, buffer, starts))
        raw = buffer.windows(self._starts)
        if self._samplers.relabelling is not None:
            raw = checks.relabelled(self._samplers.relabelling, buffer, self._starts, raw)
        return raw if mixer is None else mixer.mix(raw, self._weights)

    @torch.no_grad()
    def read(self, given: Experience | None, again: bool = False) -> Experience:
        if given is not None and self._prepares:
            return given
        raw = self._raw_windows(again) if given is None else given
        if (device := self._agent.device).type != "cpu":
            raw = map_structure(lambda leaf: leaf.to(device), raw)
        batch = self._agent.with_state(self._agent.transformers.transform_experience(raw))
        if self._intrinsic is None or not self._adds_bonus:
            return batch
        with _ranks.pooling():
            return self._intrinsic.add_to(batch, self._logs_bonus)

    def reduction(self, info: LossInfo, batch: Experience) -> WindowReduction:
        window = self._buffer.window
        if self._intrinsic is not None:
            with _ranks.pooling():
                info = self._intrinsic.add_loss(info, batch, window.burn_in, window.num_trained)
        weights = None if self._weights is None else self._weights.to(self._agent.device)
        return WindowReduction(info, batch.valid, window.burn_in, window.num_trained, weights)

    def note(self, batch: Experience, outcome: Outcome, summarize_batch: bool) -> None:
        reduction: Any = outcome.reductions[0]
        self._samplers.note(self._starts, batch, reduction)
        if summarize_batch:
            summarize_steps(batch)
