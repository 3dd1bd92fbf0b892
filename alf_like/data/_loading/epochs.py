"""Walks through the training samples, epoch by epoch, from any point that a run was saved at."""

import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np

from alf_like.core import _ranks
from alf_like.core._streams import derive_seed
from alf_like.core.batch import Batch
from alf_like.core.schedulers import Progress
from alf_like.data._loading.fetcher import Job
from alf_like.data.samples import Data, Indices


class Epochs:
    """An epoch's order follows from the seed and its number, so a position is all the state.

    The ranks have one order and one position, and each takes its share of every batch.

    Attributes:
        position: How many samples of this epoch have been trained on.
    """

    def __init__(
        self,
        data: Data,
        fetch: Callable[[Iterator[Job]], Any],
        progress: Progress,
        seed: int,
        batches_per_update: int,
        unlabeled_batch_size: int | None,
    ) -> None:
        self._data, self._fetch, self._progress, self._seed = data, fetch, progress, seed
        self._batches_per_update = batches_per_update
        self._unlabeled_batch_size = unlabeled_batch_size
        self._ranks = _ranks.current()
        self.batch_size = 1
        self.uses_unlabeled = False
        self.position = 0
        self._ends: list[int] = []  # The position after each update that is left, the next last.
        self._total = 0  # Updates of the epoch.

    def _bounds(self, first: int) -> list[int]:
        count = len(self._data.train)
        starts = list(range(first, count, self.batch_size))
        if len(starts) > 1 and count - starts[-1] < self._least_batch:
            starts.pop()  # It joins the batch before.
        return [*starts, count]

    @property
    def _least_batch(self) -> int:
        """Batch norm cannot train on one sample."""
        return min(self.batch_size, 2 * self._ranks.size)

    def num_updates(self, first: int = 0) -> int:
        """From a position to the end of the epoch."""
        return -(-(len(self._bounds(first)) - 1) // self._batches_per_update)

    def _jobs(self, bounds: list[int], epoch: int) -> Iterator[Job]:
        data, seed = self._data, derive_seed(self._seed, "epoch", epoch)
        order = np.random.default_rng(seed).permutation(len(data.train))
        for start, stop in itertools.pairwise(bounds):
            batch_seed = (seed << 32) + 2 * start
            own_seed = batch_seed + 2 * self._ranks.rank
            yield Job("train", self._share_of(order[start:stop]), own_seed)
            if self.uses_unlabeled and data.unlabeled:
                count = min(self._unlabeled_batch_size or self.batch_size, len(data.unlabeled))
                chosen = np.random.default_rng(batch_seed).choice(len(data.unlabeled), count, False)
                yield Job("unlabeled", self._share_of(chosen), own_seed + 1)

    def _share_of(self, indices: Indices) -> Indices:
        rank, size = self._ranks.rank, self._ranks.size
        return indices[rank::size] if len(indices) >= size else indices

    def updates(self) -> Generator[list[Batch]]:
        """The batches of each update that is left of the epoch. Call `note_update` after each."""
        bounds, step = self._bounds(self.position), self._batches_per_update
        self._ends, self._total = [*bounds[step:-1:step], bounds[-1]][::-1], self.num_updates()
        fetched = self._fetch(self._jobs(bounds, self._progress.iteration))
        has_unlabeled = self.uses_unlabeled and bool(self._data.unlabeled)
        batches = (Batch(x, y, next(fetched)[0] if has_unlabeled else None) for x, y in fetched)
        try:
            while group := list(itertools.islice(batches, step)):
                yield group
        finally:
            fetched.close()

    @property
    def next_size(self) -> int:
        """The samples of the next update, on all ranks."""
        return self._ends[-1] - self.position

    def note_update(self) -> None:
        end = self._ends.pop()
        self._progress.samples += end - self.position
        self.position = end if self._ends else 0
        self._progress.epoch_share = self._share(len(self._ends), self._total)

    def _share(self, left: int, total: int) -> float:
        return max(1, total - left) / total if self.position else 0.0

    def state_dict(self) -> dict[str, Any]:
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        count = len(self._data.train)  # Samples may have been removed since.
        self.position = max(0, min(state["position"], count - self._least_batch))
        self._progress.epoch_share = self._share(
            self.num_updates(self.position), self.num_updates()
        )
