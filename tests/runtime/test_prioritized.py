"""What priorities and demonstrations do to the batches that an algorithm gets."""

import os
from pathlib import Path

import numpy as np
import pytest
import runs
import torch
from suite import (
    ALGORITHMS,
    assert_equal_trees,
    assert_paths_agree,
    assert_resumes_exactly,
    on_toy,
    train_with_hook,
    with_memory_and_transformers,
)
from torch import nn

import alf_like
from alf_like import AlgStep, ConfigError, LossInfo, TrainingError
from alf_like._runtime.losses import WindowReduction
from alf_like._runtime.prioritized import window_priority
from alf_like.data import Episode, save_demonstrations
from alf_like.optimizers import SGD

both_paths = pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])


@alf_like.configurable
class MeanReward(alf_like.OffPolicyAlgorithm):
    """Fits one number to the rewards. By default, each is its own priority."""

    def __init__(self, observation_spec, action_spec, priority="reward", lr=0.02):
        super().__init__(observation_spec, action_spec)
        self.mean, self.priority = nn.Parameter(torch.zeros(())), priority
        self.add_optimizer(SGD(lr))

    def rollout_step(self, time_step, state):
        return AlgStep((time_step.env_id == 0).long())

    def train_step(self, batch):
        reward = batch.reward[1:]
        priority = reward if self.priority == "reward" else self.priority
        if isinstance(priority, float):
            priority = torch.full_like(reward, priority)
        loss = (reward - self.mean).square()
        return LossInfo(loss, extra={"reward": reward}, priority=priority)


# Of four environments, one pays 4 and three pay 1.
MEAN = """TrainerConfig.algorithm_ctor = @MeanReward
    create_environment.env_name = 'toy_envs:Wage-v0'
    create_environment.num_parallel_environments = 4
    TrainerConfig.unroll_length = 3
    TrainerConfig.num_updates_per_train_iter = 100
    TrainerConfig.mini_batch_size = 200
"""


def last(tag):
    return float(runs.events("run/train")[tag][-1][1])


def fitted():
    return runs.saved("run")["weights"]["mean"].item()


@both_paths
@pytest.mark.parametrize(("alpha", "beta"), [(1, 0), (1, 1), (0.5, 0)])
def test_priorities_tilt_the_batch_and_importance_weights_undo_it(alpha, beta, compiles):
    settings = {"priority_replay_alpha": alpha, "priority_replay_beta": beta}
    runs.train("run", MEAN, num_iterations=4, priority_replay=True, compile=compiles, **settings)

    def mean_when_tilted_by(power):
        return (4 * 4**power + 3) / (4**power + 3)

    assert last("values/reward") == pytest.approx(mean_when_tilted_by(alpha), abs=0.02)
    assert fitted() == pytest.approx(mean_when_tilted_by(alpha * (1 - beta)), abs=0.02)
    assert last("values/priority_replay_beta") == beta


def test_fillers_are_drawn_once_and_never_again():
    settings = {"priority_replay": True, "debug_summaries": True}
    text = f"{MEAN}create_environment.max_episode_steps = 1"
    runs.train("run", text, num_iterations=2, **settings)
    assert last("batch/valid_share") == pytest.approx(0.5, abs=0.005)  # One step of the two.


def test_a_window_mixes_the_highest_and_the_mean_priority_of_its_valid_steps():
    valid = torch.tensor([[0, 0], [1, 1], [1, 0], [1, 1], [0, 0]]).bool()
    priority = torch.tensor([[1.0, 2.0], [2.0, torch.nan], [6.0, 4.0]])
    reduction = WindowReduction(LossInfo(priority, priority=priority), valid, 1, 3)
    assert window_priority(reduction, 0.9).tolist() == pytest.approx([5.7, 3.9])


@both_paths
@pytest.mark.parametrize("priority", [-1.0, "1e999"])
def test_a_priority_that_is_no_chance_fails_the_run(priority, compiles):
    text = f"{MEAN}MeanReward.priority = {priority}"
    with pytest.raises(TrainingError, match=r"LossInfo\.priority"):
        runs.train("run", text, num_iterations=1, priority_replay=True, compile=compiles)


def wages(reward, length=3, width=1):
    observations = np.ones((length + 1, width))
    return Episode(observations, np.zeros(length), np.full(length, reward), terminated=False)


@pytest.fixture
def shown():
    save_demonstrations("shown.npz", [wages(10.0), wages(30.0)])
    return f"{MEAN}TrainerConfig.demonstrations = 'shown.npz'\n"


@both_paths
def test_a_quarter_of_the_windows_are_demonstrations_with_a_loss_apart(shown, compiles):
    text = f"{shown}MeanReward.lr = 0\nMeanReward.priority = 1.0"
    runs.train("run", text, num_iterations=2, compile=compiles)
    assert last("values/reward") == pytest.approx(0.25 * 20 + 0.75 * 1.75, abs=0.25)
    assert last("loss/online") == pytest.approx((16 + 3) / 4, abs=0.1)
    assert last("loss/demonstration") == pytest.approx((100 + 900) / 2, abs=20)


