import contextlib
import fcntl
import itertools
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import runs
import torch

from alf_like import ConfigError, TrainingError
from alf_like._config import gin_session
from alf_like._config.reader import read_configuration
from alf_like._process.signals import handling_signals
from alf_like._storage.run_folder import RunFolder
from alf_like.core._streams import GlobalStreams
from alf_like.data._loading.fetcher import Fetcher, Job
from alf_like.data.samples import Samples


class Calling(Samples):
    is_random = True

    def __init__(self, function):
        self.function = function

    def take(self, indices):
        return self.function(int(indices[0])), torch.from_numpy(indices)


def fetching(function, num_workers=2, **settings):
    return contextlib.closing(Fetcher({"train": Calling(function)}, num_workers, **settings))


def jobs(numbers):
    return (Job("train", np.array([number]), seed=number) for number in numbers)


def inputs(batches):
    return [batch[0] for batch in batches]


def failing_at(culprit, fault):
    return lambda number: fault() if number == culprit else number


def throw(error):
    raise error


@contextlib.contextmanager
def two_threads():
    torch.set_num_threads(2)
    try:
        yield
    finally:
        torch.set_num_threads(1)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_random_batches_are_equal_for_any_number_of_workers_and_leave_our_streams_alone():
    def draw(number):
        time.sleep(0.02 * (number == 0))
        return {"torch": torch.rand(9 - number), "others": [np.random.rand(), random.random()]}

    def history(num_workers):
        with fetching(draw, num_workers) as fetcher:
            batches = list(fetcher.fetch(jobs(range(8))))
        return [(*x["torch"].tolist(), *x["others"], y.item()) for x, y in batches]

    def streams():
        return pickle.dumps(GlobalStreams.state_dict())

    before, expected = streams(), history(0)
    assert history(1) == history(3) == expected
    assert all(len({row[column] for row in expected}) == 8 for column in (0, -3, -2))
    assert streams() == before


def test_a_long_sum_is_rounded_alike_here_and_in_a_worker():
    def sums(num_workers):
        with fetching(lambda _: torch.randn(200_000).sum().item(), num_workers) as fetcher:
            return inputs(fetcher.fetch(jobs(range(5))))

    with two_threads():
        assert sums(0) == sums(1) and torch.get_num_threads() == 2


def test_workers_start_once_when_needed_use_one_thread_and_leave_nothing():
    us = psutil.Process()
    children, num_files = set(us.children()), us.num_fds()
    samples = Calling(lambda _: (os.getpid(), torch.get_num_threads()))
    samples.is_random = False
    with two_threads(), contextlib.closing(Fetcher({"train": samples}, 2)) as fetcher:
        assert set(us.children()) == children
        seen = {x for _ in range(2) for x in inputs(fetcher.fetch(jobs(range(5))))}
        assert seen == {(worker.pid, 1) for worker in set(us.children()) - children}
    assert len(seen) == 2 and set(us.children()) == children and us.num_fds() <= num_files


def test_each_worker_reads_one_job_ahead_of_the_caller():
    numbers = itertools.count()
    with fetching(lambda number: Path(f"read-{number}").touch()) as fetcher:
        next(fetcher.fetch(jobs(numbers)))
        assert next(numbers) == 3
        runs.wait_until(lambda: len(list(Path().glob("read-*"))) == 3, seconds=10)


def test_an_abandoned_fetch_leaves_neither_batches_nor_errors():
    with fetching(failing_at(1, lambda: 1 / 0)) as fetcher:
        assert next(fetcher.fetch(jobs(range(9))))[0] == 0
        assert inputs(fetcher.fetch(jobs(range(10, 15)))) == [10, 11, 12, 13, 14]


def test_a_fetch_inside_another_gives_each_its_own_batches():
    with fetching(int) as fetcher:
        seen = [
            (number, inputs(fetcher.fetch(jobs(range(10, 10 + number)))))
            for number, _ in fetcher.fetch(jobs(range(6)))
        ]
    assert seen == [(number, list(range(10, 10 + number))) for number in range(6)]


def test_a_slice_travels_without_the_rest_of_its_tensor():
    table = torch.arange(1000)
    with fetching(lambda number: table[number : number + 2]) as fetcher:
        [rows] = inputs(fetcher.fetch(jobs([5])))
    assert rows.tolist() == [5, 6] and rows.untyped_storage().nbytes() == 16


def test_workers_do_not_move_each_others_place_in_an_open_file():
    def read(number):
        file.seek(number)
        time.sleep(0.02)
        return file.read(1)

    Path("data").write_bytes(b"abcdef")
    with open("data", "rb", buffering=0) as file, fetching(read) as fetcher:
        assert b"".join(inputs(fetcher.fetch(jobs(range(6))))) == b"abcdef"


