"""Environments in worker processes. `python -m` on this module is a worker."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import io
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np

from alf_like.core import _gin_names, _gin_session
from alf_like.core._gin_file import Configuration
from alf_like.core._plain import decode, encode
from alf_like.core._signals import HANDLED_SIGNALS, hidden_from_children
from alf_like.core._streams import GlobalStreams, derive_seed
from alf_like.core.errors import ConfigError, TrainingError
from alf_like.environments._local import LocalEnvironment
from alf_like.environments.batched import BatchedEnvironment

_START_SECONDS = 120.0
_CLOSE_SECONDS = 2.0
_WATCH_SECONDS = 0.2
_PR_SET_PDEATHSIG = 1


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends what gin passed as `@name` by that name, which keeps its scope and bindings."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._names = _gin_session.scoped_references()

    def persistent_id(self, value: Any) -> str | None:
        return self._names.get(id(value))


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, name: str) -> Any:
        return _gin_session.resolve_reference(name)


def _users_modules(configuration: Configuration) -> list[str]:
    """Where the user's configurables are defined. A script may import them with no gin line."""
    names = {binding.name for binding in configuration.bindings if binding.parameter}
    names |= {name.rpartition("/")[2] for name in _gin_session.scoped_references().values()}
    modules = {getattr(_gin_names.lookup(name).wrapped, "__module__", None) for name in names}
    ours = ("alf_like", "torch", "__main__")
    return sorted(module for module in modules if module and module.split(".")[0] not in ours)


