"""The loops in C++ around graphs are shortcuts, which change no bit and hide no error."""

import os
import signal
import threading
from pathlib import Path
from unittest import mock

import gymnasium
import numpy as np
import pytest
import runs
import torch
from gymnasium.spaces import Box, Discrete
from suite import ALGORITHMS, assert_equal_trees, on_classic_control, train_with_hook

import alf_like
from alf_like import TrainingError
from alf_like._runtime import rollout
from alf_like._runtime.loops.gymnasium_unroll import GymnasiumUnroll
from alf_like._runtime.loops.iterations import IterationLoop
from alf_like.algorithms import DqnAlgorithm, PPOAlgorithm


def counting(monkeypatch, kind):
    """What each call of `run` has made."""
    counts, run = [], kind.run

    def counted(*arguments):
        result = run(*arguments)
        counts.append(result[0] if isinstance(result, tuple) else result)
        return result

    monkeypatch.setattr(kind, "run", counted)
    return counts


def assert_alike(one, other):
    for part in ("policy", "training"):
        assert_equal_trees(runs.saved(one, part), runs.saved(other, part))
    for folder in ("train", "eval"):
        curves = (runs.events(f"{root}/{folder}") for root in (one, other))
        ours, theirs = (
            {
                t: repr(c[t])
                for t in c
                if t.startswith(("loss", "Metrics", "values", "lr", "replay"))
            }
            for c in curves
        )
        assert ours == theirs
    folders = ([f.name for f in Path(root).glob("checkpoints/*")] for root in (one, other))
    assert sorted(next(folders)) == sorted(next(folders))


def off_policy(name):
    """The ring wraps around, and the schedules follow the steps and the iterations."""
    return f"""{on_classic_control(name)}
        create_environment.backend = 'tensor'
        TrainerConfig.priority_replay = False
        TrainerConfig.replay_buffer_length = 31
        TrainerConfig.data_transformer_ctor = @FrameStacker
        TrainerConfig.num_updates_per_train_iter = 3
        TrainerConfig.unused_bindings = 'warn'
    """


@pytest.mark.parametrize("name", ["dqn", pytest.param("td3", marks=pytest.mark.slow)])
def test_iterations_in_one_call_are_those_of_python(name, monkeypatch):
    settings = {"num_env_steps": 1501, "num_checkpoints": 3, "summary_interval": 50}
    settings |= {"compile": True, "evaluate": True, "num_eval_episodes": 1}
    counts = counting(monkeypatch, IterationLoop)
    run = runs.train("looped", off_policy(name), **settings)
    assert sum(counts) > 0.7 * run.iteration and max(counts) > 4
    monkeypatch.setattr(IterationLoop, "run", lambda *_: 0)
    runs.train("single", off_policy(name), **settings)
    assert_alike("looped", "single")


def test_a_callback_has_its_iterations_and_what_it_changes_is_followed(monkeypatch):
    seen, counts = [], counting(monkeypatch, IterationLoop)

    def spoil(trainer):
        trainer.algorithm.td_loss.gamma.source = float("nan")

    monkeypatch.setattr("suite.Hook.interval", 25, raising=False)
    actions = {"every": lambda trainer: seen.append(trainer.progress.iteration), 100: spoil}
    with pytest.raises(TrainingError, match="is nan, at update 301 in iteration 101"):
        train_with_hook("run", off_policy("dqn"), actions, num_iterations=200, compile=True)
    assert seen == [25, 50, 75, 100] and sum(counts) > 80


@alf_like.configurable
class AddingUp(DqnAlgorithm):
    def __init__(self, observation_spec, action_spec):
        super().__init__(observation_spec, action_spec)
        self.register_buffer("total", torch.zeros(()))

    def after_update(self):
        self.total += self.progress.iteration if hasattr(self, "progress") else 0


@pytest.mark.slow
def test_an_update_that_reads_the_counters_never_gets_old_ones():
    text = f"{off_policy('dqn')}TrainerConfig.algorithm_ctor = @AddingUp"
    actions = {"start": lambda t: setattr(t.algorithm, "progress", t.progress)}
    with mock.patch("suite.Hook.interval", 1000, create=True):
        train_with_hook("run", text, actions, num_iterations=400, compile="'auto'")
    assert "Compiling the update" in runs.log("run")
    assert runs.saved("run")["weights"]["total"] == 3 * sum(range(400))


