"""Cloning, IQL and TD3+BC in the shared suites, and on data whose answers have a closed form."""

import numpy as np
import pytest
import recorded
import runs
import torch
from suite import OFFLINE, assert_paths_agree, assert_resumes_exactly, on_forks

import alf_like
from alf_like import Experience, TensorSpec, TimeStep
from alf_like.algorithms import Td3BcAlgorithm
from alf_like.data import Episode, save_demonstrations


def with_memory_and_transformers(name):
    return f"""{on_forks(name)}{OFFLINE[name].memory(4)}
        TrainerConfig.data_transformer_ctor = [@FrameStacker, @ObservationNormalizer]
        TrainerConfig.mini_batch_length = 3
    """


@pytest.mark.parametrize("name", OFFLINE)
def test_only_a_critic_stitches_two_episodes_into_the_best_path(name):
    text = on_forks(name) + "TrainerConfig.eval_interval = 1000"
    run = runs.train("run", text, num_iterations=300, evaluate=True)
    assert run.eval["Metrics/AverageReturn"] == pytest.approx(
        0.3 if name.endswith("bc") and name != "td3_bc" else 1
    )


def test_cloning_learns_the_shares_of_the_recorded_actions():
    policy = runs.train("run", on_forks("discrete_bc"), num_iterations=300).policy()
    chances = policy.algorithm.actor(torch.eye(4)[[0, 2]])[0].logits.softmax(-1)
    assert chances[:, 1].tolist() == pytest.approx([4 / 10, 3 / 7], abs=0.04)


@pytest.mark.parametrize("expectile", [0.5, 0.9])
def test_iql_learns_the_expectile_of_the_recorded_actions(expectile):
    text = f"""{on_forks("discrete_iql")}IqlAlgorithm.expectile = {expectile}
        TrainerConfig.priority_replay = False"""
    policy = runs.train("run", text, num_iterations=300, mini_batch_size=1024).policy()
    expected = 3 * expectile / (3 * expectile + 4 * (1 - expectile))
    assert policy.value(recorded.JUNCTION) == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("name", ["discrete_iql", "td3_bc"])
@pytest.mark.parametrize(("terminated", "value"), [(False, 2), (True, 1)])
def test_a_recorded_time_limit_bootstraps_and_an_ending_does_not(name, terminated, value):
    actions = [[1.0], [3.0]] if OFFLINE[name].continuous else [0, 1]
    episodes = [Episode([recorded.START] * 2, [action], [1], terminated) for action in actions]
    save_demonstrations("steps.npz", episodes)
    text = f"{on_forks(name)}{OFFLINE[name].gamma} = 0.5"
    policy = runs.train("run", text, offline_data="'steps.npz'", num_iterations=200).policy()
    assert policy.value(recorded.START) == pytest.approx(value, abs=0.15)


def test_td3_bc_weighs_the_normalised_value_against_the_distance_from_the_data():
    algorithm = Td3BcAlgorithm(TensorSpec((1,)), TensorSpec((2,), "float32", -1, 1), alpha=3)
    valid, q = torch.tensor([[True, True, False]]), torch.tensor([[-2.0, 6.0, 1000.0]])
    now = Experience(TimeStep(*[None] * 7), torch.zeros(1, 3, 2), (), (), valid)
    loss = algorithm.actor_loss(torch.tensor([1.0, 0.0]).expand(1, 3, 2), q, now)
    assert loss[0, :2].tolist() == pytest.approx([0.5 + 3 * 2 / 4, 0.5 - 3 * 6 / 4])


@pytest.mark.parametrize("name", ["discrete_bc", "discrete_iql"])
def test_no_illegal_action_is_learned(name):
    seen = [{"step": t, "action_mask": np.int8(np.arange(4) % 2 == t % 2)} for t in range(5)]
    save_demonstrations("steps.npz", [Episode(seen, [2, 1, 0, 3], [1] * 4, True)])
    text = f"{on_forks(name, False)}create_environment.env_name = 'toy_envs:Masked-v0'"
    run = runs.train("run", text, offline_data="'steps.npz'", num_iterations=20, evaluate=True)
    assert run.eval["Metrics/AverageReturn"] == 4


@pytest.mark.parametrize("name", runs.slow_unless(OFFLINE, {"discrete_iql"}.__contains__))
def test_compiled_graph_matches_eager_code(name):
    assert_paths_agree(with_memory_and_transformers(name))


@pytest.mark.parametrize("name", OFFLINE)
def test_a_run_resumes_exactly(name):
    settings = {"evaluate": True, "num_eval_episodes": 2, "eval_interval": 8}
    assert_resumes_exactly(with_memory_and_transformers(name), **settings)


@pytest.mark.parametrize("name", runs.slow_unless(OFFLINE, {"discrete_iql"}.__contains__))
def test_a_compiled_run_resumes_exactly(name):
    assert_resumes_exactly(with_memory_and_transformers(name), compile=True)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("td3_bc", "TrainerConfig.offline_data = @discrete_forks", "Use IqlAlgorithm"),
        ("discrete_iql", "QNetwork.noisy_std = 0.1", "give plain values"),
    ],
)
def test_what_a_method_cannot_learn_is_refused(name, text, message):
    with pytest.raises(alf_like.ConfigError, match=message):
        runs.train("run", on_forks(name, False) + text, num_iterations=1)
