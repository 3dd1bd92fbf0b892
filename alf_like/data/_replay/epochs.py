"""Passes over a whole replay buffer, in which each step is trained on once."""

from collections.abc import Iterator

import numpy as np
import torch

from alf_like.core import _ranks, _rules
from alf_like.core._streams import Stream
from alf_like.core.time_step import Experience
from alf_like.data.replay_buffer import ReplayBuffer

_MOST_AHEAD = 2**20  # Windows whose order is laid out at a time, unless one epoch has more.


class Epochs:
    """The last batch is filled up with windows from the first, which then have no valid step.

    They are real and distinct, since batch norm sees them too.
    """

    def __init__(self, buffer: ReplayBuffer, batch_size: int, count: int, stream: Stream) -> None:
        self._buffer, self._size, self._count, self._stream = buffer, batch_size, count, stream
        self._ranks = _ranks.current()
        windows = -(-buffer.max_length // buffer.window.num_trained) * buffer.num_environments
        most = -(-windows // batch_size) * batch_size
        self._at_once = max(1, min(count, _MOST_AHEAD // max(1, most)))
        if _rules.version() < 4:  # An update may draw from the stream too.
            self._at_once = 1
        self._starts = torch.zeros(self._at_once * most, dtype=torch.int64).view(-1, batch_size)
        self._order = self._starts.numpy().reshape(-1)
        self._cursor = np.ones(3, np.int64)
        self._number, self._num_batches, self._num_real = torch.from_numpy(self._cursor)
        self._repeats = _rules.version() >= 3

    def shuffled(self) -> Iterator[tuple[int, int]]:
        """Lays out some epochs at a time. Yields their numbers of batches and of real windows."""
        starts = self._buffer.window_starts().numpy()
        most = max(self._ranks.gather(len(starts)))  # A rank that joined late has fewer.
        num_batches, num_real = -(-most // self._size), len(starts)
        for done in range(0, self._count if most else 0, self._at_once):
            count = min(self._at_once, self._count - done)
            orders = self._order[: count * num_batches * self._size].reshape(count, -1)
            with self._stream:
                for order in orders:
                    order[:num_real] = starts[torch.randperm(num_real).numpy()]
            if padding := orders.shape[1] - num_real:
                has_others = self._repeats and num_real
                orders[:, num_real:] = (
                    orders[:, np.arange(padding) % num_real] if has_others else -1
                )
            self._cursor[:] = -1, num_batches, num_real
            yield count * num_batches, count * num_real

    def read(self, again: bool) -> Experience:
        """The next batch, or `again` the last one."""
        if not again:
            self._number.add_(1)
        starts = self._starts.index_select(0, self._number.view(1) % len(self._starts))[0]
        places = self._number % self._num_batches * self._size + torch.arange(self._size)
        batch = self._buffer.gather(starts)
        return batch._replace(valid=batch.valid & (places < self._num_real).to(batch.valid.device))
