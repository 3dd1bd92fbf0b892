"""Where trials run: in processes of this machine, or of Ray's. It does not load torch."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from alf_like._config.statements import Configuration
from alf_like._distributed import ray_setup
from alf_like._process.child import Child, shut_down
from alf_like._process.signals import HANDLED_SIGNALS
from alf_like._process.template import Template
from alf_like.core.errors import ConfigError, TrainingError
from alf_like.workflow._sweep.space import Space

_NAME = "the trial"
_VISIBLE = "CUDA_VISIBLE_DEVICES"
_STOPPED = (0, 128 + signal.SIGTERM, 128 + signal.SIGINT)


class Launcher:
    """Starts each trial of this machine in a new interpreter.

    Args:
        limits_threads: As for `Child`. NumPy rounds a long sum by the number of its threads.
    """

    def __init__(self, limits_threads: bool = True) -> None:
        self._limits_threads = limits_threads

    def prepare_to_compile(self) -> None:
        """Do ahead what every compiled trial would, if they can share it."""

    def child(self) -> Child:
        return Child(_NAME, f"{__package__}.trial_main", limits_threads=self._limits_threads)

    def wait(self, seconds: float) -> None:
        """It may return as soon as a trial has ended."""
        time.sleep(seconds)


class _Copier(Launcher):
    """Starts them as copies of a template, which takes milliseconds."""

    def __init__(self, template: Template) -> None:
        self._template, self._is_prepared = template, False

    def prepare_to_compile(self) -> None:
        if not self._is_prepared:
            self._template.warm_up()
        self._is_prepared = True

    def child(self) -> Child:
        return self._template.copy(_NAME)

    def wait(self, seconds: float) -> None:
        self._template.wait(seconds)


@contextlib.contextmanager
def launching(is_on_ray: bool = False, limits_threads: bool = True) -> Iterator[Launcher]:
    """Enter it before importing torch, so that the template imports it in the meantime."""
    if is_on_ray or sys.platform != "linux":  # The libraries of macOS break in a fork.
        yield Launcher(limits_threads)
        return
    with contextlib.closing(Template(f"{__package__}.template_main", limits_threads)) as template:
        yield _Copier(template)


class Process:
    """A trial's process, which dies with this one."""

    def __init__(self, launcher: Launcher, *job: Any) -> None:
        ray_setup.return_home()
        self._child = launcher.child()
        self._child.send(0, job)

    def poll(self, number: int | None = None) -> str | None:
        """None while it runs, when it gets the signal `number`. Then why it failed, or ''."""
        process = self._child.process
        if process.poll() is None:
            if number is not None:
                process.send_signal(number)
            return None
        try:
            if process.returncode not in _STOPPED:
                self._child.receive(0, 0)
        except (ConfigError, TrainingError) as error:
            return str(error).removeprefix(f"{_NAME} ").removeprefix("failed: ")
        finally:
            shut_down([self._child])
        return ""

    def close(self) -> None:
        shut_down([self._child], 0)


class _OnRay:
    def __init__(self, ray: Any, num_gpus: float, *job: Any) -> None:
        self._ray = ray
        self._actor = ray.remote(num_cpus=1, num_gpus=num_gpus)(Process).remote(*job)
        self._question = self._actor.poll.remote()
        self._has_started, self._number = False, None

    def poll(self, number: Any = None) -> str | None:
        self._number = number or self._number
        try:
            answer = self._ray.get(self._question, timeout=0)
        except self._ray.exceptions.GetTimeoutError:
            is_given_up = number == signal.SIGTERM and not self._has_started
            return "" if is_given_up else None
        except self._ray.exceptions.RayError as error:
            return f"its Ray worker has died ({type(error).__name__})."
        if answer is None:
            self._question = self._actor.poll.remote(self._number)
            self._has_started, self._number = True, None
        return answer

    def close(self) -> None:
        self._ray.kill(self._actor)


Starter = Callable[[Configuration, Path, int], Any]  # The last is the number of the worker.


def _gpu_names(space: Space) -> list[str]:
    """As in torch, the numbers count the GPUs that this process has been given."""
    if _VISIBLE not in os.environ:
        return list(map(str, space.gpus))
    given = os.environ[_VISIBLE].replace(",", " ").split()
    if max(space.gpus) >= len(given):
        raise ConfigError(
            f'{space.path}: "gpus" has {max(space.gpus)}, but {_VISIBLE} is '
            f"'{os.environ[_VISIBLE]}'. The numbers count the GPUs in that list, from 0."
        )
    return [given[number] for number in space.gpus]


@contextlib.contextmanager
def pool(space: Space, launcher: Launcher) -> Iterator[Starter]:
    def job(configuration: Configuration, root: Path, gpu: str | None) -> tuple[Any, ...]:
        variables = {} if gpu is None else {_VISIBLE: gpu}
        return launcher, configuration, str(root), os.getcwd(), variables

    if not space.is_on_ray:
        gpus: Any = _gpu_names(space) if space.use_gpu else [None]
        yield lambda given, root, worker: Process(*job(given, root, gpus[worker % len(gpus)]))
        return
    if space.use_gpu and space.ray_address is None:
        os.environ[_VISIBLE] = ",".join(_gpu_names(space))
    share = space.use_gpu / -(-space.max_worker_num // max(1, len(space.gpus)))
    handlers = {number: signal.getsignal(number) for number in HANDLED_SIGNALS}
    with ray_setup.started(space.ray_address, space.max_worker_num) as ray:
        for number, handler in handlers.items():  # Ray has put in its own.
            signal.signal(number, handler)
        yield lambda given, root, _: _OnRay(ray, share, *job(given, root, None))
