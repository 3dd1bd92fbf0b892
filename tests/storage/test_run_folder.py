"""A process writes only into the folder that it locked, on file systems of many kinds."""

import errno
import fcntl
import os
import shutil
import signal
import stat
import time
from pathlib import Path

import pytest
import runs
from suite import on_classic_control, train_with_hook

from alf_like import ConfigError, TrainingError
from alf_like._storage import checkpoints
from alf_like.trainers import _interrupts
from alf_like.trainers._evaluation import episodes

DQN = on_classic_control("dqn")


def contents(root):
    return {path: path.read_bytes() for path in Path(root).rglob("*") if path.is_file()}


def test_suspended_run_leaves_the_next_one_in_its_place_alone():
    flags = runs.train_flags("run", DQN, num_iterations=10**6, checkpoint_interval_seconds=0.3)
    with runs.started(flags) as first:
        runs.wait_until(lambda: runs.status("run")["checkpoint_iteration"])
        first.send_signal(signal.SIGSTOP)
        shutil.rmtree("run")
        runs.train("run", DQN, num_iterations=5, random_seed=1)
        before = contents("run")
        first.send_signal(signal.SIGCONT)
        assert first.wait(60) == 1
    assert contents("run") == before


def test_folder_that_is_replaced_in_the_middle_of_a_save_is_left_alone(monkeypatch):
    runs.train("other", DQN, num_iterations=5, random_seed=1)
    before, sync = contents("other"), checkpoints.sync_folder

    def replace_then_sync(folder):
        if Path("other").exists():
            shutil.rmtree("run")
            Path("other").rename("run")
        sync(folder)

    monkeypatch.setattr(checkpoints, "sync_folder", replace_then_sync)
    with pytest.raises(TrainingError, match="has been deleted"):
        runs.train("run", DQN, num_iterations=9, num_checkpoints=3)
    Path("run").rename("other")
    assert contents("other") == before


@pytest.mark.parametrize("what", ["run", "run/.lock"])
def test_deleted_folder_stops_the_run_at_once(what, monkeypatch):
    monkeypatch.setattr(_interrupts, "_TICK_SECONDS", 0)
    delete = {3: lambda _: shutil.rmtree(what) if what == "run" else os.remove(what)}
    with pytest.raises(TrainingError, match="has been deleted, so the run stops at iteration 3"):
        train_with_hook("run", DQN, delete, num_iterations=10**6)
    assert Path("run").exists() == (what != "run") and not Path("run/checkpoints").exists()


def test_moved_folder_gets_a_last_checkpoint_and_goes_on_from_there(monkeypatch):
    monkeypatch.setattr(_interrupts, "_TICK_SECONDS", 0)
    with pytest.raises(TrainingError, match=r"moved to .*/elsewhere\. The run was saved there"):
        train_with_hook("run", DQN, {3: lambda _: os.rename("run", "elsewhere")}, num_iterations=9)
    assert not Path("run").exists() and runs.status("elsewhere")["checkpoint_iteration"] == 3
    moved, unbroken = (train_with_hook(r, DQN, {}, num_iterations=9) for r in ("elsewhere", "run"))
    assert moved.weights_sha256 == unbroken.weights_sha256


def test_run_saves_where_folders_cannot_be_synced(monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    assert runs.train("run", DQN, num_iterations=2).state == "finished"
    assert runs.status("run")["checkpoint_iteration"] == 2


@pytest.mark.filterwarnings("ignore:flock")
def test_without_flock_a_lock_left_by_another_host_is_named_with_the_remedy(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    left = {}
    keep = {1: lambda _: left.update(lock=Path("run/.lock").read_text())}
    train_with_hook("run", DQN, keep, num_iterations=2)
    Path("run/.lock").write_text(left["lock"].replace(os.uname().nodename, "another-host"))
    with pytest.raises(ConfigError, match=r"If it has ended, delete run/\.lock"):
        train_with_hook("run", DQN, {}, num_iterations=4)
    os.remove("run/.lock")
    assert train_with_hook("run", DQN, {}, num_iterations=4).iteration == 4


def test_wall_time_that_passes_in_an_evaluation_saves_and_stops(monkeypatch):
    settings = {"num_iterations": 4, "evaluate": True, "eval_interval": 2, "max_wall_time": 1000}
    unbroken = runs.train("unbroken", DQN, **settings)
    clock, evaluate = time.monotonic, episodes.Evaluator.episodes

    def slowly(*arguments):
        patch.setattr(time, "monotonic", lambda: clock() + 2000)
        return evaluate(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(episodes.Evaluator, "episodes", slowly)
        run = runs.train("run", DQN, **settings)
    assert (run.state, run.eval) == ("interrupted", {})
    assert runs.status("run")["checkpoint_iteration"] == 2
    assert runs.train("run", DQN, **settings).weights_sha256 == unbroken.weights_sha256
    assert len(runs.events("run/eval")["Metrics/AverageReturn"]) == 2
