"""Collection in a process of its own, and on a real local Ray."""

import contextlib
import importlib.util
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
import runs
from ranks import assert_all_end, on_rank, on_ranks, save_on
from suite import ALGORITHMS, on_classic_control, on_toy, terminate, train_with_hook

import alf_like
from alf_like import ConfigError, StepType, TrainingError, nest
from alf_like._config import gin_session
from alf_like._config.python import configuration_of
from alf_like._distributed.actors.messages import Weights, WeightStore
from alf_like._distributed.actors.sources import user_sources
from alf_like._process.pickling import Pickled, is_for_acting

needs_ray = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is an extra")
COUNTING = f"""{ALGORITHMS["dqn"].small}
    import odd_envs
    create_environment.env_name = 'odd_envs:Counting-v0'
    create_environment.env_kwargs = {{'length': 1000}}
    TrainerConfig.data_transformer_ctor = @FrameStacker
    Adam.lr = 1e-3
    TrainerConfig.unused_bindings = 'warn'
    TrainerConfig.publish_interval = 3
"""


def stored_steps(trainer):
    buffer = trainer._parts.buffer
    return nest.map_structure(lambda x: x[: buffer.count + 1].copy(), buffer._table.arrays)


def assert_no_false_transition(steps, num_cuts):
    """The observation counts an episode's steps, and no episode gets to its true end."""
    count, kind = steps.time_step.observation[..., 0], steps.time_step.step_type
    goes_on = kind[:-1] != StepType.LAST
    assert (count[1:] == np.where(goes_on, count[:-1] + 1, 0)).all()
    assert ((kind[1:] == StepType.FIRST) == ~goes_on).all()
    assert (steps.time_step.discount == 1).all()
    assert (~goes_on).sum(0).tolist() == num_cuts


def test_asynchronous_run_learns_at_the_configured_ratio_with_a_bounded_lag():
    text = on_toy("dqn", "Cue", offset=100.0) + "TrainerConfig.summary_interval = 1"
    settings = {"data_transformer_ctor": "@ObservationNormalizer", "publish_interval": 4}
    settings |= {"num_iterations": 150, "num_updates_per_train_iter": 2}
    run = runs.train("run", text, async_unroll=True, **settings)
    alone = runs.train("alone", text, **settings)
    assert (run.updates, run.env_steps, run.episodes) == (300, alone.env_steps, alone.episodes)
    events = runs.events("run/train")
    lags = [float(lag) for _, lag in events["async/policy_lag"]]
    assert len(lags) == 150 and 8 <= max(lags) < 3 * 4 * 2  # Two orders, and the one in hand.
    # The actor has followed the weights, the normaliser and the schedule of epsilon.
    assert np.mean([value for _, value in events["Metrics/AverageReturn"][-50:]]) > 0.7


@pytest.mark.parametrize("name", ["impala", pytest.param("ppo", marks=pytest.mark.slow)])
def test_vtrace_learns_from_an_asynchronous_actor(name):
    text = on_toy(name, "Cue") + "PPOAlgorithm.loss_class = @VtraceLoss" * (name == "ppo")
    runs.train("run", text, async_unroll=True, num_iterations=100, summary_interval=1)
    events = runs.events("run/train")
    assert max(value for _, value in events["values/vtrace_log_ratio"]) > 0.05
    assert np.mean([value for _, value in events["Metrics/AverageReturn"][-10:]]) > 0.9


def test_a_killed_collector_and_changes_of_mode_lose_nothing_and_join_no_episodes():
    found = {}

    def kill_the_collector(trainer):
        trainer._parts.stage.collector.source._child.process.kill()

    def train(count, **hooks_and_settings):
        hooks = {10: kill_the_collector, "end": lambda t: found.update(steps=stored_steps(t))}
        return train_with_hook("run", COUNTING, hooks, num_iterations=count, **hooks_and_settings)

    train(5)
    assert train(30, async_unroll=True).updates == 30
    assert "Replacing a process: the collector was killed by SIGKILL" in runs.log("run")
    assert "not exact: it collects asynchronously" in runs.log("run")
    run = train(35, async_unroll=False)
    assert_no_false_transition(found["steps"], [3, 3])
    assert run.env_steps == 2 * (len(found["steps"].action) - 1 - 3)


