"""Passes over a whole replay buffer, in which each step is trained on once."""

from collections.abc import Iterator

import numpy as np
import torch

from alf_like.core import _ranks, _rules
from alf_like.core._streams import Stream
from alf_like.core.time_step import Experience
from alf_like.data.replay_buffer import ReplayBuffer


class Epochs:
    """The last batch is filled up with windows from the first, which then have no valid step.

    They are real and distinct, since batch norm sees them too.
    """

    def __init__(self, buffer: ReplayBuffer, batch_size: int, stream: Stream) -> None:
        self._buffer, self._size, self._stream = buffer, batch_size, stream
        self._ranks = _ranks.current()
        most = -(-buffer.max_length // buffer.window.num_trained) * buffer.num_environments
        self._starts = torch.zeros(-(-most // batch_size), batch_size, dtype=torch.int64)
        self._order = self._starts.numpy().reshape(-1)
        self._cursor = np.zeros(2, np.int64)
        self._number, self._num_real = torch.from_numpy(self._cursor)
        self._repeats = _rules.version() >= 3

    def epochs(self, count: int) -> Iterator[tuple[int, int]]:
        """Shuffles for each in turn. Yields its numbers of batches and of real windows."""
        starts, size = self._buffer.window_starts().numpy(), self._size
        most = max(self._ranks.gather(len(starts)))  # A rank that joined late has fewer.
        num_batches = -(-most // size)
        for _ in range(count if most else 0):
            with self._stream:
                order = starts[torch.randperm(len(starts)).numpy()]
            self._order[: len(order)] = order
            if num_padded := num_batches * size - len(order):
                padding = np.resize(order if self._repeats and len(order) else -1, num_padded)
                self._order[len(order) : num_batches * size] = padding
            self._cursor[:] = -1, len(order)
            yield num_batches, len(order)

    def read(self, again: bool) -> Experience:
        """The epoch's next batch, or `again` the last one."""
        if not again:
            self._number.add_(1)
        starts = self._starts.index_select(0, self._number.view(1) % len(self._starts))[0]
        are_real = self._number * self._size + torch.arange(self._size) < self._num_real
        batch = self._buffer.gather(starts)
        return batch._replace(valid=batch.valid & are_real.to(batch.valid.device))
