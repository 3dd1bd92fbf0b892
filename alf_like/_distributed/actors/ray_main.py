"""The driver of Ray's actors. It passes orders on, joins deliveries and replaces the dead.

The trainer itself never loads Ray, so it keeps its signal handlers and its home folder.
"""

import collections
import contextlib
import logging
import os
import queue
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from alf_like._distributed import ray_setup
from alf_like._distributed.actors import messages
from alf_like._distributed.actors.dispatch import FirstCome, InStep
from alf_like._distributed.actors.messages import Delivery, Order, Plan, Weights, WeightStore
from alf_like._distributed.actors.ray_actor import RayActor
from alf_like._process.channel import Channel, HungUp
from alf_like._process.child import connect, report
from alf_like._process.lifetime import START_SECONDS, WATCH_SECONDS
from alf_like._process.signals import HANDLED_SIGNALS
from alf_like.core._table import Rows
from alf_like.core.errors import TrainingError


class _ActorHandle:
    """One actor with its open orders, which pass on to the actor that replaces it."""

    def __init__(self, ray: Any, plan: Plan, number: int, store: Any) -> None:
        self._ray, self._plan, self._number, self._store = ray, plan, number, store
        ids = plan.ids(number)
        self.name = f"actor {number}"
        self.rows: Rows | None = None if plan.rows is None else plan.rows[:, ids.start : ids.stop]
        self.open: collections.deque[tuple[Order, Any]] = collections.deque()
        self.orders = threading.Semaphore(0)  # Counts the open ones that nobody waits for yet.
        self.losses, self.is_new, self._num_restarts = 0, True, -1
        self._start()

    def _start(self) -> None:
        self._num_restarts += 1
        kind = self._ray.remote(num_cpus=1)(RayActor)
        self.actor = kind.remote(
            self._plan, self._number, self._num_restarts, self.rows, self._store
        )

    def order(self, order: Order, weights: Weights) -> None:
        self.open.append((order, self.actor.collect.remote(order, weights)))

    def replace(self, weights: Weights) -> None:
        self._ray.kill(self.actor)
        self.losses, self.is_new = self.losses + 1, True
        self._start()
        for _ in range(len(self.open)):
            self.order(self.open.popleft()[0], weights)


class _Driver:
    """One thread listens to the learner, one follows each actor, and the first one sends."""

    def __init__(self, ray: Any, channel: Channel, plan: Plan) -> None:
        self._ray, self._channel, self._plan = ray, channel, plan
        self._store = ray.remote(num_cpus=0, max_restarts=-1)(WeightStore).remote()
        self._handles = [_ActorHandle(ray, plan, n, self._store) for n in range(plan.num_actors)]
        self._dispatch = FirstCome(plan) if plan.mixes_actors else InStep(plan)
        self._lock = threading.Lock()
        self._outbox = queue.SimpleQueue[tuple[int, Any] | Exception]()
        self._has_ended = False

    def serve(self) -> None:
        self._start(self._listen)
        followers = [self._start(self._follow, number) for number in range(len(self._handles))]
        try:
            while not isinstance(message := self._outbox.get(), Exception):
                self._channel.send(*message)
            raise message
        finally:
            self._has_ended = True
            for thread in followers:  # None may be inside Ray when that shuts down.
                thread.join()

    def _start(self, job: Callable[..., None], *arguments: Any) -> threading.Thread:
        def guarded() -> None:
            try:
                job(*arguments)
            except Exception as error:
                self._outbox.put(error)

        (thread := threading.Thread(target=guarded, daemon=True)).start()
        return thread

    def _listen(self) -> None:
        while True:
            code, content = self._channel.receive()
            with self._lock:
                if code == messages.PUBLISH:
                    self._weights = content._replace(data=self._ray.put(content.data))
                    self._store.publish.remote(self._weights)
                else:
                    self._pass_on(self._dispatch.order(content))

    def _follow(self, number: int) -> None:
        handle = self._handles[number]
        while not self._has_ended:
            if handle.orders.acquire(timeout=WATCH_SECONDS):
                part = self._delivery(handle)
                with self._lock:
                    self._pass_on(self._dispatch.take(number, part))

    def _pass_on(self, orders: list[tuple[int, Order]]) -> None:
        for number, order in orders:
            self._handles[number].order(order, self._weights)
            self._handles[number].orders.release()
        while (delivery := self._dispatch.delivery()) is not None:
            self._outbox.put((messages.DELIVERY, delivery))

    def _delivery(self, handle: _ActorHandle) -> Delivery:
        while isinstance(answer := self._answer(handle), str):
            if handle.losses + 1 == messages.MOST_LOSSES:
                raise TrainingError(
                    f"{handle.name} {answer}. That is {handle.losses + 1} times in a row."
                )
            self._notify(logging.WARNING, f"Replacing {handle.name}, which {answer}.")
            with self._lock:
                handle.replace(self._weights)
        if isinstance(answer, Exception):
            raise answer
        delivery, handle.rows, place = answer
        if handle.is_new:
            self._notify(logging.INFO, f"Ray {handle.name} collects ({place}).")
        handle.losses, handle.is_new = 0, False
        with self._lock:
            handle.open.popleft()
        return delivery

    def _answer(self, handle: _ActorHandle) -> Any:
        """What the actor returns for its oldest order or, as text, why it never will."""
        timeout = self._plan.timeout + START_SECONDS * handle.is_new
        deadline = time.monotonic() + timeout
        while not self._has_ended:
            try:
                return self._ray.get(handle.open[0][1], timeout=WATCH_SECONDS)
            except self._ray.exceptions.GetTimeoutError:
                if time.monotonic() > deadline:
                    return (
                        f"did not answer within {timeout:g} s (TrainerConfig.actor_timeout)"
                        + ", perhaps for want of a free CPU" * handle.is_new
                    )
            except self._ray.exceptions.RayError as error:
                return f"has died ({type(error).__name__})"
        raise HungUp

    def _notify(self, level: int, text: str) -> None:
        self._outbox.put((messages.NOTICE, (level, "%s", text)))


def _main() -> None:
    channel, _ = connect(ends_itself=True)
    for number in HANDLED_SIGNALS:  # Unlike SIG_IGN, a handler does not pass on to Ray's programs.
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, HANDLED_SIGNALS)
    try:
        plan: Plan = channel.receive()[1]
        with (
            ray_setup.started(plan.ray_address, plan.num_actors) as ray,
            contextlib.suppress(HungUp),
        ):
            _Driver(ray, channel, plan).serve()
    except Exception as error:
        report(channel, error)
    os._exit(0)


if __name__ == "__main__":
    _main()
