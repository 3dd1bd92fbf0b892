"""Passes over a whole replay buffer, in which each step is trained on once."""

from collections.abc import Iterator

import numpy as np
import torch

from alf_like.core import _ranks, _rules
from alf_like.core.time_step import Experience
from alf_like.data.replay_buffer import ReplayBuffer


class Epochs:
    """The last batch is filled up with windows from the first, which then have no valid step.

    They are real and distinct, since batch norm sees them too.
    """

    def __init__(self, buffer: ReplayBuffer, batch_size: int, generator: torch.Generator) -> None:
        self._buffer, self._size, self._generator = buffer, batch_size, generator
        self._ranks = _ranks.current()
        self._starts = torch.zeros(batch_size, dtype=torch.int64)
        self._are_real = torch.ones(batch_size, dtype=torch.bool)
        self._starts_array, self._are_real_array = self._starts.numpy(), self._are_real.numpy()
        self._repeats = _rules.version() >= 3

    def batches(self, num_epochs: int) -> Iterator[int]:
        """Moves on to each batch in turn, and yields how many of its windows are no padding."""
        starts, size = self._buffer.window_starts().numpy(), self._size
        most = max(self._ranks.gather(len(starts)))  # A rank that joined late has fewer.
        num_padded = most - len(starts) + -most % size
        for _ in range(num_epochs if most else 0):
            order = starts[torch.randperm(len(starts), generator=self._generator).numpy()]
            padding = np.resize(order if self._repeats and len(order) else -1, num_padded)
            for number, part in enumerate(np.concatenate([order, padding]).reshape(-1, size)):
                count = max(0, min(size, len(starts) - number * size))
                self._starts_array[:] = part
                self._are_real_array[:count], self._are_real_array[count:] = True, False
                yield count

    def read(self) -> Experience:
        batch = self._buffer.gather(self._starts)
        return batch._replace(valid=batch.valid & self._are_real.to(batch.valid.device))
