import itertools
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from batches import advance, as_bits

import alf_like.environments  # noqa: F401
from alf_like import ConfigError, create_environment

CHAIN, MASKED = "alf_like/DeepChain-v0", "alf_like/MaskedCartPole-v1"


def test_gymnasium_alone_makes_a_task_without_loading_torch_or_other_tasks():
    code = (
        f"import gymnasium, sys; gymnasium.make('alf_like.environments:{CHAIN}').reset();"
        "print([name for name in sys.modules if name == 'torch' or 'cart_pole' in name])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60) == "[]\n"


@pytest.mark.parametrize("name", [CHAIN, MASKED])
def test_a_task_gives_the_same_time_steps_in_a_worker(name):
    with create_environment(name, 2) as here, create_environment(name, 2, num_workers=1) as there:
        assert as_bits(advance(here, 60, 0)) == as_bits(advance(there, 60, 0))


@pytest.mark.parametrize("name", ["alf_like/DeepChian-v0", "alf_like/DeepChain-v1", "DeepChain-v0"])
def test_a_misspelt_task_gets_a_suggestion(name):
    with pytest.raises(ConfigError, match=f"Did you mean '{CHAIN}'"):
        create_environment(name)


def test_masked_cart_pole_is_cart_pole_without_the_velocities():
    masked, whole = (
        gymnasium.make(id_, render_mode="rgb_array") for id_ in (MASKED, "CartPole-v1")
    )
    assert masked.spec.max_episode_steps == 500
    assert np.array_equal(masked.observation_space.high, whole.observation_space.high[[0, 2]])
    assert np.array_equal(masked.reset(seed=3)[0], whole.reset(seed=3)[0][[0, 2]])
    terminated = False
    while not terminated:
        ours, theirs = masked.step(1), whole.step(1)
        assert np.array_equal(ours[0], theirs[0][[0, 2]]) and ours[1:] == theirs[1:]
        terminated = ours[2]
    assert np.array_equal(masked.render(), whole.render())


def test_one_sequence_of_actions_opens_the_chain_and_the_rest_are_truncated():
    env = gymnasium.make(CHAIN, length=6)
    for seed, actions in enumerate(itertools.product((0, 1), repeat=6)):
        env.reset(seed=seed)
        *earlier, last = (env.step(action)[1:] for action in actions)
        wins = actions == env.unwrapped.solution
        assert earlier == [(0, False, False, {})] * 5
        assert last == (wins, wins, not wins, {"is_success": wins})


def test_the_chain_shows_its_position_and_a_mistake_leads_back_to_the_start():
    env = gymnasium.make(CHAIN)
    assert "".join(map(str, env.unwrapped.solution)) == "001001000011111101101010"
    shown = [env.reset()[0], *(env.step(action)[0] for action in (0, 0, 1, 1, 0))]
    assert np.array_equal(shown, np.eye(25)[[0, 1, 2, 3, 0, 1]])


@pytest.mark.parametrize("length", [0, 129, 2.5, "8", True])
def test_a_chain_of_an_impossible_length_is_refused(length):
    with pytest.raises(ConfigError, match="'length' must be a whole number from 1 to 128"):
        create_environment(CHAIN, env_kwargs={"length": length})
