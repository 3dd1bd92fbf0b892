"""What the same command, or a changed one, does to a folder that holds a run."""

import signal
from pathlib import Path

import gymnasium
import pytest
import runs
import torch
import toy_envs
from suite import on_classic_control, on_toy, train_with_hook

import alf_like
from alf_like import ConfigError

DQN = on_classic_control("dqn") + "Adam.lr = 1e-3\n"


def stop_at(iteration, text=DQN, root="run", **settings):
    stop = {iteration: lambda _: signal.raise_signal(signal.SIGTERM)}
    with pytest.raises(SystemExit):
        train_with_hook(root, text, stop, **{"num_iterations": 20} | settings)


def resume(text=DQN, root="run", **settings):
    return train_with_hook(root, text, {}, **{"num_iterations": 20} | settings)


def contents(root="run"):
    files = (path for path in Path(root).rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in files}


def test_new_learning_rate_wins_and_the_moments_are_kept():
    stop_at(10)
    resume(f"{DQN}Adam.lr = 1e-5")
    assert "Adam.lr: 0.001 -> 1e-05" in runs.log("run")
    train = runs.events("run/train")
    assert [value for _, value in train["lr/q"]] == pytest.approx([1e-3, 1e-5])
    assert b"Adam.lr: 0.001 -> 1e-05" in train["changes"][0][1].item()
    assert runs.saved("run", "training")["shared"]["learner"]["optimizers"]["q"]["count"] == 20
    assert "Adam.lr = 1e-05" in Path("run/configured.gin").read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            "TrainerConfig.random_seed = 1",
            "another experiment.*new --root_dir.*random_seed: 0 -> 1",
        ),
        ("TrainerConfig.algorithm_ctor = @PPOAlgorithm", "another experiment"),
        ("create_environment.env_name = 'Acrobot-v1'", "another experiment"),
        ("QNetwork.fc_layer_params = (32,)", r"QNetwork.fc_layer_params: \[16\] -> \[32\]"),
        ("QNetwork.activation = @torch.tanh", "QNetwork.activation"),
        ("create_environment.num_parallel_environments = 3", "num_parallel_environments: 2 -> 3"),
        (
            "DqnAlgorithm.q_optimizer = @SGD()\nTrainerConfig.unused_bindings = 'warn'",
            "q_optimizer",
        ),
        ("Adam.lr = -1", "at least 0"),
    ],
)
def test_change_that_cannot_apply_is_refused_and_touches_nothing(change, message):
    stop_at(3)
    before = contents()
    with pytest.raises(ConfigError, match=f"(?s){message}"):
        resume(DQN + change)
    assert contents() == before


def test_finished_run_exits_at_once_refuses_changes_and_takes_a_larger_budget():
    first = resume()
    before = contents()
    assert resume() == first == alf_like.train(root_dir="run")
    assert resume(DQN + "OneStepTDLoss.gamma = 0.99", num_iterations="2e1") == first
    with pytest.raises(ConfigError, match="has finished"):
        resume(DQN + "Adam.lr = 0.5")
    assert contents() == before
    longer = resume(num_iterations=30)
    assert longer.weights_sha256 == resume(root="straight", num_iterations=30).weights_sha256


def test_root_dir_alone_resumes_with_the_stored_configuration_and_seed():
    stop_at(4, random_seed=None)
    seed = alf_like._storage.record.RunRecord.read(Path("run")).seed
    stop_at(8, random_seed=None)
    run = alf_like.train(root_dir="run")
    assert run.weights_sha256 == resume(root="straight", random_seed=seed).weights_sha256


def test_larger_budget_logs_the_values_that_jump():
    text = on_classic_control("dqn")
    resume(text, num_iterations=10)
    resume(text, num_iterations=20)
    assert "lr/q jumps from 0.001 to 0.0055" in runs.log("run")
    assert "epsilon jumps" not in runs.log("run")


def test_tuned_temperature_goes_on_from_its_saved_value():
    text, settings = on_classic_control("sac"), {"summary_interval": 1}
    stop_at(10, text, **settings)
    resume(text, **settings)
    resume(text, "straight", **settings)
    resumed, straight = (
        runs.events(f"{r}/train")["values/temperature"] for r in ("run", "straight")
    )
    assert resumed == straight
    assert resumed[0][1] != resumed[10][1] != resumed[-1][1]