class _Worker:
    """The trainer's end of one worker."""

    def __init__(self, number: int, ids: range) -> None:
        self.rows = slice(ids.start, ids.stop)
        span = f"environment {ids[0]}" if len(ids) == 1 else f"environments {ids[0]} to {ids[-1]}"
        role = "evaluation worker" if "eval" in _gin_session.scope() else "worker"
        self._name = f"{role} {number} ({span})"
        self._connection, theirs = multiprocessing.Pipe()
        # A new interpreter, since multiprocessing would run the user's main script again.
        # With -P it searches for modules in the order of this process.
        command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), str(os.getpid())]
        if threading.current_thread() is threading.main_thread():
            command.append("--from-main-thread")
        variables = {"OMP_NUM_THREADS": "1"} | os.environ
        variables["PYTHONPATH"] = os.pathsep.join(entry or os.getcwd() for entry in sys.path)
        with theirs, hidden_from_children():
            self.process = subprocess.Popen(
                command, pass_fds=[theirs.fileno()], env=variables, stdin=subprocess.DEVNULL
            )

    def send(self, *message: Any) -> None:
        with contextlib.suppress(OSError):  # `receive` reports a dead worker.
            self._connection.send_bytes(pickle.dumps(message))

    def receive(self, deadline: float, timeout: float) -> Any:
        try:
            if not self._wait(deadline):
                self.process.kill()
                raise TrainingError(
                    f"{self._name} did not answer within {timeout:g} s. If the environment is "
                    "that slow, raise create_environment.step_timeout."
                )
            outcome, content = self._connection.recv()
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(_CLOSE_SECONDS)
            code = self.process.returncode
            cause = f"exited with code {code}"
            if code is not None and code < 0:
                cause = f"was killed by {signal.Signals(-code).name}"
            raise TrainingError(f"{self._name} {cause}.") from None
        if outcome == "refused":
            raise ConfigError(*content)
        if outcome == "failed":
            raise TrainingError(f"{self._name} failed: {content}")
        return content

    def _wait(self, deadline: float) -> bool:
        # A process that the worker has forked keeps the pipe open after the worker's death.
        while not self._connection.poll(_WATCH_SECONDS):
            if self.process.poll() is not None and not self._connection.poll():
                raise EOFError
            if time.monotonic() >= deadline:
                return self._connection.poll()
        return True

    def hang_up(self) -> None:
        self._connection.close()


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
        modules = [*getattr(make, "modules", ()), *_users_modules(configuration)]
        setup = (configuration, _gin_session.scope(), modules, recipe.getvalue())
        try:
            for number in range(num_workers):
                ids = range(*(batch_size * n // num_workers for n in (number, number + 1)))
                self._workers.append(_Worker(number, ids))
                self._workers[-1].send(*setup, ids, seed, info_keys)
            interface, used = self._gather(max(step_timeout, _START_SECONDS))[0]
            _gin_session.import_calls(used)
            super().__init__(interface, batch_size)
            self._call("show")
        except BaseException:
            self.close()
            raise

    def _gather(self, timeout: float) -> list[Any]:
        deadline = time.monotonic() + timeout
        return [worker.receive(deadline, timeout) for worker in self._workers]

    def _call(self, command: str, per_environment: Any = None) -> list[Any]:
        """Run a command in every worker, and bring their time steps and episodes up to date."""
        for worker in self._workers:
            worker.send(command, None if per_environment is None else per_environment[worker.rows])
        is_routine = command == "step"
        answers = self._gather(self._timeout if is_routine else max(self._timeout, _START_SECONDS))
        for worker, (_, rows, finished) in zip(self._workers, answers):
            self._table.bytes[worker.rows].reshape(-1)[:] = np.frombuffer(rows, np.uint8)
            self._finished.extend(finished)
        return [result for result, _, _ in answers]

    def _reset(self, seeds: Sequence[int | None]) -> None:
        self._call("reset", seeds)

    def _step(self, actions: np.ndarray[Any, Any]) -> int:
        return sum(self._call("step", actions))

    def _save(self) -> list[dict[str, Any]]:
        return [state for states in self._call("save") for state in states]

    def _restore(self, states: Sequence[dict[str, Any]]) -> list[str]:
        return [problem for problems in self._call("restore", states) for problem in problems]

    def _render(self) -> Any:
        return self._call("render")[0]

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


def _commands(batch: LocalEnvironment) -> dict[str, Callable[[Any], Any]]:
    def save(_: None) -> list[dict[str, Any]]:
        states = batch._save()
        states[0]["worker_streams"] = encode(GlobalStreams.state_dict())
        return states

    def restore(states: list[dict[str, Any]]) -> list[str]:
        problems = batch._restore(states)
        if "worker_streams" in states[0]:
            GlobalStreams.load_state_dict(decode(states[0]["worker_streams"]))
        return problems

    def reset(seeds: list[int | None]) -> None:
        if seeds[0] is not None:
            GlobalStreams.seed(seeds[0])
        batch._reset(seeds)

    return {
        "show": lambda _: None,
        "render": lambda _: batch._render(),
        "step": batch._step,
        "reset": reset,
        "save": save,
        "restore": restore,
    }


def _serve(connection: Connection) -> None:
    configuration, scope, modules, recipe, ids, seed, info_keys = connection.recv()
    # First, so that their bindings are not skipped, and so that torch is seeded if they load it.
    for module in modules:
        with contextlib.suppress(ImportError):  # If the environment needs it, that is reported.
            importlib.import_module(module)
    with _gin_session.activated(configuration, loaded_names_only=True, scope=scope):
        try:
            make = _Unpickler(io.BytesIO(recipe)).load()
            GlobalStreams.seed(derive_seed(seed, "worker", ids[0]))
            batch = LocalEnvironment(make, ids, seed, info_keys)
        except ConfigError as error:
            connection.send(("refused", (error.message, error.parameter)))
            return
        with batch:
            connection.send(("done", (batch._interface, _gin_session.export_calls())))
            commands = _commands(batch)
            while True:
                try:
                    command, argument = connection.recv()
                except (EOFError, OSError):
                    return
                try:
                    result = commands[command](argument)
                except Exception as error:  # Reported before closing, which may fail as well.
                    _report(connection, error)
                    return
                answer = (result, batch._table.bytes.tobytes(), batch._finished)
                connection.send_bytes(pickle.dumps(("done", answer)))
                batch._finished.clear()


def _report(connection: Connection, error: Exception) -> None:
    cause = f"{type(error).__name__}: {error}\n{''.join(traceback.format_exception(error))}"
    with contextlib.suppress(OSError):
        connection.send(("failed", str(error) if isinstance(error, TrainingError) else cause))


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_WATCH_SECONDS)
    os._exit(1)


def _main() -> None:
    # The trainer decides when to stop, also when a whole process group is signalled.
    for number in HANDLED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, HANDLED_SIGNALS)
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    # The thread below cannot run while native code hangs with the interpreter's lock. Linux sends
    # this signal when the thread that started us ends, so that must be the trainer's main one.
    if sys.platform == "linux" and "--from-main-thread" in sys.argv:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    threading.Thread(target=_exit_with, args=[int(sys.argv[2])], daemon=True).start()
    try:
        _serve(connection)
    except Exception as error:
        _report(connection, error)


if __name__ == "__main__":
    _main()
