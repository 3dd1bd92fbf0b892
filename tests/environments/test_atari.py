import functools
import sys

import ale_py  # noqa: F401
import cv2
import gymnasium
import numpy as np
import pytest
from batches import advance, as_bits

from alf_like import ConfigError, create_environment
from alf_like._config import gin_session
from alf_like._config.reader import read_configuration
from alf_like.environments.atari import AtariPreprocessing

EVERY_FRAME = {"frameskip": 1}


def preprocessed(name, arguments, wrappers=(AtariPreprocessing,), **settings):
    return create_environment(name, env_kwargs=arguments, gym_env_wrappers=wrappers, **settings)


@pytest.mark.parametrize(
    ("name", "arguments"), [("ALE/Pong-v5", EVERY_FRAME), ("PongNoFrameskip-v4", {})]
)
def test_a_step_is_four_frames_shown_as_one_small_grey_picture(name, arguments):
    with preprocessed(name, arguments, info_keys=["episode_frame_number"]) as batch:
        first, second = batch.current_time_step(), batch.step([0])
    assert second.observation.shape == (1, 84, 84) and second.observation.numpy().dtype == np.uint8
    start, later = (step.env_info["episode_frame_number"].item() for step in (first, second))
    assert 1 <= start <= 30 and later == start + 4


def test_rewards_are_not_clipped_and_a_lost_life_ends_nothing():
    with preprocessed("ALE/MsPacman-v5", EVERY_FRAME, info_keys=["lives"]) as batch:
        steps = advance(batch, 260, 0)
    assert max(step.reward.item() for step in steps) >= 10
    assert [steps[i].env_info["lives"].item() for i in (0, -1)] == [3, 2]
    assert not any(step.is_last() for step in steps)


def test_a_time_limit_shows_the_last_screen():
    env = gymnasium.make("PongNoFrameskip-v4", max_episode_steps=122)
    env = AtariPreprocessing(env, noop_max=0)
    env.reset(seed=0)
    *_, before, last = (env.step(0) for _ in range(31))
    screen = cv2.resize(env.ale.getScreenGrayscale(), (84, 84), interpolation=cv2.INTER_AREA)
    assert last[3] and np.array_equal(last[0], screen) and not np.array_equal(last[0], before[0])


def test_workers_get_the_wrappers_bindings():
    bindings = [
        "create_environment.env_name = 'PongNoFrameskip-v4'",
        "create_environment.gym_env_wrappers = [@AtariPreprocessing]",
        "AtariPreprocessing.screen_size = 42",
    ]
    with (
        gin_session.activated(read_configuration([], bindings)),
        create_environment() as here,
        create_environment(num_workers=1) as there,
    ):
        assert there.observation_spec().shape == (42, 42)
        assert as_bits(advance(here, 30, 0)) == as_bits(advance(there, 30, 0))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("CartPole-v1", {}, "CartPole-v1 is not one"),
        ("ALE/Pong-v5", {}, "frameskip of 4 too. Put 'frameskip': 1"),
        ("PongNoFrameskip-v4", {"obs_type": "ram"}, "its RAM. Remove 'obs_type'"),
        ("PongNoFrameskip-v4", {"sound_obs": True}, "its sound. Remove 'sound_obs'"),
        ("PongNoFrameskip-v4", {"continuous": True}, "noop_max = 0"),
        ("ALE/Backgammon-v5", EVERY_FRAME, "noop_max = 0"),
    ],
)
def test_an_environment_that_it_cannot_serve_is_refused(name, arguments, message):
    with pytest.raises(ConfigError, match=message):
        preprocessed(name, arguments)


def test_a_wrapper_whose_observations_would_be_ignored_is_refused():
    resize = functools.partial(gymnasium.wrappers.ResizeObservation, shape=(64, 64))
    with pytest.raises(ConfigError, match="Put it first"):
        preprocessed("PongNoFrameskip-v4", {}, [resize, AtariPreprocessing])


@pytest.mark.parametrize("package", ["ale_py", "cv2"])
def test_a_missing_package_names_the_extra(package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ConfigError, match=r'pip install .*"\.\[atari\]"'):
        preprocessed("PongNoFrameskip-v4", {})
