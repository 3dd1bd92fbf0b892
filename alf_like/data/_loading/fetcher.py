"""Reads batches of samples in order, in this process or in workers."""

import collections
import functools
import itertools
import pickle
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import Future
from typing import IO, Any, NamedTuple

import gin
import torch
from torch import Tensor

from alf_like._process.channel import Channel, anonymous_file
from alf_like._process.child import Lost, report, shut_down
from alf_like._process.fork import Fork, flush_output
from alf_like._process.lifetime import WATCH_SECONDS
from alf_like.core._streams import isolated_streams
from alf_like.core.errors import ConfigError, TrainingError
from alf_like.core.nest import Nest, map_structure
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
        self._workers: list[_Worker] = []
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
                self._workers.append(_Worker(number, self._read, self._timeout))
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


class _Worker:
    """The trainer's end of a worker that calls `read(job)`, for one job at a time.

    The worker writes each batch into shared memory and then sends a short message, so neither side
    blocks the other.
    """

    def __init__(self, number: int, read: Callable[[Any], Nest], timeout: float) -> None:
        self._pending: Future[Nest] | None = None
        self._timeout, self._waited = timeout, 0.0
        self._ending: str | None = None
        self._memory = anonymous_file()
        self._child = Fork(f"loader worker {number}", functools.partial(self._serve, read))

    def submit(self, job: Any, while_waiting: Callable[[], object]) -> Callable[[], Nest]:
        """Returns a function that waits for the batch, or raises what reading it raised.

        The previous job is finished first, whether or not anyone still wants its batch.
        """
        while self._pending is not None:
            self._poll(self._pending, while_waiting)
        batch = self._pending = Future()
        self._waited = 0.0
        self._child.send(0, (job, gin.current_scope()))

        def result() -> Nest:
            while not batch.done():
                self._poll(batch, while_waiting)
            return batch.result()

        return result

    def _poll(self, batch: Future[Nest], while_waiting: Callable[[], object]) -> None:
        """Wait a moment for the batch. Only such waiting counts towards the timeout."""
        if self._ending is not None:
            raise TrainingError(self._ending)
        if self._child.is_ready():
            try:
                self._child.receive(0, 0)
                with self._rewound("rb") as file:
                    batch.set_result(pickle.load(file))
            except Lost as loss:
                self.close(str(loss))
                raise
            except (ConfigError, TrainingError) as error:
                batch.set_exception(error)
            self._pending = None
            return
        self._waited += WATCH_SECONDS
        if self._waited >= self._timeout:
            self.close(
                f"{self._child.name} did not read its batch within TrainerConfig.loader_timeout "
                f"({self._timeout:g} s)."
            )
            raise TrainingError(self._ending)
        while_waiting()

    def close(self, ending: str | None = None) -> None:
        """The worker has nothing to save, so it is given no time to finish."""
        self._ending = ending or f"{self._child.name} has been closed."
        shut_down([self._child], 0)
        self._memory.close()

    def _rewound(self, mode: str) -> IO[bytes]:
        """The shared memory, with no buffer left from the last batch."""
        file = open(self._memory.fileno(), mode, closefd=False)  # noqa: SIM115
        file.seek(0)
        return file

    def _serve(self, read: Callable[[Any], Nest], channel: Channel) -> None:
        """What the worker's process does."""
        while True:
            job, scope = channel.receive()[1]
            try:
                with gin.config_scope(scope), self._rewound("wb") as file:
                    pickle.dump(map_structure(_alone, read(job)), file, pickle.HIGHEST_PROTOCOL)
            except BaseException as error:
                flush_output()
                report(channel, error)
            else:
                flush_output()
                channel.send(0)


def _alone(leaf: Any) -> Any:
    """A slice would be pickled with the whole tensor that it views."""
    is_slice = isinstance(leaf, Tensor) and leaf._base is not None
    return leaf.clone() if is_slice else leaf
