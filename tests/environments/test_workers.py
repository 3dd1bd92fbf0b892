import functools
import gc
import os
import pickle
import signal
import socket
import subprocess
import tempfile
import threading
import time
import unittest.mock
from pathlib import Path

import gin
import gymnasium
import numpy as np
import odd_envs  # noqa: F401  Its names are bound below with no `import` line, as a script may.
import psutil
import pytest
import runs
from odd_envs import Collected

from alf_like import ConfigError, TrainingError, create_environment, nest
from alf_like._config import gin_session
from alf_like._config.reader import read_configuration
from alf_like._process import channel


def configured(text="", files=()):
    return gin_session.activated(read_configuration(files, [*map(str.strip, text.splitlines())]))


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("name", ["CartPole-v1", "odd_envs:Opaque-v0"])
def test_workers_give_the_time_steps_and_episodes_of_this_process(name):
    def history(num_workers):
        random, seen = np.random.default_rng(0), []
        with create_environment(name, 5, num_workers=num_workers, seed=3) as batch:
            for step in range(80):
                seen += [leaf.numpy().tobytes() for leaf in nest.flatten(batch.current_time_step())]
                seen.append(batch._step(random.integers(0, 2, 5)))
                if step == 60:
                    batch.reset(range(5))
            assert len(batch._finished) > 5
            return seen, batch._finished

    assert history(2) == history(0)


def test_a_worker_steps_as_gymnasiums_own_vector_environment_does():
    reference, random = gymnasium.make_vec("Pendulum-v1", 3, "sync"), np.random.default_rng(0)
    with create_environment("Pendulum-v1", 3, num_workers=2) as batch:
        observations, _ = reference.reset(seed=[4, 5, 6])
        assert np.array_equal(batch.reset([4, 5, 6]).observation, observations)
        for _ in range(210):
            actions = random.uniform(-1, 1, (3, 1))
            observations, rewards, _, truncated, _ = reference.step(np.float32(2 * actions))
            step = batch.step(actions)
            assert np.array_equal(step.observation, observations)
            assert np.array_equal(step.reward, np.float32(rewards))
            assert np.array_equal(step.is_last(), truncated)


def test_only_a_step_that_ends_an_episode_is_pickled(monkeypatch):
    with create_environment("odd_envs:Counting-v0", 4, num_workers=2) as batch:
        spy = unittest.mock.Mock(wraps=pickle)
        monkeypatch.setattr(channel, "pickle", spy)
        counts = []
        for _ in range(4):
            batch.step([0] * 4)
            counts.append(len(spy.mock_calls))
    assert counts == [0, 0, 2, 2]


@pytest.mark.parametrize("has_memfd", [True, False])
def test_shared_memory_has_no_name_and_is_let_go(has_memfd, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(Path.cwd()))
    if not has_memfd:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    gc.collect()
    process = psutil.Process()
    before = process.num_fds(), len(process.children()), set(Path("/dev/shm").glob("*"))
    with create_environment("odd_envs:Counting-v0", 2, num_workers=2) as batch:
        assert batch.step([0, 0]).observation.tolist() == [[1], [1]]
        assert len(process.children()) == before[1] + 2
        assert [*Path().iterdir()] == [] and set(Path("/dev/shm").glob("*")) <= before[2]
    del batch
    gc.collect()
    assert process.num_fds() == before[0]


def test_a_long_message_survives_signals():
    ours, theirs = map(channel.Channel, socket.socketpair())
    content = np.random.default_rng(0).bytes(20_000_000)
    sender = threading.Thread(target=theirs.send, args=(7, content))
    previous = signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
    try:
        sender.start()
        assert ours.receive() == (7, content)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
        ours.hang_up()
        sender.join()
        theirs.hang_up()


def test_bindings_and_classes_passed_by_reference_reach_workers_that_load_no_torch():
    text = """
        TrainerConfig.algorithm_ctor = @PPOAlgorithm
        PPOAlgorithm.optimizer = @Adam()
        create_environment.gym_env_wrappers = [@ClippedReward, @Bonus, @big/Bonus]
        Paying.reward = 7
        eval/Paying.reward = 9
        ClippedReward.max_reward = 8
        SMALL = 10
        Bonus.bonus = %SMALL
        big/Bonus.bonus = 100
    """
    make = functools.partial(create_environment, "odd_envs:Paying-v0", info_keys=["has_torch"])
    with configured(text):
        with make(2, num_workers=2) as batch:
            step = batch.step([0, 0])
            assert step.reward.tolist() == [117, 117]
            assert step.env_info["has_torch"].tolist() == [0, 0]
        with gin.config_scope("eval"), make(num_workers=1) as batch:
            assert batch.step([0]).reward.tolist() == [118]
        assert make().step([0]).env_info["has_torch"] == 1


def test_what_workers_use_is_part_of_the_operative_configuration():
    def operative(num_workers):
        text = """
            create_environment.gym_env_wrappers = [@used/Bonus]
            AMOUNT = 5
            used/Bonus.bonus = %AMOUNT
            unused/Bonus.bonus = 6
        """
        with configured(text), create_environment("odd_envs:Paying-v0", num_workers=num_workers):
            used = {key: set(values) for key, values in gin.config._OPERATIVE_CONFIG.items()}
            return used, list(map(str, gin_session.operative_defaults()))

    used, defaults = operative(1)
    assert used["used", "odd_envs.Bonus"] == {"bonus"} and "Paying.reward = 1" in defaults
    assert (used, defaults) == operative(0)


