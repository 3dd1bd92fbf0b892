"""Runs a function as each rank of a run, in copies of the test's process, which start at once."""

import os
import pickle
import signal
import tempfile
import traceback
from pathlib import Path

import psutil
import runs

from alf_like._distributed import group
from alf_like._process.fork import fork


def on_ranks(size, function, raises=False):
    """What `function(rank)` returns on each rank. With `raises`, what it raises, or None if its
    process has died."""
    with tempfile.TemporaryDirectory() as folder:

        def work(rank):
            group.seat.set(group.Seat(rank, size, f"{folder}/store") if size > 1 else None)
            try:
                result = function(rank), None
            except BaseException as error:
                result = error, traceback.format_exc()
            Path(folder, str(rank)).write_bytes(pickle.dumps(result))

        processes = [fork(lambda rank=rank: work(rank)) for rank in range(size)]
        _, alive = psutil.wait_procs(processes, timeout=120)
        for process in alive:
            process.kill()
        assert not alive, "the ranks hang"
        paths = [Path(folder, str(rank)) for rank in range(size)]
        results = [pickle.loads(p.read_bytes()) if p.exists() else (None, "died") for p in paths]
    problems = [problem for _, problem in results if problem]
    assert len(problems) == (size if raises else 0), problems
    return [result for result, _ in results]


def on_rank(rank, action):
    return lambda trainer: trainer.rank == rank and action(trainer)


def signalled(number):
    return lambda _: os.kill(os.getpid(), number)


def assert_all_end(processes, seconds=30):
    def are_gone():
        for process in processes:
            try:
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    return False
            except psutil.NoSuchProcess:
                continue
        return True

    runs.wait_until(are_gone, seconds)


def save_on(pid, root="run"):
    """Send SIGUSR1, and wait for its checkpoint."""
    before = runs.status(root)["checkpoint_iteration"]
    os.kill(pid, signal.SIGUSR1)
    runs.wait_until(lambda: runs.status(root)["checkpoint_iteration"] != before)