def test_demonstrations_alone_are_drawn_by_priority_with_no_wait_for_replay(shown):
    settings = {"replay_buffer_length": 0, "initial_collect_steps": 10**9}
    run = runs.train("run", shown, num_iterations=2, priority_replay_alpha=1, **settings)
    assert (run.updates, last("replay/size")) == (200, 0)
    assert last("values/reward") == pytest.approx((100 + 900) / 40, abs=0.1)
    assert "loss/online" not in runs.events("run/train")


def test_ratio_follows_a_schedule_and_live_changes(shown):
    def edit(trainer):
        Path("run/live.gin").write_text("TrainerConfig.demonstration_ratio = 0")
        runs.wait_until(lambda: trainer._answer_requests(True) or "Changed at" in runs.log("run"))

    text = f"""{shown}TrainerConfig.demonstration_ratio = @StepScheduler()
        StepScheduler.progress_type = 'iterations'
        StepScheduler.schedule = [(1, 1.0), (2, 0.5)]"""
    train_with_hook("run", text, {2: edit}, num_iterations=3, summary_interval=1)
    events = runs.events("run/train")
    steps = [[step for step, _ in events[f"loss/{name}"]] for name in ("demonstration", "online")]
    assert steps == [[1, 2], [2, 3]]


def r2d3():
    random = np.random.default_rng(0)
    episodes = [
        Episode(random.normal(size=(n + 1, 4)), random.integers(2, size=n), np.ones(n), n < 9)
        for n in (1, 7, 9)
    ]
    save_demonstrations("shown.npz", episodes)
    return f"{with_memory_and_transformers('r2d2')}TrainerConfig.demonstrations = 'shown.npz'"


def test_r2d3_compiled_matches_eager():
    assert_paths_agree(r2d3())


@both_paths
@pytest.mark.quick_cases(1)
def test_r2d3_resumes_exactly(compiles):
    assert_resumes_exactly(r2d3(), compile=compiles)


def test_other_demonstrations_make_a_resume_inexact_and_a_policy_needs_none(shown):
    runs.train("run", shown, num_iterations=1)
    save_demonstrations("shown.npz", [wages(5.0, length=9)])
    runs.train("run", shown, num_iterations=2)
    assert not runs.status("run")["exact_resume"]
    assert "TrainerConfig.demonstrations are not those" in runs.log("run")
    os.remove("shown.npz")
    before = runs.saved("run", "training")
    with pytest.raises(ConfigError, match=r"there is no file shown\.npz"):
        runs.train("run", shown, num_iterations=3)
    assert_equal_trees(runs.saved("run", "training"), before)
    assert alf_like.load_policy("run").act(np.ones(1, np.float32)) == 1


@pytest.mark.parametrize(("first", "second"), [(False, True), (True, False)])
@pytest.mark.parametrize("has_demonstrations", [False, True])
def test_priorities_can_be_switched_on_resume(first, second, has_demonstrations, shown):
    text = f"{shown}TrainerConfig.demonstration_ratio = 0\n" if has_demonstrations else MEAN
    runs.train("run", text, num_iterations=2, priority_replay=first)
    text += "TrainerConfig.replay_buffer_length = 8"
    runs.train("run", text, num_iterations=3, priority_replay=second)
    tilt = 4**0.6 if second else 1
    assert last("values/reward") == pytest.approx((4 * tilt + 3) / (tilt + 3), abs=0.05)


def test_a_normalizer_counts_the_demonstrated_steps():
    save_demonstrations("far.npz", [Episode(np.full((300, 1), 101.0), *np.zeros((2, 299)), True)])
    text = f"""{MEAN}TrainerConfig.demonstrations = 'far.npz'
        TrainerConfig.data_transformer_ctor = [@FrameStacker, @ObservationNormalizer]"""
    runs.train("run", text, num_iterations=1)
    mean = runs.saved("run")["transformers"]["links.1.moments.0.mean"]
    assert mean.flatten().tolist() == pytest.approx([1 + 100 * 300 / 312] * 4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{MEAN}MeanReward.priority = None\nTrainerConfig.priority_replay = True", "LossInfo.pri"),
        (f"{MEAN}TrainerConfig.replay_buffer_length = 0", "nothing to train on"),
        (f"{MEAN}TrainerConfig.demonstrations = 'wide.npz'", "wide.npz: 'observations' .* shape"),
        (on_toy("ppo", "Constant") + "TrainerConfig.priority_replay = True", "takes each once"),
        (
            on_toy("rainbow", "Constant")
            + "TrainerConfig.priority_replay = False\n"
            + "TrainerConfig.whole_replay_buffer_training = True",
            "drop the last ones untrained",
        ),
        (
            f"""{ALGORITHMS["ppo"].small}create_environment.env_name = 'toy_envs:Wage-v0'
            TrainerConfig.whole_replay_buffer_training = False
            TrainerConfig.demonstrations = 'shown.npz'""",
            "which recorded episodes lack",
        ),
    ],
    ids=["no_priority", "no_buffer", "wrong_shape", "whole_buffer", "clearing", "rollout_info"],
)
def test_what_cannot_work_is_refused(text, message, shown):
    save_demonstrations("wide.npz", [wages(1.0, width=2)])
    with pytest.raises(ConfigError, match=message):
        runs.train("run", text, num_iterations=2)
