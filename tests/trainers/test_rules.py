"""Schedulers that follow a metric, and scheduled values that reach environments."""

import numpy as np
import pytest
import runs
from suite import ALGORITHMS, assert_resumes_exactly, on_classic_control, train_with_hook

import alf_like
from alf_like import ConfigError
from alf_like.trainers import _interrupts, _live

SAC = f"""{on_classic_control("sac")}
    create_environment.max_episode_steps = 3
    TrainerConfig.summary_interval = 1
"""
AVERAGE = """SacAlgorithm.temperature = @RunningAverageScheduler()
    RunningAverageScheduler.metric = 'Metrics/AverageReturn'
    RunningAverageScheduler.initial_value = 0.5
    RunningAverageScheduler.rate = 0.25
    RunningAverageScheduler.scale = -0.01
    RunningAverageScheduler.offset = 0.125
"""
LEADER = """SacAlgorithm.temperature = @FollowLeaderScheduler()
    FollowLeaderScheduler.metric = 'train/Metrics/AverageReturn'
    FollowLeaderScheduler.initial_value = 0.5
    FollowLeaderScheduler.window = 3
    FollowLeaderScheduler.scale = -0.01
"""
NOISE = """RewardNoise.std = @noise/FollowLeaderScheduler()
noise/FollowLeaderScheduler.metric = 'values/temperature'
noise/FollowLeaderScheduler.initial_value = 0
noise/FollowLeaderScheduler.window = 1
noise/FollowLeaderScheduler.scale = 2
"""
DIAL = f"""{ALGORITHMS["dqn"].small}
    create_environment.env_name = 'toy_envs:Dial-v0'
    TrainerConfig.env_attributes = {{'dial': @dial/LinearScheduler()}}
    dial/LinearScheduler.progress_type = 'iterations'
    dial/LinearScheduler.schedule = [(0, 1), (100, 101)]
    TrainerConfig.initial_collect_steps = 0
    TrainerConfig.unroll_length = 20
    TrainerConfig.mini_batch_size = 4
    TrainerConfig.summary_interval = 1
"""


def curve(tag, root="run"):
    return np.array([float(value) for _, value in runs.events(f"{root}/train")[tag]])


@pytest.fixture
def at_once(monkeypatch):
    monkeypatch.setattr(_live, "_SETTLE_SECONDS", 0)
    monkeypatch.setattr(_interrupts, "_TICK_SECONDS", 0)


def test_temperature_follows_the_running_average_of_a_metric():
    runs.train("run", SAC + AVERAGE, num_iterations=12, compile=True)
    returns = curve("Metrics/AverageReturn")
    averages = [
        0.75**n * returns[0] + sum(0.25 * 0.75 ** (n - k) * returns[k] for k in range(1, n + 1))
        for n in range(12)
    ]
    expected = 0.125 - 0.01 * np.array(averages)
    assert np.ptp(expected) > 1e-3
    assert curve("values/temperature") == pytest.approx([0.5, *expected[:-1]], rel=1e-5)
    assert alf_like.load_policy("run").algorithm.tuned_values()["temperature"] == pytest.approx(
        expected[-1], rel=1e-5
    )


def test_temperature_follows_the_last_values_of_a_leader():
    runs.train("run", SAC + LEADER, num_iterations=12)
    returns = curve("Metrics/AverageReturn")
    expected = [-0.01 * returns[max(0, n - 3) : n].mean() for n in range(1, 12)]
    assert curve("values/temperature") == pytest.approx([0.5, *expected], rel=1e-5)


def test_a_follower_keeps_to_the_range_of_its_parameter():
    text = f"""{SAC}{LEADER}FollowLeaderScheduler.scale = 1
        OneStepTDLoss.gamma = @gamma/FollowLeaderScheduler()
        gamma/FollowLeaderScheduler.metric = 'Metrics/AverageEpisodeLength'"""
    runs.train("run", text, num_iterations=3)
    assert curve("values/temperature").tolist() == [0.5, 0, 0]
    assert curve("values/gamma").tolist() == [0.5, 1, 1]


def test_reward_noise_is_switched_live_to_scale_with_the_tuned_temperature(at_once):
    def edit(text):
        return lambda trainer: (trainer.root_dir / "live.gin").write_text(text)

    text = f"{SAC}TrainerConfig.data_transformer_ctor = @RewardNoise"
    train_with_hook(
        "run", text, {3: edit(NOISE), 8: edit("RewardNoise.std = 0")}, num_iterations=10
    )
    noise, temperature = curve("values/reward_noise"), curve("values/temperature")
    assert np.ptp(temperature[4:8]) > 0
    assert noise == pytest.approx([0] * 4 + [*2 * temperature[4:8]] + [0] * 2)


@pytest.mark.parametrize("rule", [AVERAGE, LEADER], ids=["average", "leader"])
def test_what_a_rule_has_seen_is_resumed(rule):
    assert_resumes_exactly(SAC + rule, summary_interval=7)


@pytest.mark.parametrize("metric", ["eval/Metrics/AverageReturn", "loss/critic", "values/q"])
def test_only_what_is_in_the_state_tree_can_be_followed(metric):
    text = f"{SAC}{LEADER}FollowLeaderScheduler.metric = '{metric}'"
    with pytest.raises(ConfigError, match=r"no training metric.*Metrics/AverageReturn"):
        runs.train("run", text, num_iterations=1, evaluate=True)


@pytest.mark.parametrize("workers", [0, 1])
def test_scheduled_value_reaches_training_environments_and_not_evaluation(workers):
    text = f"{DIAL}create_environment.num_workers = {workers}"
    run = runs.train("run", text, num_iterations=4, evaluate=True, num_eval_episodes=1)
    assert curve("values/dial").tolist() == curve("Metrics/AverageReturn").tolist() == [1, 2, 3, 4]
    assert run.eval["Metrics/AverageReturn"] == 0


def test_value_for_environments_is_changed_live_and_resumed(at_once):
    line = "TrainerConfig.env_attributes = {'dial': 9}"
    edit = {2: lambda trainer: (trainer.root_dir / "live.gin").write_text(line)}
    train_with_hook("run", DIAL, edit, num_iterations=4)
    assert curve("Metrics/AverageReturn").tolist() == [1, 2, 9, 9]
    assert_resumes_exactly(DIAL)


@pytest.mark.parametrize("workers", [0, 1])
def test_attribute_that_the_environment_lacks_is_refused(workers):
    text = f"{DIAL.replace('{', '''{'dail': 1, ''')}create_environment.num_workers = {workers}"
    with pytest.raises(ConfigError, match=r"'dail', which is no attribute.*Did you mean 'dial'"):
        runs.train("run", text, num_iterations=1)


def test_a_callback_can_assign_a_source():
    def assign(trainer):
        trainer.algorithm.loss.td_lambda.source = 0.25

    settings = {"num_iterations": 2, "summary_interval": 1, "evaluate": False, "compile": False}
    alf_like.train("ac_cart_pole", root_dir="run", callbacks=[assign], **settings)
    assert runs.events("run/train")["values/td_lambda"][-1][1] == 0.25
    assert "changes" in runs.log("run") and "on_start" in runs.log("run")
