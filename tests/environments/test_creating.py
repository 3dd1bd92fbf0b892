import functools
import sys

import gymnasium
import odd_envs
import pytest
import runs
from odd_envs import Collected

from alf_like import ConfigError, create_environment


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Cartpole-v1", "Did you mean 'CartPole-v1'"),
        ("Pendulum-v0", "Did you mean 'Pendulum-v1'"),
        ("Breakout-v5", "Did you mean 'ALE/Breakout-v5'"),
        ("Ant-v3", "Did you mean 'Ant-v5'"),
        ("odd_envs:Cownting-v0", "Did you mean 'Counting-v0'"),
        ("zzzz", "write 'my_module:MyEnv-v0'"),
        ("no_such_module:Env-v0", "there is no module 'no_such_module'"),
        ("./mine.py:Env-v0", "not the name of a module"),
    ],
)
def test_an_unknown_environment_is_refused_with_the_nearest_one(name, message):
    with pytest.raises(ConfigError, match=message):
        create_environment(name)


def test_ataris_older_ids_are_found_in_a_fresh_process():
    code = "from alf_like.environments import *; print(create_environment('Pong-v4').action_spec())"
    assert "6 choices" in runs.python("-c", code).stdout


def test_without_atari_an_id_that_may_be_a_game_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    with pytest.raises(ConfigError, match=r"unknown environment .* Atari game, .*\[atari\]"):
        create_environment("Unheard-v4")


def test_a_name_without_a_version_means_the_newest():
    create_environment("CartPole", gym_env_wrappers=[envs := Collected()])
    assert envs[0].spec.id == "CartPole-v1"


@pytest.mark.parametrize(
    ("name", "package", "extra"),
    [
        ("ALE/Breakout-v5", "ale_py", "atari"),
        ("Ant-v5", "mujoco", "mujoco"),
        ("LunarLander-v3", "Box2D", "box2d"),
    ],
)
def test_a_missing_extra_is_named_with_the_command_that_installs_it(
    name, package, extra, monkeypatch
):
    for module in [
        module for module in sys.modules if module.startswith(f"gymnasium.envs.{extra}")
    ]:
        monkeypatch.delitem(sys.modules, module)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ConfigError, match=rf'pip install .*"\.\[{extra}\]"'):
        create_environment(name)


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("odd_envs:Counting-v0", {"lenght": 3}, "unexpected keyword argument 'lenght'"),
        ("odd_envs:Paying-v0", {"rewrad": 3}, "unexpected keyword argument 'rewrad'"),
        ("odd_envs:Faulty-v0", {}, "missing 1 required positional argument: 'fault'"),
        ("FrozenLake-v1", {"map_name": "9x9"}, "KeyError: '9x9'"),
    ],
)
def test_arguments_that_the_environment_does_not_take_are_refused(name, arguments, cause):
    with pytest.raises(ConfigError, match=f"env_kwargs: .*{cause}"):
        create_environment(name, env_kwargs=arguments)


def test_a_fault_in_the_users_constructor_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr(odd_envs.Counting, "__init__", lambda self: int(None))
    with pytest.raises(TypeError, match=r"int\(\) argument"):
        create_environment("odd_envs:Counting-v0")


def test_wrappers_are_applied_in_order():
    doubled = functools.partial(gymnasium.wrappers.TransformReward, func=lambda reward: 2 * reward)
    wrappers = [functools.partial(odd_envs.Bonus, bonus=10), doubled]
    assert create_environment("CartPole-v1", gym_env_wrappers=wrappers).step([0]).reward == 22


@pytest.mark.parametrize(
    ("wrapper", "message"),
    [
        (lambda env: None, "returned None"),
        (gymnasium.wrappers.FrameStackObservation, "FrameStackObservation cannot .* 'stack_size'"),
        (gymnasium.wrappers.AtariPreprocessing, "missing: opencv-python"),
    ],
)
def test_a_wrapper_that_cannot_be_applied_is_refused(wrapper, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(ConfigError, match=message):
        create_environment("CartPole-v1", gym_env_wrappers=[wrapper])


def test_environments_are_closed_at_the_end_and_when_refused(monkeypatch):
    closed = []
    monkeypatch.setattr(odd_envs.Counting, "close", lambda self: closed.append(self))
    with create_environment("odd_envs:Counting-v0", 3):
        assert closed == []
    assert len(closed) == 3
    with pytest.raises(ConfigError):
        create_environment("odd_envs:Texting-v0")
    assert len(closed) == 4
