"""A run that is stopped and resumed ends with the state of an unbroken one, bit for bit."""

import pytest
from runs import slow_unless
from suite import (
    ALGORITHMS,
    assert_resumes_exactly,
    on_twin,
    with_memory_and_transformers,
)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_algorithm_resumes_exactly(name):
    assert_algorithm_resumes_exactly(name, False)


@pytest.mark.parametrize("name", slow_unless(ALGORITHMS, {"ppo", "rainbow", "sac"}.__contains__))
@pytest.mark.quick_cases(1)
def test_compiled_algorithm_resumes_exactly(name):
    assert_algorithm_resumes_exactly(name, True)


@pytest.mark.parametrize("name", slow_unless(ALGORITHMS, {"ppo"}.__contains__))
@pytest.mark.parametrize("compiles", [False, True])
def test_run_on_a_tensor_environment_resumes_exactly(name, compiles):
    assert_resumes_exactly(on_twin(name), compile=compiles)


def assert_algorithm_resumes_exactly(name, compiles):
    text = with_memory_and_transformers(name)
    assert_resumes_exactly(
        text, compile=compiles, evaluate=True, num_eval_episodes=2, eval_interval=8
    )


FAMILIES = {
    "workers": ("ppo", "CartPole-v1", "create_environment.num_workers = 2"),
    "mujoco": ("sac", "Ant-v5", ""),
    "box2d": ("dqn", "LunarLander-v3", ""),
    "box2d_walker": ("sac", "BipedalWalker-v3", ""),
    "atari": ("dqn", "ALE/Breakout-v5", "create_environment.env_kwargs = {'obs_type': 'ram'}"),
    "own": ("ppo", "toy_envs:Everything-v0", ""),
}


@pytest.mark.parametrize("family", slow_unless(FAMILIES, {"mujoco", "box2d", "own"}.__contains__))
def test_environment_resumes_exactly(family):
    name, env_name, more = FAMILIES[family]
    text = f"""{ALGORITHMS[name].small}
        create_environment.env_name = '{env_name}'
        create_environment.max_episode_steps = 17
        {more}
    """
    assert_resumes_exactly(text)