@pytest.mark.slow
def test_ranks_whose_collectors_hang_still_stop_and_a_short_time_limit_still_advances():
    def hang(trainer):
        os.kill(trainer._parts.stage.collector.source._child.process.pid, signal.SIGSTOP)
        signal.signal(signal.SIGALRM, lambda *_: terminate(None))
        signal.setitimer(signal.ITIMER_REAL, 1)

    def work(_):
        train_with_hook("run", COUNTING, {1: on_rank(1, hang)}, async_unroll=True)

    assert [exit.code for exit in on_ranks(2, work, raises=True)] == [143, 143]
    saved = runs.status("run")["checkpoint_iteration"]
    run = train_with_hook("run", COUNTING, {}, async_unroll=True, max_wall_time=0.01)
    assert run.iteration > saved > 0


def test_an_error_in_the_collector_ends_the_run_with_its_cause():
    text = f"""{ALGORITHMS["dqn"].small}
        create_environment.env_name = 'odd_envs:Faulty-v0'
        create_environment.env_kwargs = {{'fault': 'raises'}}
        create_environment.num_workers = 1"""
    with pytest.raises(TrainingError, match=r"(?s)the collector failed.*the gripper fell off"):
        runs.train("run", text, async_unroll=True, num_iterations=100)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("ppo", {"async_unroll": True}, "PPOAlgorithm takes them for those of its present policy"),
        ("a2c", {"num_actors": 2}, "with TrainerConfig.num_actors, steps are collected by older"),
        ("dqn", {"num_actors": 3}, "3 actors cannot share 2 environment"),
        ("dqn", {"ray_address": "'auto'"}, "needs TrainerConfig.num_actors"),
        ("dqn", {"async_unroll": True, "unroll_with_grad": True}, "from another process"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(name, settings, message):
    with pytest.raises(ConfigError, match=message):
        runs.train("run", on_classic_control(name), **settings)
    assert not Path("run").exists()


def test_a_callback_that_cannot_be_pickled_stays_behind():
    lock = threading.Lock()
    with gin_session.activated(configuration_of({"TrainerConfig.callbacks": [lambda _: lock]})):
        Pickled.of(None, wanted=is_for_acting)
        with pytest.raises(TypeError, match="lock"):
            Pickled.of(None)


def test_the_store_keeps_five_versions_and_gives_the_newest():
    store = WeightStore()
    for version in range(8):
        store.publish(Weights(version, 0, b""))
    assert [w.version for w in store._kept] == [3, 4, 5, 6, 7] and store.newest().version == 7


def test_only_the_users_own_modules_are_sent(monkeypatch):
    Path("lab/parts").mkdir(parents=True)
    for name in ("lab/__init__.py", "lab/parts/arm.py", "lab/data.bin", "unused.py"):
        Path(name).write_text("")
    monkeypatch.syspath_prepend(".")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setitem(sys.modules, "lab", importlib.import_module("lab"))
    assert user_sources([os.getcwd()]).keys() == {"lab/__init__.py", "lab/parts/arm.py"}


def actor_pids(count):
    def found():
        pids = sorted(re.findall(r"Ray actor (\d) collects \(pid (\d+)", runs.log("run")))
        return len(pids) >= count and [int(pid) for _, pid in pids]

    return runs.wait_until(found)


@needs_ray
def test_local_ray_stays_on_loopback_replaces_an_actor_and_dies_with_the_trainer():
    text = COUNTING + "create_environment.env_kwargs = {'length': 1_000_000}\n"
    with runs.started(runs.train_flags("run", text, num_actors=2)) as process:
        os.kill(actor_pids(2)[1], signal.SIGKILL)
        actor_pids(3)
        save_on(process.pid)
        others = psutil.Process(process.pid).children(recursive=True)
        links = []
        for other in others:
            with contextlib.suppress(psutil.NoSuchProcess):
                links += other.net_connections()
        process.kill()
        assert_all_end(others)
    addresses = {end.ip for link in links for end in (link.laddr, link.raddr) if end}
    assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}
    assert "Replacing actor 1, which has died" in runs.log("run")

    found, saved = {}, runs.status("run")["checkpoint_iteration"]
    hooks = {"start": lambda trainer: found.update(steps=stored_steps(trainer))}
    assert train_with_hook("run", text, hooks, num_iterations=saved + 1).updates == saved + 1
    assert_no_false_transition(found["steps"], [0, 1])
    assert (found["steps"].time_step.env_id == [0, 1]).all()


