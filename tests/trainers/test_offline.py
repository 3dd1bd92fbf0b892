"""Runs on `offline_data`: their spaces, their counters, their refusals, and going online."""

import gc
import tracemalloc
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import recorded
import runs
from suite import ALGORITHMS, assert_resumes_exactly, on_forks, train_with_hook

import alf_like
from alf_like import ConfigError
from alf_like._process import memory
from alf_like._runtime.recorded import buffer
from alf_like.algorithms import BcAlgorithm, IqlAlgorithm
from alf_like.data import Episode, save_demonstrations
from alf_like.workflow._report.runs import read_runs

ONLINE = """TrainerConfig.phases = [@offline/Phase()]
    offline/Phase.num_updates = 12
    TrainerConfig.initial_collect_steps = 4
    TrainerConfig.replay_buffer_length = 50
"""


def clone(episodes, **settings):
    save_demonstrations("steps.npz", episodes)
    settings = {"num_iterations": 1, "root_dir": "run", "random_seed": 0} | settings
    return alf_like.train(algorithm=BcAlgorithm, offline_data="steps.npz", **settings)


def test_only_evaluation_steps_the_environment_and_curves_count_updates(monkeypatch):
    steps, step = [], recorded.Fork.step
    monkeypatch.setattr(recorded.Fork, "step", lambda *given: steps.append(1) or step(*given))
    text = on_forks("discrete_iql") + "TrainerConfig.num_updates_per_train_iter = 3"
    assert runs.train("quiet", text, num_iterations=4).updates == 12 and not steps
    flags = runs.train_flags("run", text, num_iterations=4, evaluate=True, eval_interval=2)
    assert "Finished after 12 updates, with an evaluation return" in runs.call("train", *flags)
    assert [step for step, _ in runs.events("run/eval")["Metrics/AverageReturn"]] == [6, 12]
    (run,), _ = read_runs(["run"])
    assert run.step_name == "updates" and "Fork-v0" in run.task and "discrete_forks" in run.task
    assert run.curves["eval/Metrics/AverageReturn"].steps.tolist() == [6, 12]
    runs.call("report", "--root_dir=run", "--output=report.html")
    assert "13 episodes of 20 steps" in runs.check([], runs.bindings(text, num_iterations=4), "new")


def test_without_an_environment_a_policy_acts_on_the_scale_of_its_data():
    policy = clone(
        [Episode([[0.0], [1.0], [1.0]], [[-7.0, 2], [5.0, 2]], [0, 0], True)], num_iterations=60
    ).policy()
    actions = np.array([policy.act(np.float32([seen])) for seen in (0, 1)])
    assert actions == pytest.approx(np.array([[-7, 2], [5, 2]]), abs=0.7)
    assert "nothing is evaluated" in runs.log("run")
    assert "trained without an environment" in runs.call("play", "--root_dir=run", code=2)
    assert "policy" in runs.call("export", "--root_dir=run", "--output=policy.pt2")


@pytest.mark.parametrize("actions", ["discrete", "multi_discrete", "multi_binary", "matrix"])
def test_every_kind_of_space_follows_from_the_data(actions):
    env = gymnasium.make("toy_envs:Everything-v0", actions=actions)
    env.observation_space.seed(0), env.action_space.seed(0)
    seen = [env.observation_space.sample() for _ in range(41)]
    policy = clone(
        [Episode(seen, [env.action_space.sample() for _ in range(40)], [0] * 40, False)]
    ).policy()
    action = np.asarray(policy.act(seen[0]), env.action_space.dtype)
    assert env.action_space.contains(action)


def test_data_that_does_not_fit_is_refused_by_field_episode_and_step():
    episodes = recorded.discrete_forks() * 100
    episodes[1234] = Episode([recorded.START] * 3, [1, 2], [0, 0], True)
    with pytest.raises(ConfigError, match=r"steps.npz, episode 1234: 'actions' has 2 at step 1"):
        clone(episodes, env="Fork-v0")
    with pytest.raises(ConfigError, match=r"'observations' has steps of shape \(4,\)"):
        clone(episodes, env="Acrobot-v1")
    assert not Path("run").exists()


def test_the_steps_are_held_once():
    episodes = [Episode(np.ones((101, 500), np.float32), [0, 1] * 50, [0] * 100, True)] * 50
    held = []

    def note(trainer):
        gc.collect()
        held.append(tracemalloc.get_traced_memory()[0])

    tracemalloc.start()
    try:
        clone(episodes, callbacks=[note])
    finally:
        tracemalloc.stop()
    assert 1 < held[0] / (50 * 101 * 500 * 4) < 1.5


def test_normalisers_know_the_data_from_the_first_update():
    text = on_forks("bc") + "TrainerConfig.data_transformer_ctor = @ObservationNormalizer"
    runs.train("run", text, num_iterations=1)
    seen = np.concatenate([episode.observations for episode in recorded.continuous_forks()])
    assert runs.saved("run")["transformers"]["links.0.moments.0.shift"] == pytest.approx(
        seen.mean(0)
    )


