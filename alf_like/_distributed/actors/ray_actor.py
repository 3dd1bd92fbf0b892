"""What runs in each of Ray's workers."""

import contextlib
import functools
import os
import socket
from typing import Any

from alf_like._distributed import ray_setup
from alf_like._distributed.actors.messages import Order, Plan, Weights
from alf_like._process.lifetime import describe_error
from alf_like._process.startup import permanent_imports
from alf_like.core._table import Rows
from alf_like.core.errors import ConfigError, TrainingError


class RayActor:
    def __init__(
        self, plan: Plan, number: int, num_restarts: int, rows: Rows | None, store: Any
    ) -> None:
        ray_setup.return_home()
        with permanent_imports():
            from alf_like._distributed.actors.worker import RolloutWorker

        self._new_worker = functools.partial(RolloutWorker, plan, number, num_restarts, rows)
        self._number, self._store = number, store
        self._worker: Any = None

    def collect(self, order: Order, weights: Weights) -> Any:
        """The delivery, the rows that a successor would go on from, and where this actor runs.

        `weights` serve if the store has none that are newer, as after its own restart. An error
        in the user's code or settings is returned, since another actor would meet it too.
        """
        import ray

        with contextlib.suppress(ray.exceptions.RayError):
            newest = ray.get(self._store.newest.remote()) or weights
            weights = max(newest, weights, key=lambda each: each.version)
        is_news = self._worker is None or weights.version > self._worker.version
        data = ray.get(weights.data) if is_news else None
        try:
            self._worker = self._worker or self._new_worker()
            if is_news:
                self._worker.load(weights._replace(data=data))
            delivery = self._worker.collect(order)
        except ConfigError as error:
            return ConfigError(f"in actor {self._number}: {error.message}")
        except Exception as error:
            return TrainingError(f"in actor {self._number}: {describe_error(error)}")
        return delivery, self._worker.newest_rows, f"pid {os.getpid()} on {socket.gethostname()}"
