"""Reads batches of samples, in order."""

import collections
import itertools
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from alf_like.core._streams import isolated_streams
from alf_like.core.nest import Nest
from alf_like.data._loading.worker import LoaderWorker
from alf_like.data.samples import Indices, Samples


class Job(NamedTuple):
    """A batch to read. `seed` decides whatever random draws reading it makes."""

    source: str
    indices: Indices
    seed: int


class Fetcher:
    """A batch depends on its job alone, so it is the same with any number of workers.

    Workers are copies of this process as it is at the first `fetch`, and each reads one job ahead.
    One that has kept us waiting for `timeout` seconds is an error.

    Attributes:
        has_failed: Whether a batch could not be read.
    """

    def __init__(
        self, sources: Mapping[str, Samples], num_workers: int = 0, timeout: float = 300.0
    ) -> None:
        self._sources, self._num_workers, self._timeout = sources, num_workers, timeout
        self._workers: list[LoaderWorker] = []
        self.has_failed = False

    def fetch(
        self, jobs: Iterable[Job], while_waiting: Callable[[], object] = lambda: None
    ) -> Generator[tuple[Nest, Tensor | None]]:
        """The caller may abandon it at any point, or start another while it is suspended.

        `while_waiting` is called five times a second while a worker is late. It is the place to
        answer signals, and what it raises ends this fetch.
        """
        try:
            if not self._num_workers:
                yield from (self._read(job) for job in jobs)
                return
            for number in range(len(self._workers), self._num_workers):
                self._workers.append(LoaderWorker(number, self._read, self._timeout))
            results: collections.deque[Callable[[], Nest]] = collections.deque()
            for worker, job in zip(itertools.cycle(tuple(self._workers)), jobs):
                results.append(worker.submit(job, while_waiting))
                if len(results) > self._num_workers:
                    yield results.popleft()()
            while results:
                yield results.popleft()()
        except Exception:
            self.has_failed = True
            raise

    def _read(self, job: Job) -> tuple[Nest, Tensor | None]:
        samples = self._sources[job.source]
        if not samples.is_random:
            return samples.take(job.indices)
        num_threads = torch.get_num_threads()
        torch.set_num_threads(1)  # As in a worker, since the rounding of a long sum depends on it.
        try:
            with isolated_streams(job.seed):
                return samples.take(job.indices)
        finally:
            torch.set_num_threads(num_threads)

    def close(self) -> None:
        while self._workers:
            self._workers.pop().close()
