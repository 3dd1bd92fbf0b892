"""A batch of environments that are spread over worker processes."""

import itertools
import mmap
import os
import pickle
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import optree

from alf_like._config import gin_session
from alf_like._process.channel import anonymous_file
from alf_like._process.child import Child, shut_down
from alf_like._process.lifetime import START_SECONDS
from alf_like._process.pickling import Pickled, is_for_environments
from alf_like.core._table import Table, copy_into, row_bytes
from alf_like.core.errors import ConfigError
from alf_like.core.nest import Nest
from alf_like.environments._factory import EnvironmentFactory
from alf_like.environments._spaces import Interface
from alf_like.environments.batched import BatchedEnvironment

_MAIN_MODULE = "alf_like.environments._batches.worker_main"


class SharedRows:
    """The time steps and the actions of a whole batch, in a file that every process maps."""

    def __init__(
        self, file: int, interface: Interface, batch_size: int, is_new: bool = False
    ) -> None:
        specs, structure = optree.tree_flatten(interface.action_spec)
        start = batch_size * row_bytes(interface.time_step_spec)
        # Eight bytes hold any action that a caller gives without rounding it.
        *starts, size = itertools.accumulate(
            (8 * batch_size * s.numel for s in specs), initial=start
        )
        if is_new:
            os.ftruncate(file, size)
        memory = mmap.mmap(file, size)
        self.time_steps = Table(interface.time_step_spec, (batch_size,), memory)
        self.actions: Nest = structure.unflatten(
            np.ndarray(
                (batch_size, *spec.shape), "i8" if spec.is_discrete else "f8", memory, offset
            )
            for spec, offset in zip(specs, starts)
        )


class _Worker(Child):
    def __init__(self, number: int, ids: range, memory: int) -> None:
        self.rows = slice(ids.start, ids.stop)
        span = f"environment {ids[0]}" if len(ids) == 1 else f"environments {ids[0]} to {ids[-1]}"
        role = "evaluation worker" if "eval" in gin_session.scope() else "worker"
        name = f"{role} {number} ({span})"
        super().__init__(name, _MAIN_MODULE, "create_environment.step_timeout", [memory])


class WorkerEnvironment(BatchedEnvironment):
    """Spreads environments evenly over workers, each of which runs a `LocalEnvironment`."""

    def __init__(
        self,
        make: EnvironmentFactory,
        batch_size: int,
        seed: int,
        info_keys: tuple[str, ...],
        num_workers: int,
        step_timeout: float,
    ) -> None:
        self._timeout = step_timeout
        self._workers: list[_Worker] = []
        try:
            setup = (Pickled.of(make, make.modules, is_for_environments), seed, info_keys)
        except (TypeError, pickle.PicklingError) as error:
            raise ConfigError(
                f"the environment cannot be sent to a worker ({error}). Make that object "
                "inside the environment's constructor, or set num_workers to 0.",
                "create_environment.num_workers",
            ) from None
        try:
            with anonymous_file() as memory:
                for number in range(num_workers):
                    ids = range(*(batch_size * n // num_workers for n in (number, number + 1)))
                    self._workers.append(_Worker(number, ids, memory.fileno()))
                    self._workers[-1].send(0, (*setup, batch_size, ids))
                interface, used = self._gather()[0]
                shared = SharedRows(memory.fileno(), interface, batch_size, is_new=True)
            gin_session.import_calls(used)
            super().__init__(interface, batch_size, shared.time_steps)
            self._actions = shared.actions
            self._call([()] * num_workers)  # It only says that the memory has its size.
        except BaseException:
            self.close()
            raise

    def _gather(self) -> list[Any]:
        timeout = max(self._timeout, START_SECONDS)
        deadline = time.monotonic() + timeout
        return [worker.receive(deadline, timeout)[1] for worker in self._workers]

    def _call(self, calls: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Each worker calls a method of its batch, and then brings its time steps up to date."""
        for worker, call in zip(self._workers, calls):
            worker.send(0, call)
        return self._gather()

    def _reset(self, seeds: Sequence[int | None]) -> None:
        self._call([("_reset", seeds[worker.rows]) for worker in self._workers])

    def _step(self, actions: Nest) -> int:
        copy_into(self._actions, actions)
        for worker in self._workers:
            worker.send(0)
        deadline, total = time.monotonic() + self._timeout, 0
        for worker in self._workers:
            num_steps, finished = worker.receive(deadline, self._timeout)
            total += num_steps
            if finished:
                self._finished += finished
        return total

    def _save(self) -> list[dict[str, Any]]:
        answers = self._call([("_save",)] * len(self._workers))
        return [state for states in answers for state in states]

    def _restore(self, states: Sequence[dict[str, Any]]) -> list[str]:
        answers = self._call([("_restore", states[worker.rows]) for worker in self._workers])
        return [problem for problems in answers for problem in problems]

    def _set_attributes(self, values: Mapping[str, float]) -> None:
        self._call([("_set_attributes", values)] * len(self._workers))

    def _render_modes(self) -> list[str]:
        return self._call([("_render_modes",)] * len(self._workers))[0]

    def _render(self) -> Any:
        return self._call([("_render",)] * len(self._workers))[0]

    def close(self) -> None:
        shut_down(self._workers)
