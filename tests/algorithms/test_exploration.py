"""Ornstein-Uhlenbeck noise, and ALF's target entropy."""

import math

import pytest
import runs
import torch
from suite import (
    assert_equal_trees,
    assert_paths_agree,
    assert_resumes_exactly,
    on_classic_control,
    on_toy,
)

from alf_like import ConfigError, StepType, TensorSpec, TimeStep
from alf_like.algorithms import DdpgAlgorithm, Td3Algorithm, calc_default_target_entropy

OU = f"""{on_classic_control("ddpg")}
    DdpgAlgorithm.ou_stddev = 0.3
    DdpgAlgorithm.ou_damping = 0.2
"""


@pytest.mark.parametrize(
    ("kind", "arguments", "stddev", "damping"),
    [
        (DdpgAlgorithm, {"ou_stddev": 0.05, "ou_damping": 0.3}, 0.05, 0.3),
        (DdpgAlgorithm, {"ou_stddev": 0.05}, 0.05, 0.15),
        (Td3Algorithm, {"exploration_std": 0.02, "ou_damping": 0.5}, 0.02, 0.5),
    ],
)
def test_noise_follows_the_process_and_starts_afresh_with_each_episode(
    kind, arguments, stddev, damping
):
    algorithm = kind(TensorSpec((1,)), TensorSpec((2,), "float32", -1, 1), **arguments)
    state, noise = algorithm.initial_state(3), torch.zeros(3, 2)
    for number in range(9):
        is_first = (number + torch.arange(3)) % 4 == 0
        step_type = torch.where(is_first, StepType.FIRST, StepType.MID)
        step = TimeStep(step_type, None, None, torch.zeros(3, 1), None, None, {})
        torch.manual_seed(number)
        noise = (1 - damping) * noise * ~is_first[:, None] + stddev * torch.randn(3, 2)
        torch.manual_seed(number)
        with torch.no_grad():
            explored = algorithm.rollout_step(step, state).output
            torch.testing.assert_close(explored - algorithm.predict_step(step, state).output, noise)


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_noise_resumes_exactly(compiles):
    assert_resumes_exactly(OU, compile=compiles)
    assert "exploration_std has no effect: ou_stddev" in runs.log("unbroken")


@pytest.mark.parametrize("num_episodes", [1, pytest.param(5, marks=pytest.mark.slow)])
def test_an_evaluation_that_explores_leaves_the_noise_alone(num_episodes):
    runs.train("plain", OU, num_iterations=4)
    settings = {"evaluate": True, "eval_interval": 2, "num_eval_episodes": num_episodes}
    runs.train("run", OU, num_iterations=4, epsilon_greedy=0.5, **settings)
    assert_equal_trees(runs.saved("run"), runs.saved("plain"))


@pytest.mark.slow
def test_compiled_noise_matches_eager():
    assert_paths_agree(OU)


@pytest.mark.slow
def test_actors_in_other_processes_keep_noise_of_their_own():
    assert runs.train("run", OU, num_iterations=30, num_actors=2, compile=True).updates
    assert "eagerly" not in runs.log("run")


def test_target_entropy_is_that_of_the_distribution_that_min_prob_describes():
    box = TensorSpec((2, 3), "float32", -1, 1)
    narrow = torch.distributions.Uniform(0.0, 2 * 0.184).entropy().item()
    assert calc_default_target_entropy(box, 0.184) == pytest.approx(6 * narrow)
    peaked = torch.distributions.Categorical(torch.tensor([0.7, 0.1, 0.1, 0.1])).entropy().item()
    assert calc_default_target_entropy(TensorSpec.discrete([4, 1]), 0.3) == pytest.approx(peaked)
    assert calc_default_target_entropy(TensorSpec.discrete(4), 1) == pytest.approx(math.log(3))


def test_sac_takes_its_target_entropy_from_a_function_on_the_scale_of_its_own_actions():
    text = f"""{on_toy("sac", "Cue")}import alf_like.algorithms
        SacAlgorithm.target_entropy = @calc_default_target_entropy
        calc_default_target_entropy.min_prob = 0.25"""
    runs.train("run", text, num_iterations=1)
    ((_, value),) = runs.events("run/train")["values/target_entropy"]
    assert value == pytest.approx(math.log(2 * 0.25))


@pytest.mark.parametrize(
    ("value", "message"),
    [("@calc_default_target_entropy()", "without parentheses"), ("@ConstantScheduler", r"\(\)")],
)
def test_a_target_entropy_with_the_wrong_parentheses_is_refused(value, message):
    text = (
        f"{on_toy('sac', 'Cue')}import alf_like.algorithms\nSacAlgorithm.target_entropy = {value}"
    )
    with pytest.raises(ConfigError, match=message):
        runs.train("run", text, num_iterations=1)