def test_other_data_makes_a_resume_inexact():
    clone(recorded.discrete_forks())
    clone(recorded.discrete_forks()[1:], num_iterations=2)
    assert "TrainerConfig.offline_data are not those that it was saved with" in runs.log("run")


def test_an_online_algorithm_trains_offline_and_its_collection_settings_are_idle():
    text = f"""import recorded
        {ALGORITHMS["dqn"].small}
        TrainerConfig.offline_data = @discrete_forks
        create_environment.env_name = 'Fork-v0'"""
    run = runs.train("run", text, num_iterations=150, evaluate=True, eval_interval=1000)
    assert run.eval["Metrics/AverageReturn"] == 1 and "the run is offline" in runs.log("run")


class Collects(IqlAlgorithm):
    def train_iter(self):
        self.observe_for_replay(self.unroll())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ALGORITHMS["ppo"].small, "takes every step for one of its present policy"),
        (ALGORITHMS["muzero"].small, "which recorded episodes lack"),
        ("TrainerConfig.num_iterations = None\nTrainerConfig.num_env_steps = 9", "never end it"),
        ("TrainerConfig.demonstrations = @discrete_forks", "Add them to the list"),
        ("TrainerConfig.offline_data = []", "would imitate itself"),
        (ONLINE, "would imitate itself"),
        (
            f"{ONLINE}{ALGORITHMS['dqn'].small}TrainerConfig.offline_data = []",
            "has num_updates, so it needs TrainerConfig.offline_data",
        ),
    ],
    ids=range(7),
)
def test_what_cannot_train_offline_is_refused(text, message):
    with pytest.raises(ConfigError, match=message):
        runs.train("run", f"{on_forks('discrete_bc')}TrainerConfig.num_iterations = 1\n{text}")
    assert not Path("run").exists()


def test_a_train_iter_that_collects_is_refused():
    with pytest.raises(ConfigError, match=r"Where self\.is_offline"):
        alf_like.train(algorithm=Collects, offline_data=recorded.discrete_forks, root_dir="run")


def test_a_phase_takes_the_agent_online_without_random_actions():
    text, seen = f"{on_forks('discrete_iql')}{ONLINE}offline/Phase.num_updates = 250", {}

    def note(trainer):
        seen[trainer.progress.iteration] = trainer.algorithm.is_offline, trainer.progress.env_steps

    settings = {"num_env_steps": 40, "evaluate": True, "eval_interval": 1000}
    run = train_with_hook("run", text, {"every": note}, **settings)
    assert seen[250] == (True, 0) and not seen[251][0] and run.env_steps == 40
    assert runs.events("run/eval")["Metrics/AverageReturn"][0] == (250, 1)
    assert runs.events("run/train")["Metrics/AverageReturn"][-1][1] > 0.8


def test_a_run_resumes_exactly_in_its_offline_phase_and_after_it():
    text = on_forks("discrete_iql") + ONLINE
    assert_resumes_exactly(text, data_transformer_ctor="@ObservationNormalizer")


def test_initial_weights_take_td3_bc_on_to_td3_and_warn_of_other_bounds():
    online = f"""{ALGORITHMS["td3"].small}
        TrainerConfig.initial_weights = @InitialWeights()
        InitialWeights.root_dir = 'offline'
        create_environment.env_name = 'Fork-v0'
        create_environment.env_kwargs = {{'continuous': True}}
        Adam.lr = 0"""
    for root, has_environment in (("same", True), ("other", False)):
        first = runs.train(f"{root}_offline", on_forks("td3_bc", has_environment), num_iterations=4)
        text = online.replace("'offline'", f"'{root}_offline'")
        second = runs.train(root, text, num_iterations=1, unused_bindings="'warn'")
        actions = [run.policy().act(recorded.START) for run in (first, second)]
        assert (actions[0] == actions[1]) == has_environment
        assert ("will act differently" in runs.log(root)) != has_environment


def test_an_intrinsic_reward_observes_each_recorded_transition_once(monkeypatch):
    monkeypatch.setattr(buffer, "_BYTES_AT_A_TIME", 200)
    text = on_forks("iql") + "IqlAlgorithm.intrinsic_reward_ctor = @RND"
    run = runs.train("run", text, num_iterations=1, data_transformer_ctor="@FrameStacker")
    assert run.policy().algorithm.intrinsic_reward.count == 20


def test_seeds_and_probes_say_what_they_lack():
    flags = [
        f"--gin_param={line.strip()}"
        for line in on_forks("bc", False).strip().splitlines()
        if line.strip()
    ]
    assert "learned from rewards" in runs.call("probe", *flags, code=2)
    flags += ["--gin_param=TrainerConfig.num_iterations = 1", "--seeds=2", "--root_dir=seeds"]
    assert "no score to compare" in runs.call("train", *flags, code=2)


def test_steps_that_exceed_free_memory_are_refused(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda: 10)
    with pytest.raises(ConfigError, match=r"33 time steps of discrete_forks\(\) would take"):
        runs.train("run", on_forks("discrete_bc"), num_iterations=1)
