"""The learner's side of asynchronous collection."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import importlib.util
import logging
import math
import os
import pickle
import signal
import time
from collections.abc import Callable
from typing import Annotated, Any

from alf_like._distributed.actors import messages
from alf_like._distributed.actors.messages import Order, Plan, Weights
from alf_like._distributed.actors.sources import user_sources
from alf_like._distributed.actors.worker import Recipe, packed
from alf_like._process.child import Child, Lost, shut_down
from alf_like._process.lifetime import START_SECONDS
from alf_like._process.pickling import Pickled, is_for_acting
from alf_like._runtime.agent import Agent
from alf_like._runtime.rollout import Collected, attribute_values, rollout_actor
from alf_like.algorithms.base import Algorithm, OffPolicyAlgorithm
from alf_like.core import _ranks, summary
from alf_like.core._streams import derive_seed
from alf_like.core.checks import Positive, Range
from alf_like.core.errors import ConfigError, TrainingError, _missing_extra
from alf_like.core.schedulers import Progress
from alf_like.environments import BatchedEnvironment

_log = logging.getLogger(__name__)

_RAY_CLOSE_SECONDS = 15.0
_STEPS_PER_PUBLICATION = 32  # Of each environment.


@dataclasses.dataclass(kw_only=True)
class QueueSettings:
    publish_interval: Annotated[int, Range(1, 10_000)] | None = None
    unroll_queue_size: Annotated[int, Range(1, 1000)] = 2
    actor_timeout: Positive = 600.0


@dataclasses.dataclass(kw_only=True)
class ActorSettings(QueueSettings):
    """With `async_unroll` and no Ray actors, one local process collects."""

    async_unroll: bool = False
    num_actors: Annotated[int, Range(0, 10_000)] = 0
    ray_address: str | None = None


def is_remote(settings: ActorSettings) -> bool:
    if settings.ray_address is not None and not settings.num_actors:
        raise ConfigError(
            "TrainerConfig.ray_address needs TrainerConfig.num_actors. Say how many.",
            "TrainerConfig.ray_address",
        )
    return settings.async_unroll or settings.num_actors > 0


class RemoteRollouts:
    """Stands in for a `Rollout`. Each `fill` takes one unroll of every environment from a queue.

    So the learner sees what it would in one process, from weights that are a little older. It
    orders `publish_interval` unrolls at a time, and no more than `unroll_queue_size` are open.

    Args:
        sample: Some environments like the actors', to try the algorithm on.
        while_waiting: Called while the queue is empty. It may save, or raise to stop.

    Attributes:
        mixes_actors: Whether a column of an unroll need not go on from that of the last one. Then
            an unroll is made of whichever environments' steps come first, and no actor holds it up.
    """

    captured = ()
    mixes_actors = False

    def __init__(
        self,
        agent: Agent,
        sample: BatchedEnvironment,
        recipe: Recipe,
        settings: ActorSettings,
        progress: Progress,
        seed: int,
        while_waiting: Callable[[], None],
    ) -> None:
        self._agent, self._settings, self._progress = agent, settings, progress
        self._seed, self._while_waiting = seed, while_waiting
        self._ranks, self._updates = _ranks.current(), 0.0
        self._size = sample._whole_size
        _check(settings, agent.algorithm, recipe.settings.unroll_with_grad)
        usual = math.ceil(_STEPS_PER_PUBLICATION / recipe.settings.unroll_length)
        self._interval = settings.publish_interval or usual
        if attributes := attribute_values(agent):
            sample._set_attributes(attributes)
        # It never acts. Its table holds the newest steps that the learner has taken.
        self._newest, self.latest = rollout_actor(agent, sample, self._size, recipe.settings)
        self._has_rows = False
        try:
            pickled = Pickled.of(recipe, sample._modules, is_for_acting)
        except (TypeError, pickle.PicklingError) as error:
            raise ConfigError(
                f"the algorithm or the environment cannot be sent to an actor ({error}). Make "
                "that object inside their constructors.",
                "TrainerConfig.async_unroll",
            ) from None
        self._pickled = pickle.dumps(pickled)
        self._sources = user_sources(pickled.folders) if settings.ray_address else {}
        self._child: Child | None = None
        self._unrolls: collections.deque[tuple[Any, ...]] = collections.deque()
        self._num_open = self._version = self._num_starts = 0
        self.inexact: list[str] = []

    def fill(self, random_steps: int, is_initial: bool) -> Collected:
        if not self._unrolls:
            self._losses, self._deadline = 0, time.monotonic() + self._settings.actor_timeout
            # Ranks wait together, so that they can answer signals and none takes another for hung.
            while not self._ranks.all(bool(self._unrolls) or self._poll(random_steps)):
                self._while_waiting()
        rows, num_steps, episodes = self._unrolls.popleft()
        self.latest._table.bytes[...] = rows
        self._has_rows = True
        summary.scalar("async/policy_lag", self._progress.updates - self._updates)
        return Collected(num_steps, episodes)

    def _poll(self, random_steps: int) -> bool:
        """Wait a moment for a delivery, and replace a process that is lost."""
        try:
            return self._receive(random_steps)
        except Lost as loss:
            self.close()
            self._losses += 1
            if self._losses == messages.MOST_LOSSES:
                raise TrainingError(f"{loss} That is {self._losses} times in a row.") from None
            _log.warning("Replacing a process: %s", loss)
            return False

    def _receive(self, random_steps: int) -> bool:
        timeout = self._settings.actor_timeout
        if self._child is None:
            self._child = self._start()
            self._deadline = time.monotonic() + timeout + START_SECONDS
            self._order(random_steps, 0)
        # Ray's driver keeps the time of each actor.
        is_late = not self._settings.num_actors and time.monotonic() > self._deadline
        if not is_late and not self._child.is_ready():
            return False
        code, content = self._child.receive(0, timeout)
        if code == messages.NOTICE:
            _log.log(*content)
            return False
        rows, num_steps, episodes, self._updates = content
        self._unrolls.extend(zip(rows, num_steps, episodes))
        self._num_open -= 1
        self._order(random_steps, 1)
        return True

    def _start(self) -> Child:
        settings, uses_ray = self._settings, self._settings.num_actors > 0
        name, module = ("Ray's driver", "ray") if uses_ray else ("the collector", "local")
        child = Child(
            name,
            f"{__package__}.{module}_main",
            "TrainerConfig.actor_timeout",
            has_own_session=uses_ray,
        )
        self._num_starts += 1
        plan = Plan(
            self._pickled,
            self._sources,
            self._size,
            settings.num_actors,
            derive_seed(self._seed, self._progress.env_steps, self._num_starts),
            self.latest._newest_rows.copy() if self._has_rows else None,
            settings.ray_address,
            settings.actor_timeout,
            self.mixes_actors,
        )
        # An actor reads nothing while it collects, and the learner must not wait for that.
        self._sender = concurrent.futures.ThreadPoolExecutor(1, "sender")
        self._sender.submit(child.send, messages.START, plan)
        if not uses_ray:
            _log.info("Collecting in a process of its own (pid %d).", child.process.pid)
        return child

    def _order(self, random_steps: int, num_in_hand: int) -> None:
        """Publish the weights, and fill up the queue."""
        assert self._child is not None
        send, count = self._child.send, self._interval
        self._version += 1
        weights = Weights(self._version, self._progress.updates, packed(self._agent))
        self._sender.submit(send, messages.PUBLISH, weights)
        num_random = math.ceil(random_steps / (self.latest.length * self._size))
        while self._num_open < self._settings.unroll_queue_size:
            order = Order(count, num_random - count * (self._num_open + num_in_hand))
            self._sender.submit(send, messages.COLLECT, order)
            self._num_open += 1

    def close(self) -> None:
        child, self._child, self._num_open = self._child, None, 0
        if child is None:
            return
        self._sender.shutdown(wait=False, cancel_futures=True)
        if not self._settings.num_actors:
            shut_down([child])
            return
        shut_down([child], _RAY_CLOSE_SECONDS)
        with contextlib.suppress(ProcessLookupError):  # What a killed driver has left of Ray.
            os.killpg(child.process.pid, signal.SIGKILL)

    def state_dict(self) -> dict[str, Any]:
        self._newest.table.bytes[...] = self.latest._newest_rows
        return {"actor": self._newest.state_dict(), "has_rows": self._has_rows}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.latest._newest_rows[...] = state["actor"]["rows"].numpy()
        self._has_rows = state.get("has_rows", True)
        self.inexact = ["it collects asynchronously, so new episodes start"]


def _check(settings: ActorSettings, algorithm: Algorithm, unroll_with_grad: bool) -> None:
    key = f"TrainerConfig.{'num_actors' if settings.num_actors else 'async_unroll'}"
    is_on_policy = algorithm.is_on_policy or not isinstance(algorithm, OffPolicyAlgorithm)
    if is_on_policy and not algorithm.corrects_for_lag:
        raise ConfigError(
            f"with {key}, steps are collected by older weights, and {type(algorithm).__name__} "
            "takes them for those of its present policy, so its gradients would be biased. For A2C "
            "and PPO, set their loss_class = @VtraceLoss. Or use `train --nproc` or "
            "create_environment.num_workers, or an off-policy algorithm.",
            key,
        )
    if unroll_with_grad:
        raise ConfigError(
            f"a gradient cannot come from another process. Unset {key} or unroll_with_grad.", key
        )
    if settings.num_actors > (num_environments := algorithm.num_environments):
        raise ConfigError(
            f"{settings.num_actors} actors cannot share {num_environments} environment(s). Raise "
            "create_environment.num_parallel_environments, which counts those of all actors.",
            key,
        )
    if settings.num_actors and importlib.util.find_spec("ray") is None:
        raise _missing_extra(key, "ray", key, "on one machine, async_unroll = True does not")
