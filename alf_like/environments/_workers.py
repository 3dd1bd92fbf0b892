"""A batch of environments that are spread over worker processes."""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cloudpickle
import numpy as np

from alf_like.core import _gin_names, _gin_session
from alf_like.core._gin_file import Configuration
from alf_like.core._signals import hidden_from_children
from alf_like.core.errors import ConfigError, TrainingError
from alf_like.environments._channel import (
    Channel,
    Command,
    HungUp,
    Outcome,
    SharedRows,
    nameless_file,
)
from alf_like.environments._process import WATCH_SECONDS, describe_exit
from alf_like.environments.batched import BatchedEnvironment

_MAIN_MODULE = "alf_like.environments._worker_main"
_START_SECONDS = 120.0
_CLOSE_SECONDS = 2.0


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends what gin passed as `@name` by that name, which keeps its scope and bindings."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._names = _gin_session.scoped_references()

    def persistent_id(self, value: Any) -> str | None:
        return self._names.get(id(value))


def _bound_modules(configuration: Configuration) -> list[str]:
    """Where our wrappers and the user's configurables are defined. Neither needs a gin import."""
    names = {binding.name for binding in configuration.bindings if binding.parameter}
    names |= {name.rpartition("/")[2] for name in _gin_session.scoped_references().values()}
    modules = {getattr(_gin_names.lookup(name).wrapped, "__module__", None) for name in names}
    ours = ("alf_like", "torch", "__main__")
    return sorted(
        module
        for module in filter(None, modules)
        if module.startswith("alf_like.environments.") or module.split(".")[0] not in ours
    )


class _Worker:
    """The trainer's end of one worker."""

    def __init__(self, number: int, ids: range, memory: int) -> None:
        self.rows = slice(ids.start, ids.stop)
        span = f"environment {ids[0]}" if len(ids) == 1 else f"environments {ids[0]} to {ids[-1]}"
        role = "evaluation worker" if "eval" in _gin_session.scope() else "worker"
        self._name = f"{role} {number} ({span})"
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours)
        files = [theirs.fileno(), memory]
        # A new interpreter, since multiprocessing would run the user's main script again.
        # With -P it searches for modules in the order of this process.
        command = [sys.executable, "-P", "-m", _MAIN_MODULE, *map(str, files), str(os.getpid())]
        if threading.current_thread() is threading.main_thread():
            command.append("--from-main-thread")
        variables = {"OMP_NUM_THREADS": "1"} | os.environ
        variables["PYTHONPATH"] = os.pathsep.join(entry or os.getcwd() for entry in sys.path)
        with theirs, hidden_from_children():
            self.process = subprocess.Popen(
                command, pass_fds=files, env=variables, stdin=subprocess.DEVNULL
            )

    def send(self, command: int, argument: Any = None) -> None:
        try:
            self._channel.send(command, argument)
        except HungUp:
            return  # `receive` reports a dead worker.

    def receive(self, deadline: float, timeout: float) -> tuple[int, Any]:
        try:
            if not self._wait(deadline):
                self.process.kill()
                raise TrainingError(
                    f"{self._name} did not answer within {timeout:g} s. If the environment is "
                    "that slow, raise create_environment.step_timeout."
                )
            outcome, content = self._channel.receive()
        except HungUp:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(_CLOSE_SECONDS)
            cause = describe_exit(self.process.returncode)
            raise TrainingError(f"{self._name} {cause}.") from None
        if outcome == Outcome.REFUSED:
            raise ConfigError(*content)
        if outcome == Outcome.FAILED:
            raise TrainingError(f"{self._name} failed: {content}")
        return outcome, content

    def _wait(self, deadline: float) -> bool:
        # A process that the worker has forked keeps the pipe open after the worker's death.
        while not self._channel.wait(WATCH_SECONDS):
            if self.process.poll() is not None and not self._channel.wait(0):
                raise HungUp
            if time.monotonic() >= deadline:
                return self._channel.wait(0)
        return True

    def hang_up(self) -> None:
        self._channel.close()


class WorkerEnvironment(BatchedEnvironment):
    """Spreads environments evenly over workers, each of which runs a `LocalEnvironment`."""

    def __init__(
        self,
        make: Callable[[], Any],
        batch_size: int,
        seed: int,
        info_keys: tuple[str, ...],
        num_workers: int,
        step_timeout: float,
    ) -> None:
        self._timeout = step_timeout
        self._workers: list[_Worker] = []
        recipe = io.BytesIO()
        try:
            _Pickler(recipe).dump(make)
        except (TypeError, pickle.PicklingError) as error:
            raise ConfigError(
                f"the environment cannot be sent to a worker ({error}). Define it and its "
                "wrappers in a module that can be imported, or set num_workers to 0.",
                "create_environment.num_workers",
            ) from None
        configuration = _gin_session.current_configuration()
        modules = [*getattr(make, "modules", ()), *_bound_modules(configuration)]
        setup = (configuration, _gin_session.scope(), modules, recipe.getvalue(), seed, info_keys)
        try:
            with nameless_file() as memory:
                for number in range(num_workers):
                    ids = range(*(batch_size * n // num_workers for n in (number, number + 1)))
                    self._workers.append(_Worker(number, ids, memory.fileno()))
                    self._workers[-1].send(Command.START, (*setup, batch_size, ids))
                interface, used = self._gather()[0]
                shared = SharedRows(memory.fileno(), interface, batch_size, is_new=True)
            _gin_session.import_calls(used)
            super().__init__(interface, batch_size, shared.time_steps)
            self._actions = shared.actions
            self._call(Command.SHARE)
        except BaseException:
            self.close()
            raise

    def _gather(self) -> list[Any]:
        timeout = max(self._timeout, _START_SECONDS)
        deadline = time.monotonic() + timeout
        return [worker.receive(deadline, timeout)[1] for worker in self._workers]

    def _call(self, command: int, per_environment: Any = None) -> list[Any]:
        """Run a command in every worker, which then brings its time steps up to date."""
        for worker in self._workers:
            worker.send(command, None if per_environment is None else per_environment[worker.rows])
        return self._gather()

    def _reset(self, seeds: Sequence[int | None]) -> None:
        self._call(Command.RESET, seeds)

    def _step(self, actions: np.ndarray[Any, Any]) -> int:
        self._actions[...] = actions
        for worker in self._workers:
            worker.send(Command.STEP)
        deadline, total = time.monotonic() + self._timeout, 0
        for worker in self._workers:
            num_steps, finished = worker.receive(deadline, self._timeout)
            total += num_steps
            if finished:
                self._finished += finished
        return total

    def _save(self) -> list[dict[str, Any]]:
        return [state for states in self._call(Command.SAVE) for state in states]

    def _restore(self, states: Sequence[dict[str, Any]]) -> list[str]:
        return [problem for problems in self._call(Command.RESTORE, states) for problem in problems]

    def _set_attributes(self, values: Mapping[str, float]) -> None:
        for worker in self._workers:
            worker.send(Command.SET, values)
        self._gather()

    def _render(self) -> Any:
        return self._call(Command.RENDER)[0]

    def close(self) -> None:
        for worker in self._workers:
            worker.hang_up()
        deadline = time.monotonic() + _CLOSE_SECONDS
        for worker in self._workers:
            try:
                worker.process.wait(max(0.0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                worker.process.kill()
                worker.process.wait()