def test_bindings_of_a_module_beside_the_gin_file_apply_in_the_scope_of_each_fetch():
    Path("project").mkdir()
    Path("project/beside_the_data.py").write_text(
        "import gin\n@gin.configurable\ndef shifted(number, by=0):\n    return number + by\n"
    )
    Path("project/run.gin").write_text(
        "import beside_the_data\nshifted.by = 7\neval/shifted.by = 9\n"
    )
    with (
        gin_session.activated(read_configuration(["project/run.gin"], [])),
        fetching(sys.modules["beside_the_data"].shifted) as fetcher,
    ):
        with gin_session.scoped("eval"):
            assert inputs(fetcher.fetch(jobs([0, 1]))) == [9, 10]
        assert inputs(fetcher.fetch(jobs([0, 1]))) == [7, 8]


def test_bad_input_is_reported_unchanged_and_in_its_turn():
    error = ConfigError("cats/3.png is not an image.", "image_folder.root")
    with fetching(failing_at(3, lambda: throw(error))) as fetcher:
        batches = fetcher.fetch(jobs(range(9)))
        assert inputs(itertools.islice(batches, 3)) == [0, 1, 2]
        with pytest.raises(ConfigError) as raised:
            next(batches)
    assert (str(raised.value), raised.value.parameter) == (error.message, error.parameter)


def exit_and_leave_a_fork():
    if not os.fork():
        time.sleep(1.5)
    os._exit(3)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda: throw(KeyError("label")), "failed: KeyError: 'label'\n(.|\n)*in throw"),
        (threading.Lock, "failed: TypeError: cannot pickle"),
        (lambda: os._exit(3), "exited with code 3"),
        (exit_and_leave_a_fork, "exited with code 3"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "was killed by SIGKILL"),
        (lambda: time.sleep(60), "did not read its batch within TrainerConfig.loader_timeout"),
    ],
)
def test_a_worker_that_fails_is_named_with_its_cause(fault, cause):
    with (
        fetching(failing_at(3, fault), timeout=1) as fetcher,
        pytest.raises(TrainingError, match=f"loader worker 1 {cause}"),
    ):
        list(fetcher.fetch(jobs(range(9))))


def test_a_fetch_that_outlasts_its_workers_says_so():
    with fetching(int) as fetcher:
        next(batches := fetcher.fetch(jobs(range(9))))
    with pytest.raises(TrainingError, match="loader worker 1 has been closed"):
        next(batches)


def test_a_stop_signal_is_answered_while_a_worker_hangs():
    def hang(_):
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(60)

    start = time.monotonic()
    with handling_signals() as requests, fetching(hang) as fetcher, pytest.raises(SystemExit):
        next(fetcher.fetch(jobs([0]), lambda: requests.stop_signal and sys.exit()))
    assert time.monotonic() - start < 10


def test_a_worker_holds_no_lock_of_ours():
    with fetching(int) as fetcher:
        with open("lock", "w+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            list(fetcher.fetch(jobs([0, 1])))
        with open("lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)


UNGUARDED_SCRIPT = """
import ctypes, os, pathlib, gin
from alf_like._process.signals import HANDLED_SIGNALS, handling_signals
from alf_like.data.samples import Samples
from alf_like.data._loading.fetcher import Fetcher, Job
from alf_like._storage.run_folder import RunFolder

@gin.configurable
def reward(amount=1):
    return amount

class Mine(Samples):
    def take(self, indices):
        if indices == "hang":
            pathlib.Path(f"hanging-{os.getpid()}").touch()
            ctypes.PyDLL(None).sleep(60)
        return reward(), None

print("started")
gin.parse_config("reward.amount = 7")
fetcher = Fetcher({"train": Mine()}, 2)
with RunFolder(pathlib.Path("run")).locked():
    for number in HANDLED_SIGNALS:
        list(fetcher.fetch([Job("train", [0], 0)] * 2))
        with handling_signals():
            os.killpg(os.getpid(), number)
    print([x for x, _ in fetcher.fetch([Job("train", [0], 0)] * 3)], flush=True)
    list(fetcher.fetch([Job("train", "hang", 0)] * 2))
"""


def test_a_scripts_workers_survive_signals_to_the_group_and_end_when_it_is_killed():
    Path("script.py").write_text(UNGUARDED_SCRIPT)
    command = [sys.executable, "script.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as script:
        try:
            assert [script.stdout.readline() for _ in range(2)] == [b"started\n", b"[7, 7, 7]\n"]
            runs.wait_until(lambda: len(list(Path().glob("hanging-*"))) == 2, seconds=10)
            workers = psutil.Process(script.pid).children()
        finally:
            script.kill()
    with RunFolder(Path("run")).locked():
        assert len(workers) == 2
        runs.wait_until(lambda: all(map(is_gone, workers)), seconds=10)