@needs_ray
def test_ppo_with_vtrace_goes_on_while_an_actor_hangs_and_stacks_each_columns_own_frames():
    text = f"""{COUNTING}{ALGORITHMS["ppo"].small}
        PPOAlgorithm.loss_class = @VtraceLoss
        TrainerConfig.initial_collect_steps = 0
        TrainerConfig.num_updates_per_train_iter = 1
        create_environment.env_kwargs = {{'length': 1_000_000}}"""
    stopped, batches = [], []

    def watch(trainer):
        buffer = trainer._parts.buffer
        rows = np.arange(buffer.count - 12 - 3, buffer.count) % buffer._capacity
        batches.append(nest.map_structure(lambda x: x[rows], buffer._table.arrays.time_step))
        pids = re.findall(r"Ray actor \d collects \(pid (\d+)", runs.log("run"))
        if len(pids) == 2 and not stopped:
            stopped.extend([psutil.Process(int(pids[1])), len(batches)])
            stopped[0].suspend()
        if stopped and len(batches) == stopped[1] + 40:
            stopped[0].resume()
            terminate(trainer)

    with pytest.raises(SystemExit):
        train_with_hook("run", text, {"every": watch}, num_actors=2, num_iterations=10**6)
    assert len(set(batches[-1].env_id.flat)) == 2 and "Replacing" not in runs.log("run")
    assert (np.diff(batches[-1].observation[..., 0], axis=0) == 1).all()


CLUSTER = """
import sys
from alf_like._distributed import ray_setup
with ray_setup.started(None, 2) as ray:
    print(ray.get_runtime_context().gcs_address, flush=True)
    sys.stdin.read()
"""
WAGES = """
import gymnasium, numpy as np
import alf_like

@alf_like.configurable
class Wages(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)

    def __init__(self, wage=1):
        self.wage = wage

    def reset(self, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.wage * int(action), False, False, {}

gymnasium.register("Wages-v0", "wages:Wages")
"""


@needs_ray
@pytest.mark.slow
def test_actors_on_a_cluster_get_the_modules_the_bindings_and_each_its_epsilon():
    Path("home").mkdir()
    Path("home/wages.py").write_text(WAGES)
    Path("home/job.gin").write_text("import wages")
    text = f"""{ALGORITHMS["dqn"].small}
        create_environment.env_name = 'Wages-v0'
        Wages.wage = 7
        OneStepTDLoss.gamma = 0
        DqnAlgorithm.epsilon_spread = 7
        epsilon/LinearScheduler.schedule = [(0, 0.5), (1, 0.5)]"""
    found = {}

    def at_the_end(trainer):
        found["steps"] = stored_steps(trainer)

    def take_the_module_away(_):  # As if the actors were on other machines.
        Path("home/wages.py").unlink()

    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with runs.started([], [sys.executable, "-c", CLUSTER], **options) as cluster:
        address = runs.wait_until(lambda: re.match(r"127\S+", cluster.stdout.readline()))[0]
        with pytest.MonkeyPatch.context() as patch:
            # The cluster has made a token in its own home.
            home = psutil.Process(cluster.pid).children()[0].environ()["HOME"]
            patch.setenv("RAY_AUTH_MODE", "token")
            patch.setenv("RAY_AUTH_TOKEN_PATH", f"{home}/.ray/auth_token")
            settings = {"num_actors": 2, "ray_address": repr(address), "num_iterations": 400}
            hooks = {"start": take_the_module_away, "end": at_the_end}
            train_with_hook("run", text, hooks, gin_file="home/job.gin", **settings)
        assert cluster.poll() is None
        cluster.communicate(timeout=30)
    rewards = found["steps"].time_step.reward[-500:]
    assert set(rewards.flat) == {0, 7}
    assert (rewards == 0).mean(0).tolist() == pytest.approx([0.5 / 2, 0.5**8 / 2], abs=0.07)


@needs_ray
def test_an_address_at_which_nothing_answers_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"'127.0.0.1:{unused.getsockname()[1]}'"
        with pytest.raises(alf_like.TrainingError, match="no Ray cluster answers at 127"):
            runs.train("run", COUNTING, num_actors=1, ray_address=address)
