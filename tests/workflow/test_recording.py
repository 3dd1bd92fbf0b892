import json
import os
import re
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import runs
from recorded import demonstration_steps
from suite import ALGORITHMS, on_toy

from alf_like._runtime.actor import Actor
from alf_like.core._streams import derive_seed
from alf_like.core.nest import map_structure
from alf_like.data import load_demonstrations
from alf_like.environments._spaces import Interface
from alf_like.workflow._play import recording


def play(num_episodes, *flags, code=0):
    """The results or, with an exit `code`, the message."""
    text = runs.call("play", "--root_dir=run", f"--num_episodes={num_episodes}", *flags, code=code)
    return text if code else json.loads(text.splitlines()[-1])


def record(num_episodes, path="demos.npz", code=0):
    return play(num_episodes, f"--save_demonstrations={path}", code=code)


def train_on_constant(**settings):
    runs.train("run", on_toy("a2c", "Constant"), num_iterations=1, **settings)


@pytest.mark.parametrize(
    ("env_name", "limit", "num_workers"), [("CartPole-v1", 500, 2), ("Pendulum-v1", 7, 0)]
)
def test_recorded_actions_replay_in_plain_gymnasium(env_name, limit, num_workers):
    text = f"""{ALGORITHMS["a2c"].small}
        create_environment.env_name = '{env_name}'
        create_environment.max_episode_steps = {limit}
        eval/create_environment.num_parallel_environments = 3
        eval/create_environment.num_workers = {num_workers}
        TrainerConfig.data_transformer_ctor = [@ObservationNormalizer, @FrameStacker]"""
    runs.train("run", text, num_iterations=1, epsilon_greedy=1.0)
    results = record(5, "new/demos.npz")
    episodes = load_demonstrations(results.pop("demonstrations"))
    assert results == play(5) and len(episodes) == 5
    env = gymnasium.make(env_name, max_episode_steps=limit)
    for index, episode in enumerate(episodes):
        first, _ = env.reset(seed=derive_seed(derive_seed(0, "play"), "episode", index))
        seen, rewards, terminated, truncated, _ = zip(*map(env.step, episode.actions))
        np.testing.assert_array_equal(episode.observations, [first, *seen], strict=True)
        np.testing.assert_array_equal(episode.rewards, np.float32(rewards))
        assert episode.terminated == terminated[-1] != truncated[-1]
        assert not any(terminated[:-1])


@pytest.mark.parametrize("kind", ["discrete", "multi_discrete", "multi_binary", "matrix"])
def test_a_recording_gives_back_the_time_steps_that_the_policy_saw(kind, monkeypatch):
    text = f"""{ALGORITHMS["a2c"].small}
        create_environment.env_name = 'toy_envs:Everything-v0'
        create_environment.env_kwargs = {{'actions': '{kind}'}}
        eval/create_environment.num_parallel_environments = 1"""
    runs.train("run", text, num_iterations=1, epsilon_greedy=1.0)
    seen, observe = [], Actor.observe

    def observe_and_keep(actor, table):
        seen.append(map_structure(np.copy, table.arrays))
        observe(actor, table)

    monkeypatch.setattr(Actor, "observe", observe_and_keep)
    record(4)
    env = gymnasium.make("Everything-v0", actions=kind)
    steps, _ = demonstration_steps(["demos.npz"], Interface.of(env, ()), [])
    wanted = map_structure(lambda *rows: np.concatenate(rows), *seen)
    if kind == "matrix":  # The environment receives a sampled action clipped to its bounds.
        wanted = wanted._replace(prev_action=wanted.prev_action.clip(-1, 1))
    map_structure(
        lambda a, b: np.testing.assert_allclose(a, b, 0, 1e-6, strict=True), steps, wanted
    )
    for episode in load_demonstrations("demos.npz"):
        assert env.observation_space.contains(map_structure(lambda a: a[-1], episode.observations))
        # This environment pays the sum of the action that it received.
        assert episode.rewards.tolist() == [np.sum(action) for action in episode.actions]


def test_the_command_records_a_cut_off_episode_as_a_time_limit():
    text = on_toy("a2c", "Constant", terminates=True)
    runs.train("run", text, num_iterations=1, max_eval_episode_steps=3)
    result = runs.command("play", "--root_dir=run", "--num_episodes=2", "--save_demonstrations=d")
    assert json.loads(result.stdout.splitlines()[-1])["demonstrations"] == "d"
    assert [(len(e.actions), e.terminated) for e in load_demonstrations("d")] == [(3, False)] * 2


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("old.npz", "exists already"),
        ("old.npz/new.npz", "cannot write"),
        ("broken/new.npz", "cannot write"),
        ("x" * 300, "cannot write"),
        (".", "takes a file name"),
        ("new/", "takes a file name"),
        ("", "takes a file name"),
    ],
)
def test_a_bad_path_is_refused_before_the_run_is_opened_and_nothing_is_touched(path, message):
    Path("old.npz").write_text("mine")
    Path("broken").symlink_to("nowhere")
    assert message in record(1, path, code=2)
    assert sorted(os.listdir()) == ["broken", "old.npz"] and Path("old.npz").read_text() == "mine"


def test_a_play_that_fails_leaves_no_file_or_folder():
    assert "checkpoint" in record(1, "new/demos.npz", code=2)
    assert not os.listdir()


def test_a_file_that_appears_while_playing_is_kept_and_so_are_the_episodes(monkeypatch, capsys):
    train_on_constant()
    monkeypatch.setattr(Actor, "act", lambda *_: Path("demos.npz").write_text("mine"))
    assert record(2)["demonstrations"] == "demos-2.npz"
    assert "demos-2.npz" in capsys.readouterr().err
    assert Path("demos.npz").read_text() == "mine" and len(load_demonstrations("demos-2.npz")) == 2


def test_when_memory_runs_out_the_steps_so_far_are_saved(monkeypatch):
    train_on_constant()
    free = iter([2**40] * 3 + [0])
    monkeypatch.setattr(recording, "_CHECK_BYTES", 1)
    monkeypatch.setattr(recording, "free_bytes", lambda: next(free))
    assert re.search(r"memory is running out.*saved in demos\.npz", record(1, code=2))
    assert [(len(e.actions), e.terminated) for e in load_demonstrations("demos.npz")] == [
        (3, False)
    ]
