import functools
import io

import numpy as np
import pytest
import torch
from gymnasium import wrappers

from alf_like import StepType, create_environment, nest
from alf_like.core._streams import GlobalStreams, isolated_streams
from alf_like.environments import _keeper


@pytest.fixture(autouse=True)
def own_global_streams():
    with isolated_streams(0):
        yield


def advance(batch, num_steps, seed):
    """Act at random, and return every time step."""
    random, spec, steps = np.random.default_rng(seed), batch.action_spec(), []
    shape = (batch.batch_size, *spec.shape)
    for _ in range(num_steps):
        if spec.is_discrete:
            steps.append(batch.step(random.integers(0, spec.maximum + 1, shape)))
        else:
            steps.append(batch.step(random.uniform(-1, 1, shape).astype(np.float32)))
    return steps


def as_bits(steps):
    return [[leaf.numpy().tobytes() for leaf in nest.flatten(step)] for step in steps]


def through_a_file(states):
    torch.save(states, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def assert_continues(name, stops=(0, 3, 9, 11), after=25, size=2, **settings):
    """Hand the state on to a new batch after each of `stops` more steps, beside an unbroken one."""
    make = functools.partial(create_environment, name, size, seed=5, **settings)
    GlobalStreams.seed(1)
    with make() as unbroken:
        wanted = [advance(unbroken, n, seed) for seed, n in enumerate((*stops, after))]
        last_episodes = [state["episode"] for state in unbroken._save()]
    assert any(step.is_first().any() for step in wanted[-1]), "no later episode was compared"
    GlobalStreams.seed(1)
    states = streams = None
    for seed, num_steps in enumerate((*stops, after)):
        with make() as batch:
            if states is not None:
                assert batch._restore(states) == []
                GlobalStreams.load_state_dict(streams)
            assert as_bits(advance(batch, num_steps, seed)) == as_bits(wanted[seed])
            states, streams = through_a_file(batch._save()), GlobalStreams.state_dict()
    assert [state["episode"] for state in states] == last_episodes
    return states[0]["environment"]


@pytest.mark.parametrize(
    "name",
    [
        *("CartPole-v1", "Pendulum-v1", "Acrobot-v1", "FrozenLake-v1", "Blackjack-v1"),
        *("MountainCar-v0", "MountainCarContinuous-v0"),
    ],
)
def test_classic_environments_are_copied_and_continue_bit_for_bit(name):
    assert "actions" not in assert_continues(name, max_episode_steps=12)


@pytest.mark.parametrize("name", ["Ant-v5", "HalfCheetah-v5", "LunarLander-v3", "BipedalWalker-v3"])
def test_simulators_are_replayed_and_continue_bit_for_bit(name):
    state = assert_continues(name, (30, 140, 200), after=260, size=1, max_episode_steps=120)
    assert "actions" in state


def test_atari_with_sticky_actions_continues_bit_for_bit():
    sticky = {"repeat_action_probability": 0.25}
    assert_continues("ALE/Breakout-v5", (70,), 60, 1, max_episode_steps=45, env_kwargs=sticky)


def test_preprocessed_atari_continues_bit_for_bit():
    stack = functools.partial(wrappers.FrameStackObservation, stack_size=4)
    settings = {
        "env_kwargs": {"frameskip": 1},
        "gym_env_wrappers": [wrappers.AtariPreprocessing, stack],
        "max_episode_steps": 200,
    }
    assert_continues("ALE/Breakout-v5", (70,), 60, 1, **settings)


STATEFUL_WRAPPERS = [
    wrappers.RecordEpisodeStatistics,
    wrappers.NormalizeObservation,
    wrappers.NormalizeReward,
    functools.partial(wrappers.FrameStackObservation, stack_size=3),
]


@pytest.mark.parametrize("name", ["CartPole-v1", "LunarLander-v3"])
def test_wrappers_keep_their_memory_across_episodes(name):
    state = assert_continues(name, max_episode_steps=8, gym_env_wrappers=STATEFUL_WRAPPERS)
    assert ("actions" in state) == (name == "LunarLander-v3")


@pytest.mark.parametrize("name", ["Plain", "SavesItself", "GlobalNoise", "Adapter", "Entangled"])
def test_users_environments_are_copied_and_continue_bit_for_bit(name):
    assert "actions" not in assert_continues(f"odd_envs:{name}-v0")


@pytest.mark.parametrize("name", ["Opaque", "Windowed"])
def test_opaque_environments_are_replayed_and_continue_bit_for_bit(name):
    assert "actions" in assert_continues(f"odd_envs:{name}-v0")


@pytest.mark.parametrize("name", ["Plain", "Opaque"])
def test_a_save_on_the_last_or_first_step_of_an_episode_continues(name):
    assert_continues(f"odd_envs:{name}-v0", stops=(7, 1, 7, 1))


@pytest.mark.parametrize("name", ["odd_envs:GlobalNoise-v0", "LunarLander-v3"])
def test_environments_in_workers_continue_bit_for_bit(name):
    assert_continues(name, stops=(11,), size=3, num_workers=2, max_episode_steps=7)


@pytest.mark.parametrize("name", ["Plain", "Opaque", "SavesItself"])
def test_saving_changes_nothing(name):
    with (
        create_environment(f"odd_envs:{name}-v0") as saved,
        create_environment(f"odd_envs:{name}-v0") as untouched,
    ):
        for seed in range(20):
            saved._save()
            assert as_bits(advance(saved, 1, seed)) == as_bits(advance(untouched, 1, seed))


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("Unrepeatable", "led to another observation"),
        ("UnrepeatableReward", "led to other rewards"),
        ("TurnsOpaque", "TurnsOpaque.handle is not plain data"),
        ("FailsToLoad", "KeyError: 'checksum'"),
        ("ForgetsToLoad", "differs from what load_state_dict was given"),
        ("Hiring", "lacks the object in Hiring.helper"),
        ("Opaque", "over 3 steps into its episode"),
    ],
)
def test_what_cannot_be_restored_says_why_and_ends_as_at_a_time_limit(name, reason, monkeypatch):
    if name == "Opaque":
        monkeypatch.setattr(_keeper, "MAX_REPLAYED_STEPS", 3)
    with create_environment(f"odd_envs:{name}-v0") as batch:
        first = batch.current_time_step()
        saved = advance(batch, 12, 0)[-1]
        states = through_a_file(batch._save())
    with create_environment(f"odd_envs:{name}-v0") as batch:
        (problem,) = batch._restore(states)
        assert problem.startswith("environment 0 starts a new episode") and reason in problem
        cut = batch.current_time_step()
        assert (cut.step_type.item(), cut.discount.item()) == (StepType.LAST, 1)
        assert torch.equal(cut.observation, saved.observation)
        assert batch._step(np.zeros(1, int)) == 0
        assert batch.current_time_step().is_first() and batch._finished == []
        assert not torch.equal(batch.current_time_step().observation, first.observation)
        assert advance(batch, 7, 0)[-1].is_last()


def test_an_episode_as_long_as_the_replay_limit_is_restored(monkeypatch):
    monkeypatch.setattr(_keeper, "MAX_REPLAYED_STEPS", 4)
    with create_environment("odd_envs:Opaque-v0") as batch:
        advance(batch, 4, 0)
        states = batch._save()
    with create_environment("odd_envs:Opaque-v0") as batch:
        assert batch._restore(states) == []


def test_a_normalizer_outlasts_an_episode_that_is_lost():
    settings = {"gym_env_wrappers": [wrappers.NormalizeObservation]}
    with create_environment("odd_envs:TurnsOpaque-v0", **settings) as batch:
        advance(batch, 100, 0)
        states = through_a_file(batch._save())
    with create_environment("odd_envs:TurnsOpaque-v0", **settings) as batch:
        assert len(batch._restore(states)) == 1
        assert batch._keepers[0].env.obs_rms.count > 100