def test_a_module_beside_the_gin_file_reaches_workers():
    Path("project").mkdir()
    Path("project/beside_the_file.py").write_text(
        "import alf_like, gymnasium, odd_envs\n"
        "@alf_like.configurable\n"
        "class Generous(odd_envs.Bonus):\n"
        "    def __init__(self, env, amount=0):\n"
        "        super().__init__(env, amount)\n"
        "gymnasium.register('Beside-v0', lambda: odd_envs.Counting())\n"
    )
    Path("project/run.gin").write_text(
        "import beside_the_file\n"
        "create_environment.env_name = 'beside_the_file:Beside-v0'\n"
        "create_environment.gym_env_wrappers = [@mine/Generous]\n"
        "mine/Generous.amount = 6\n"
    )
    Path("random.py").write_text("raise SystemExit('the working folder hid a standard module')")
    with configured(files=["project/run.gin"]), create_environment(num_workers=1) as batch:
        assert batch.step([0]).reward.tolist() == [7]


def faulty(fault, size):
    """Arguments that make the last of `size` environments fail."""
    create_environment("odd_envs:Counting-v0", size, gym_env_wrappers=[envs := Collected()])
    return {"fault": fault, "culprit": envs[-1].np_random_seed}


@pytest.mark.parametrize(
    ("fault", "size", "cause"),
    [
        ("raises", 4, "failed: ValueError: the gripper fell off\n(.|\n)*odd_envs.py"),
        ("exits", 2, "exited with code 3"),
        ("is_killed", 1, "was killed by SIGKILL"),
        ("leaves_a_fork", 1, "exited with code 3"),
        ("sleeps", 2, "did not answer within 3 s.*step_timeout"),
    ],
)
def test_a_worker_that_fails_is_named_with_its_cause(fault, size, cause):
    settings = {"num_workers": size, "step_timeout": 3 if fault == "sleeps" else 30}
    with create_environment("odd_envs:Faulty-v0", size, faulty(fault, size), **settings) as batch:
        workers = [psutil.Process(worker.process.pid) for worker in batch._workers]
        for _ in range(49):
            batch.step([0] * size)
        start, name = time.monotonic(), rf"worker {size - 1} \(environment {size - 1}\)"
        try:
            with pytest.raises(TrainingError, match=f"{name} {cause}"):
                batch.step([0] * size)
        finally:
            Path("release").touch()
        assert time.monotonic() - start < 30
    assert all(map(is_gone, workers))


def test_a_worker_of_the_evaluation_is_called_so():
    with gin.config_scope("eval"):
        batch = create_environment("odd_envs:Counting-v0", 3, num_workers=1)
    with batch, pytest.raises(TrainingError, match=r"evaluation worker 0 \(environments 0 to 2\)"):
        batch._workers[0].process.kill()
        batch._workers[0].process.wait()
        batch.step([0, 0, 0])


def test_a_run_whose_worker_fails_exits_with_1_and_records_why():
    text = """
        create_environment.env_name = 'odd_envs:Faulty-v0'
        create_environment.env_kwargs = {'fault': 'exits'}
        create_environment.num_parallel_environments = 1
        create_environment.num_workers = 1
    """
    flags = runs.train_flags("run", text, algorithm_ctor="@ActorCriticAlgorithm", num_iterations=99)
    result = runs.command("train", *flags)
    cause = "worker 0 (environment 0) exited with code 3."
    assert result.returncode == 1 and cause in result.stderr and "Traceback" not in result.stderr
    assert (runs.status("run")["state"], runs.status("run")["error"]) == ("failed", cause)


def test_no_worker_outlives_a_killed_trainer_even_if_it_hangs_in_native_code():
    text = """
        create_environment.env_name = 'odd_envs:Faulty-v0'
        create_environment.env_kwargs = {'fault': 'hangs_in_native_code'}
        create_environment.num_parallel_environments = 2
        create_environment.num_workers = 2
    """
    flags = runs.train_flags("run", text, algorithm_ctor="@ActorCriticAlgorithm", num_iterations=99)
    with runs.started(flags, stderr=subprocess.DEVNULL) as trainer:
        runs.wait_until(lambda: len(list(Path().glob("hanging-*"))) == 2)
        workers = psutil.Process(trainer.pid).children()
        assert len(workers) == 2
        trainer.send_signal(signal.SIGKILL)
        runs.wait_until(lambda: all(map(is_gone, workers)), seconds=10)


def test_workers_outlive_the_thread_that_started_them():
    made = []
    thread = threading.Thread(
        target=lambda: made.append(create_environment("odd_envs:Counting-v0", num_workers=1))
    )
    thread.start()
    thread.join()
    with made[0] as batch:
        assert [batch.step([0]).observation.item() for _ in range(100)][:3] == [1, 2, 3]


def test_what_a_worker_refuses_is_bad_input_and_leaves_no_process():
    before = psutil.Process().children()
    with pytest.raises(ConfigError, match="observation space has a Text") as refusal:
        create_environment("odd_envs:Texting-v0", 2, num_workers=2)
    assert refusal.value.parameter == "create_environment.env_name"
    assert psutil.Process().children() == before


def test_what_cannot_be_sent_to_a_worker_is_refused():
    with pytest.raises(ConfigError, match=r"cannot be sent to a worker.*num_workers to 0"):
        create_environment("CartPole-v1", env_kwargs={"lock": threading.Lock()}, num_workers=1)
