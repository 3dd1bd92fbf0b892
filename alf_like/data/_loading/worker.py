"""A process that reads batches, one at a time.

It writes each into shared memory and then sends a short message, so neither side blocks the other.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import pickle
import socket
from collections.abc import Callable
from typing import IO, Any, NoReturn

import gin
import psutil
from torch import Tensor

from alf_like._process.channel import Channel, HungUp, Outcome, nameless_file
from alf_like._process.fork import flush_output, fork
from alf_like._process.lifetime import WATCH_SECONDS, describe_error, describe_exit
from alf_like.core.errors import ConfigError, TrainingError
from alf_like.core.nest import Nest, map_structure

_EXIT_SECONDS = 2.0


@dataclasses.dataclass
class Order:
    """A job that a worker has been given. Its error waits until the batch is asked for."""

    worker: LoaderWorker
    batch: Nest = None
    error: Exception | None = None

    def result(self, while_waiting: Callable[[], object]) -> Nest:
        while self.worker.order is self:
            self.worker.poll(while_waiting)
        if self.error is not None:
            raise self.error
        return self.batch


class LoaderWorker:
    """The trainer's end of a worker that calls `read(job)`. `order` is the job that it is on."""

    def __init__(self, number: int, read: Callable[[Any], Nest], timeout: float) -> None:
        self.order: Order | None = None
        self._name, self._timeout, self._waited = f"loader worker {number}", timeout, 0.0
        self._ending: str | None = None
        self._memory = nameless_file()
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours)
        with theirs:
            self._process = fork(functools.partial(self._serve, Channel(theirs), read))

    def submit(self, job: Any, while_waiting: Callable[[], object]) -> Order:
        """Finishes the previous order first, whether or not anyone still wants it."""
        while self.order is not None:
            self.poll(while_waiting)
        self.order, self._waited = Order(self), 0.0
        with contextlib.suppress(HungUp):  # `poll` reports a dead worker.
            self._channel.send(0, (job, gin.current_scope()))
        return self.order

    def poll(self, while_waiting: Callable[[], object]) -> None:
        """Wait a moment for the order. Only such waiting counts towards the timeout."""
        if self._ending is not None:
            self._fail(self._ending)
        try:
            if self._channel.wait(WATCH_SECONDS):
                return self._collect()
        except HungUp:
            self._check_alive(_EXIT_SECONDS)
            self._fail("closed its connection.")
        self._check_alive(0)  # A process that the worker has forked keeps the connection open.
        self._waited += WATCH_SECONDS
        if self._waited >= self._timeout:
            self._fail(
                f"did not read its batch within TrainerConfig.loader_timeout ({self._timeout:g} s)."
            )
        while_waiting()

    def _collect(self) -> None:
        outcome, content = self._channel.receive()
        order, self.order = self.order, None
        assert order is not None
        if outcome == Outcome.REFUSED:
            order.error = ConfigError(*content)
        elif outcome == Outcome.FAILED:
            order.error = TrainingError(f"{self._name} failed: {content}")
        else:
            with self._rewound("rb") as file:
                order.batch = pickle.load(file)

    def _check_alive(self, seconds: float) -> None:
        with contextlib.suppress(psutil.TimeoutExpired):
            self._fail(f"{describe_exit(self._process.wait(seconds))}.")

    def _fail(self, ending: str) -> NoReturn:
        self.close(ending)
        raise TrainingError(f"{self._name} {ending}") from None

    def close(self, ending: str = "has been closed.") -> None:
        """The worker has nothing to save, so it is not asked to finish."""
        self._ending = ending
        with contextlib.suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
            self._process.kill()
            self._process.wait(_EXIT_SECONDS)
        self._channel.close()
        self._memory.close()

    def _rewound(self, mode: str) -> IO[bytes]:
        """The shared memory, with no buffer left from the last batch."""
        file = open(self._memory.fileno(), mode, closefd=False)  # noqa: SIM115
        file.seek(0)
        return file

    def _serve(self, channel: Channel, read: Callable[[Any], Nest]) -> None:
        """What the worker's process does."""
        self._channel.close()
        with contextlib.suppress(HungUp):
            while True:
                job, scope = channel.receive()[1]
                answer: tuple[int, Any] = Outcome.DONE, None
                try:
                    with gin.config_scope(scope), self._rewound("wb") as file:
                        pickle.dump(map_structure(_alone, read(job)), file, pickle.HIGHEST_PROTOCOL)
                except ConfigError as error:
                    answer = Outcome.REFUSED, (error.message, error.parameter)
                except BaseException as error:
                    answer = Outcome.FAILED, describe_error(error)
                flush_output()
                channel.send(*answer)


def _alone(leaf: Any) -> Any:
    """A slice would be pickled with the whole tensor that it views."""
    is_slice = isinstance(leaf, Tensor) and leaf._base is not None
    return leaf.clone() if is_slice else leaf
