import functools

import numpy as np
import pytest
import torch
from batches import advance, as_bits, through_a_file
from gymnasium import wrappers

from alf_like import StepType, create_environment
from alf_like.core._streams import GlobalStreams, isolated_streams
from alf_like.environments._batches import envpool
from alf_like.environments._saving import resumable
from alf_like.environments.atari import AtariPreprocessing


@pytest.fixture(autouse=True)
def own_global_streams():
    with isolated_streams(0):
        yield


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
    return states[0].get("environment")


@pytest.mark.parametrize(
    "name",
    [
        *("CartPole-v1", "Pendulum-v1", "Acrobot-v1", "FrozenLake-v1", "Blackjack-v1"),
        *("MountainCar-v0", "MountainCarContinuous-v0"),
        *("alf_like/MaskedCartPole-v1", "alf_like/DeepChain-v0"),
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


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.quick_cases(1)
def test_our_atari_preprocessing_with_sticky_actions_continues_bit_for_bit(num_workers):
    settings = {
        "env_kwargs": {"frameskip": 1, "repeat_action_probability": 0.25},
        "gym_env_wrappers": [AtariPreprocessing],
        "max_episode_steps": 200,
        "num_workers": num_workers,
    }
    assert_continues("ALE/Breakout-v5", (20, 50), 40, 1, **settings)


@pytest.mark.parametrize("game", ["Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders"])
def test_minatar_is_copied_and_continues_bit_for_bit(game):
    state = assert_continues(f"MinAtar/{game}-v1", (0, 45, 90, 1, 70), 160, max_episode_steps=150)
    assert "actions" not in state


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


@pytest.mark.parametrize("name", ["CartPole-v1", "odd_envs:Normalized-v0"])
def test_native_vector_environments_continue_bit_for_bit(name):
    assert_continues(name, (0, 3, 9, 1, 11), size=3, backend="native", max_episode_steps=12)


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("CartPole-v1", None),
        ("CartPole-v1", 12),
        ("Hopper-v5", None),
        ("MiniGrid-Empty-Random-5x5-v0", 12),
        ("CliffWalkingSlippery-v1", 12),
    ],
)
def test_envpool_continues_bit_for_bit_while_its_pools_are_replaced(name, limit, monkeypatch):
    monkeypatch.setattr(envpool, "_lifetime", lambda size: 20)
    stops = (0, 12, 1, 6, 1, *[3] * 20)
    assert_continues(name, stops, 50, size=3, backend="envpool", max_episode_steps=limit)


def test_what_envpool_replays_does_not_grow_with_the_run(monkeypatch):
    monkeypatch.setattr(envpool, "_lifetime", lambda size: 20)
    with create_environment("CartPole-v1", 3, backend="envpool", max_episode_steps=15) as batch:
        for seed in range(100):
            advance(batch, 7, seed)
            assert len(batch._env.state_dict()["actions"]) <= 20 + 2 * 16


def assert_starts_anew(make, states, reason):
    with make() as batch:
        first = batch.current_time_step()
        (problem,) = batch._restore(states)
        assert problem.startswith("all environments start new episodes") and reason in problem
        cut = batch.current_time_step()
        assert cut.is_last().all() and cut.discount.all()
        states = through_a_file(batch._save())
    with make() as batch:
        assert len(batch._restore(states)) == 1
        assert batch._step(np.zeros(2, int)) == 0
        assert batch.current_time_step().is_first().all() and batch._finished == []
        assert not torch.equal(batch.current_time_step().observation, first.observation)
        assert batch._step(np.zeros(2, int)) == 2


def saved_after(make, num_steps):
    with make() as batch:
        advance(batch, num_steps, 0)
        return through_a_file(batch._save())


def test_an_opaque_vector_environment_starts_new_episodes_and_says_why():
    make = functools.partial(create_environment, "odd_envs:VectorOpaque-v0", 2, backend="native")
    assert_starts_anew(make, saved_after(make, 3), "SyncVectorEnv.envs")


def test_envpool_starts_new_episodes_if_its_replay_differs_or_is_too_long(monkeypatch):
    make = functools.partial(create_environment, "Acrobot-v1", 2, backend="envpool")
    other = functools.partial(create_environment, "Acrobot-v1", 2, backend="envpool", seed=1)
    states, others = saved_after(make, 5), saved_after(other, 5)
    ours, theirs = (each[0]["pool"]["layers"]["states"][0]["own"] for each in (states, others))
    ours["seeds"] = theirs["seeds"]
    assert_starts_anew(make, states, "led to other time steps")
    monkeypatch.setattr(envpool, "_lifetime", lambda size: 4)
    monkeypatch.setattr(envpool, "MAX_REPLAYED_STEPS", 3)
    with make() as batch:
        assert batch._restore(saved_after(make, 7)) == []
    assert_starts_anew(make, saved_after(make, 8), "over 3 steps")


def test_a_change_of_backend_starts_new_episodes():
    local, native, pool = (
        functools.partial(create_environment, "CartPole-v1", 2, backend=backend)
        for backend in ("gymnasium", "native", "envpool")
    )
    assert_starts_anew(native, saved_after(local, 3), "another backend")
    assert_starts_anew(pool, saved_after(native, 3), "another backend")
    with local() as batch:
        assert ["another backend" in p for p in batch._restore(saved_after(pool, 3))] == [True] * 2
        assert batch._step(np.zeros(2, int)) == 0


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
        monkeypatch.setattr(resumable, "MAX_REPLAYED_STEPS", 3)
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
    monkeypatch.setattr(resumable, "MAX_REPLAYED_STEPS", 4)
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
        assert batch._resumables[0].env.obs_rms.count > 100
