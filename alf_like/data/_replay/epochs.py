"""Passes over a whole replay buffer, in which each step is trained on once."""

from collections.abc import Iterator

import numpy as np
import torch

from alf_like.core import _ranks
from alf_like.core.time_step import Experience
from alf_like.data.replay_buffer import ReplayBuffer


class Epochs:
    def __init__(self, buffer: ReplayBuffer, batch_size: int, generator: torch.Generator) -> None:
        self._buffer, self._size, self._generator = buffer, batch_size, generator
        self._ranks = _ranks.current()
        self._starts = torch.zeros(batch_size, dtype=torch.int64)
        self._starts_array = self._starts.numpy()

    def batches(self, num_epochs: int) -> Iterator[int]:
        """Moves on to each batch in turn, and yields how many of its windows are no padding."""
        starts, size = self._buffer.window_starts().numpy(), self._size
        most = max(self._ranks.gather(len(starts)))  # A rank that joined late has fewer.
        padding = np.full(most - len(starts) + -most % size, -1)
        for _ in range(num_epochs if most else 0):
            order = torch.randperm(len(starts), generator=self._generator)
            parts = np.concatenate([starts[order.numpy()], padding]).reshape(-1, size)
            for number, part in enumerate(parts):
                self._starts_array[:] = part
                yield max(0, min(size, len(starts) - number * size))

    def read(self) -> Experience:
        return self._buffer.gather(self._starts)
