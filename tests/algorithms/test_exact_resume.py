"""A run that is stopped and resumed ends with the state of an unbroken one, bit for bit."""

import os
import signal

import pytest
import runs
from suite import ALGORITHMS, assert_equal_trees, on_classic_control, train_with_hook


class Killed(BaseException):
    """Ends a run without a last save, as SIGKILL does."""


def terminate(_trainer):
    os.kill(os.getpid(), signal.SIGTERM)


def kill(_trainer):
    raise Killed


def assert_resumes_exactly(text, **settings):
    settings = {"num_iterations": 24, "num_checkpoints": 4} | settings
    unbroken = train_with_hook("unbroken", text, {}, **settings)
    with pytest.raises(SystemExit):
        train_with_hook("broken", text, {5: terminate}, **settings)
    with pytest.raises(Killed):
        train_with_hook("broken", text, {15: kill}, **settings)
    assert runs.status("broken")["checkpoint_iteration"] < 15
    resumed = train_with_hook("broken", text, {}, **settings)
    assert runs.status("broken")["exact_resume"], runs.log("broken")
    assert resumed.weights_sha256 == unbroken.weights_sha256
    for part in ("policy", "training"):
        assert_equal_trees(runs.saved("broken", part), runs.saved("unbroken", part))


@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
def test_algorithm_resumes_exactly(name, compiles):
    network = "QNetwork" if name == "dqn" else "ActorDistributionNetwork"
    text = f"""{on_classic_control(name)}
        TrainerConfig.data_transformer_ctor = [@FrameStacker, @ObservationNormalizer]
        {network}.lstm_hidden_size = 4
        {"" if name == "a2c" else "TrainerConfig.replay_buffer_length = 25"}
    """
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


@pytest.mark.parametrize("family", FAMILIES)
def test_environment_resumes_exactly(family):
    name, env_name, more = FAMILIES[family]
    text = f"""{ALGORITHMS[name].small}
        create_environment.env_name = '{env_name}'
        create_environment.max_episode_steps = 17
        {more}
    """
    assert_resumes_exactly(text)