@pytest.mark.parametrize("by_updates", [False, True])
def test_curves_never_double_back_on_either_axis(by_updates):
    class Killed(BaseException):
        pass

    def kill(_trainer):
        raise Killed

    settings = {"num_iterations": 200, "num_checkpoints": 2, "summary_interval": 10}
    settings |= {"update_counter_every_mini_batch": by_updates, "evaluate": True}
    settings |= {"eval_interval": 30, "num_eval_episodes": 1}
    for iteration in (50, 150, 170):
        with pytest.raises(Killed):
            train_with_hook("run", DQN, {iteration: kill}, **settings)
    resume(**settings)
    resume(root="straight", **settings)
    for folder in ("train", "train/env_steps", "eval", "eval/env_steps"):
        resumed, straight = (runs.events(f"{root}/{folder}") for root in ("run", "straight"))
        tags = [tag for tag in straight if tag.startswith(("Metrics", "loss"))]
        assert tags and all(resumed[tag] == straight[tag] for tag in tags)
    assert [step for step, _ in runs.events("run/train")["loss"]] == [1, *range(10, 201, 10)]


def test_without_saved_replay_the_run_collects_again_and_says_that_it_is_not_exact():
    text = DQN + "ReplayBuffer.enable_checkpoint = False"
    stop_at(10, text)
    assert not Path("run/replay").exists()
    steps = runs.status("run")["env_steps"]
    assert resume(text).env_steps >= steps + 20 + 30
    status = runs.status("run")
    assert status["exact_resume"] is False
    assert "replay buffer starts empty" in status["inexact_resumes"][0]["reasons"][0]
    assert "not exact" in runs.log("run")


def test_environment_that_cannot_be_restored_leaves_no_false_transition(monkeypatch):
    from alf_like.environments._saving import resumable

    def fail(env, state):
        raise resumable.CannotRestore("it is a test")

    def check_transitions(trainer):
        buffer = trainer._parts.buffer
        windows = buffer.gather(buffer.window_starts())
        counter = windows.observation[..., 1]
        assert (counter[1] == counter[0] + 1)[windows.valid[0]].all()
        assert torch.all(windows.discount[1][counter[1] < 100] == 1)
        assert (counter[1] == 0).sum() == 2  # Each environment began one new episode.

    text = on_toy("dqn", "Cue", delay=99)
    stop_at(5, text)
    monkeypatch.setattr(resumable, "restore_saved", fail)
    train_with_hook("run", text, {"end": check_transitions}, num_iterations=20)
    assert runs.status("run")["exact_resume"] is False
    assert "environment 1 starts a new episode: it is a test" in runs.log("run")


def test_global_streams_that_users_code_draws_from_are_restored():
    import random

    import numpy as np

    def train(root, stop):
        def draw(trainer):
            draws[root].append((random.random(), np.random.rand(), torch.rand(()).item()))
            if trainer.progress.iteration == stop:
                signal.raise_signal(signal.SIGTERM)

        train_with_hook(root, DQN, {"every": draw}, num_iterations=6, evaluate=True)

    draws = {"broken": [], "straight": []}
    with pytest.raises(SystemExit):
        train("broken", stop=3)
    train("broken", stop=None)
    train("straight", stop=None)
    assert draws["broken"] == draws["straight"] and len(set(draws["broken"])) == 6


@pytest.mark.parametrize("length", [12, 200])
def test_replay_buffer_can_change_its_length(length):
    def check(trainer):
        buffer = trainer._parts.buffer
        assert buffer.size == 2 * min(length, 30)
        counter = buffer.sample(500).observation[..., 1]
        assert (counter[1] == counter[0] + 1).all()

    text = on_toy("dqn", "Cue", delay=999)
    stop_at(19, text, replay_buffer_length=30)
    train_with_hook("run", text, {"start": check}, num_iterations=20, replay_buffer_length=length)


@alf_like.configurable
def episode_length(value=5):
    return value


gymnasium.register("Configured-v0", lambda: toy_envs.Constant(True, episode_length()))


@pytest.mark.parametrize(
    "change", ["episode_length.value = 7", "SacAlgorithm.initial_log_alpha = 1"]
)
def test_change_that_the_checkpoint_would_overwrite_is_refused(change):
    text = on_classic_control("sac") + "create_environment.env_name = 'Configured-v0'\n"
    stop_at(2, text)
    with pytest.raises(ConfigError, match=f"(?s)cannot take.*{change.partition(' ')[0]}"):
        resume(text + change)
