"""A process that reads batches, one at a time.

It writes each into shared memory and then sends a short message, so neither side blocks the other.
"""

from __future__ import annotations

import dataclasses
import functools
import pickle
from collections.abc import Callable
from typing import IO, Any

import gin
from torch import Tensor

from alf_like._process.channel import Channel, nameless_file
from alf_like._process.child import Lost, dismiss, report
from alf_like._process.fork import Fork, flush_output
from alf_like._process.lifetime import WATCH_SECONDS
from alf_like.core.errors import ConfigError, TrainingError
from alf_like.core.nest import Nest, map_structure


@dataclasses.dataclass
class Order:
    """A job that a worker has been given. Its error waits until the batch is asked for."""

    worker: LoaderWorker
    batch: Nest = None
    error: Exception | None = None

    def result(self, while_waiting: Callable[[], object]) -> Nest:
        while self.worker.order is self:
            self.worker.poll(self, while_waiting)
        if self.error is not None:
            raise self.error
        return self.batch


class LoaderWorker:
    """The trainer's end of a worker that calls `read(job)`. `order` is the job that it is on."""

    def __init__(self, number: int, read: Callable[[Any], Nest], timeout: float) -> None:
        self.order: Order | None = None
        self._timeout, self._waited = timeout, 0.0
        self._ending: str | None = None
        self._memory = nameless_file()
        self._child = Fork(f"loader worker {number}", functools.partial(self._serve, read))

    def submit(self, job: Any, while_waiting: Callable[[], object]) -> Order:
        """Finishes the previous order first, whether or not anyone still wants it."""
        while self.order is not None:
            self.poll(self.order, while_waiting)
        self.order, self._waited = Order(self), 0.0
        self._child.send(0, (job, gin.current_scope()))
        return self.order

    def poll(self, order: Order, while_waiting: Callable[[], object]) -> None:
        """Wait a moment for the order. Only such waiting counts towards the timeout.

        A worker that is lost or late is closed, and the next call says why.
        """
        if self._ending is not None:
            raise TrainingError(self._ending)
        if not self._child.has_news():
            self._waited += WATCH_SECONDS
            if self._waited < self._timeout:
                while_waiting()
                return
            return self.close(
                f"{self._child.name} did not read its batch within TrainerConfig.loader_timeout "
                f"({self._timeout:g} s)."
            )
        try:
            self._child.receive(0, 0)
            with self._rewound("rb") as file:
                order.batch = pickle.load(file)
        except Lost as loss:
            return self.close(str(loss))
        except (ConfigError, TrainingError) as error:
            order.error = error
        self.order = None

    def close(self, ending: str | None = None) -> None:
        """The worker has nothing to save, so it is given no time to finish."""
        self._ending = ending or f"{self._child.name} has been closed."
        dismiss([self._child], 0)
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