def test_a_signal_is_answered_within_a_long_quiet_stretch(monkeypatch):
    counts = counting(monkeypatch, IterationLoop)
    timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGTERM))
    monkeypatch.setattr("suite.Hook.interval", 30, raising=False)

    def go_quiet(trainer):
        trainer._callbacks[0].interval = 10**9
        timer.start()

    settings = {"num_iterations": 10**9, "summary_interval": 10**9, "compile": True}
    with pytest.raises(SystemExit):
        train_with_hook("run", off_policy("dqn"), {30: go_quiet}, **settings)
    assert runs.status("run")["checkpoint_iteration"] >= sum(counts) > 30


def test_an_algorithm_with_its_own_iteration_keeps_it(monkeypatch):
    calls, usual = [], DqnAlgorithm.unroll
    monkeypatch.setattr(DqnAlgorithm, "unroll", lambda self: calls.append(1) or usual(self))
    runs.train("run", off_policy("dqn"), num_iterations=40, compile=True, initial_collect_steps=0)
    assert len(calls) == 40


class Wayward(gymnasium.Env):
    """It gives its results in many forms, and keeps the actions that it gets."""

    def __init__(self, is_discrete, fault=None):
        self.observation_space = Box(-9, 9, (2, 2), np.float64)
        self.action_space = Discrete(3, start=-1) if is_discrete else Box(1, 4, (2,), np.float64)
        self.fault, self.count, self.kept = fault, 0, [0.0, 0.0]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros((2, 2)), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.count, self.kept = self.count + 1, [self.kept[1], action]
        if self.count == 30 and self.fault:
            return self.fault()
        form = self.np_random.integers(14)
        seen = self.np_random.random((2, 2)) + np.mean(self.kept[0])
        seen = {0: seen.T, 1: seen.astype(np.float32), 2: seen.tolist()}.get(form, seen)
        reward = {3: 2, 4: np.float32(0.1), 5: np.array([0.3]), 6: True}.get(form, np.mean(action))
        info = {7: {"is_success": True}, 8: {"other": 1}, 9: None}.get(form, {})
        result = seen, reward, np.bool_(form == 10), int(form == 11) or False, info
        return list(result) if form == 12 else result


def train_on(env, root, *lines):
    text = "\n".join([ALGORITHMS["ppo"].small, *lines])
    settings = runs.bindings(text, num_iterations=12, compile=True, summary_interval=1)
    return alf_like.train(gin_params=settings, env=env, root_dir=root)


@pytest.mark.parametrize("is_discrete", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_gymnasium_unroll_in_one_call_is_that_of_python(is_discrete, monkeypatch):
    counts, line = (
        counting(monkeypatch, GymnasiumUnroll),
        "TrainerConfig.data_transformer_ctor = @FrameStacker",
    )
    train_on(lambda: Wayward(is_discrete), "looped", line)
    assert sum(counts) == 12 * 12 - 1
    monkeypatch.setattr(rollout, "is_suitable", lambda _: False)
    train_on(lambda: Wayward(is_discrete), "single", line)
    assert_alike("looped", "single")


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (lambda: 1 / 0, ZeroDivisionError, "division by zero"),
        (lambda: (np.zeros((2, 2)), 0.0, False, {}), TrainingError, "wrong number of values"),
        (lambda: (np.zeros((2, 2)), np.inf, False, False, {}), TrainingError, "reward inf"),
        (lambda: (np.full((2, 2), np.nan), 0.0, False, False, {}), TrainingError, "non-finite obs"),
        (lambda: (np.zeros((2, 1)), 0.0, False, False, {}), TrainingError, "does not fit"),
    ],
)
def test_a_gymnasium_unroll_raises_the_usual_errors(fault, error, message):
    with pytest.raises(error, match=message):
        train_on(lambda: Wayward(True, fault), "run")


SETTINGS = {"action": -1}


@alf_like.configurable
class Told(PPOAlgorithm):
    def rollout_step(self, time_step, state):
        step = super().rollout_step(time_step, state)
        return step._replace(output=step.output * 0 + SETTINGS["action"] + 1)


def test_what_an_environment_changes_in_mid_unroll_is_followed_at_once(monkeypatch):
    monkeypatch.setitem(SETTINGS, "action", -1)
    actions = []

    class Telling(Wayward):
        def step(self, action):
            actions.append(action)
            SETTINGS["action"] = 1 if len(actions) >= 40 else -1
            return np.zeros((2, 2)), 0.0, False, False, {}

    train_on(lambda: Telling(True), "run", "TrainerConfig.algorithm_ctor = @Told")
    assert actions == [-1] * 40 + [1] * (len(actions) - 40) and "eagerly" not in runs.log("run")
