import functools
import sys

import gymnasium
import numpy as np
import pytest
from batches import advance, as_bits

from alf_like import ConfigError, create_environment

BREAKOUT = "MinAtar/Breakout-v1"
# The channels, and the actions of version 1.
GAMES = {
    "Asterix": (4, 5),
    "Breakout": (4, 3),
    "Freeway": (7, 3),
    "Seaquest": (10, 6),
    "SpaceInvaders": (6, 4),
}


@pytest.mark.parametrize("game", GAMES)
@pytest.mark.parametrize("version", [0, 1])
def test_every_game_shows_planes_of_booleans(game, version):
    channels, num_actions = GAMES[game]
    with create_environment(f"MinAtar/{game}-v{version}") as batch:
        assert batch.action_spec().maximum + 1 == (num_actions if version else 6)
        observation = advance(batch, 20, 0)[-1].observation.numpy()
    assert observation.shape == (1, 10, 10, channels) and observation.dtype == bool
    assert observation.any()


@pytest.mark.parametrize("game", GAMES)
def test_a_seeded_episode_does_not_depend_on_the_one_before(game):
    sticky = {"sticky_action_prob": 0.9}
    make = functools.partial(create_environment, f"MinAtar/{game}-v1", 4, sticky)
    with make() as fresh, make(seed=1) as used:
        advance(used, 250, 1)
        assert as_bits([fresh.reset(range(4))]) == as_bits([used.reset(range(4))])
        assert as_bits(advance(fresh, 120, 0)) == as_bits(advance(used, 120, 0))


def test_the_seed_reaches_a_wrapper_that_draws_from_the_environments_generator():
    wrapper = functools.partial(gymnasium.wrappers.StickyAction, repeat_action_probability=0.5)
    make = functools.partial(create_environment, BREAKOUT, gym_env_wrappers=[wrapper])
    assert as_bits(advance(make(), 100, 0)) == as_bits(advance(make(), 100, 0))


def test_a_worker_gives_the_same_time_steps_and_continues_from_a_save():
    with (
        create_environment(BREAKOUT, 2) as here,
        create_environment(BREAKOUT, 2, num_workers=1) as there,
    ):
        assert as_bits(advance(here, 43, 0)) == as_bits(advance(there, 43, 0))
        states = there._save()
        advance(there, 20, 1)
        assert there._restore(states) == []
        assert as_bits(advance(here, 60, 2)) == as_bits(advance(there, 60, 2))


def test_the_window_shows_the_game_as_a_picture_of_bytes(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    import pygame

    with create_environment(BREAKOUT, render_mode="rgb_array") as batch:
        occupied, frame = batch.step([0]).observation[0].any(-1), batch._render()
    assert frame.shape == (400, 400, 3) and frame.dtype == np.uint8
    assert np.array_equal(frame[::40, ::40].any(-1), occupied)
    with create_environment(BREAKOUT, render_mode="human") as batch:
        batch.step([0])
        shown = pygame.surfarray.array3d(pygame.display.get_surface())
    assert np.array_equal(shown.swapaxes(0, 1), frame)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("Minatar/breakout-v1", {}, f"Did you mean '{BREAKOUT}'"),
        (BREAKOUT, {"sticky_action_prob": 10}, "must be from 0 to 1, not 10"),
        (BREAKOUT, {"ramping": False}, "unexpected keyword argument 'ramping'"),
    ],
)
def test_a_wrong_name_or_argument_is_refused(name, arguments, message):
    with pytest.raises(ConfigError, match=message):
        create_environment(name, env_kwargs=arguments)


def test_a_missing_extra_is_named_with_the_command_that_installs_it(monkeypatch):
    for module in ("minatar.gym", "alf_like.environments._minatar"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    monkeypatch.setitem(sys.modules, "minatar", None)
    with pytest.raises(ConfigError, match=r'pip install .*"\.\[minatar\]"'):
        create_environment(BREAKOUT)
