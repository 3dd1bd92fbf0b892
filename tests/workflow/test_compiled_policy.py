"""Evaluation and loaded policies are compiled, and act as eager ones do."""

import gymnasium
import numpy as np
import pytest
import runs
import torch
from suite import ALGORITHMS, on_classic_control, with_memory_and_transformers

import alf_like


def actions_of(policy, name, count=80):
    env = gymnasium.make("Pendulum-v1" if ALGORITHMS[name].continuous else "CartPole-v1")
    env.observation_space.seed(0)
    policy.reset()
    return np.array([policy.act(env.observation_space.sample().clip(-1, 1)) for _ in range(count)])


@pytest.mark.parametrize("name", runs.slow_unless(ALGORITHMS, {"sac", "muzero"}.__contains__))
def test_a_loaded_policy_compiles_and_follows_new_weights(name):
    runs.train("run", with_memory_and_transformers(name), num_iterations=3)
    eager, compiled = (alf_like.load_policy("run", compile=each) for each in (False, "auto"))
    for _ in range(2):
        expected = actions_of(eager, name)
        assert actions_of(compiled, name) == pytest.approx(expected, abs=1e-4)
        for ours, theirs in zip(eager.algorithm.parameters(), compiled.algorithm.parameters()):
            theirs.data.copy_(ours.data.neg_())
    assert compiled._acting.is_compiled and not eager._acting.is_compiled


def test_a_policy_acts_in_and_out_of_inference_mode():
    runs.train("run", on_classic_control("dqn"), num_iterations=3)
    policy = alf_like.load_policy("run", compile="auto")
    with torch.inference_mode():
        inside = actions_of(policy, "dqn")
        assert (actions_of(alf_like.load_policy("run", compile="auto"), "dqn") == inside).all()
    assert (actions_of(policy, "dqn") == inside).all() and policy._acting.is_compiled


def test_compiled_evaluation_gives_the_results_of_eager_code():
    text = f"{on_classic_control('ppo')}eval/create_environment.max_episode_steps = 200"
    settings = {"num_iterations": 6, "evaluate": True, "eval_interval": 2, "epsilon_greedy": 0.3}
    for compiles in (False, True):
        runs.train(f"run_{compiles}", text, compile=compiles, **settings)
    eager, compiled = (runs.events(f"run_{c}/eval")["Metrics/AverageReturn"] for c in (False, True))
    assert eager == compiled and len({float(value) for _, value in eager}) > 1
    assert "Compiling evaluation" in runs.log("run_True") and "eagerly" not in runs.log("run_True")
