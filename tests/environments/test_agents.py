"""Environments with several agents, as the batch shows them."""

import numpy as np
import pettingzoo
import pytest
import team_envs
from gymnasium.spaces import Discrete, Text
from pettingzoo.classic.tictactoe import tictactoe
from pettingzoo.utils import BaseParallelWrapper, BaseWrapper

from alf_like.core.errors import ConfigError, TrainingError
from alf_like.environments import create_environment

FIRST, MID, LAST, ABSENT = range(4)
ACTIONS = {agent: [0] for agent in team_envs.Visit.possible_agents}


def episode(env_name, **settings):
    with create_environment(env_name, **settings) as env:
        steps = [env.current_time_step()] + [env.step(ACTIONS) for _ in range(4)]
        return steps, env._finished[0]


@pytest.mark.parametrize(
    "settings",
    [
        {"env_name": "team_envs", "backend": "pettingzoo"},
        {"env_name": "team_envs:Visit", "backend": "PettingZoo", "num_workers": 1},
        {"env_name": team_envs.Visit},
        {"env_name": team_envs.TensorVisit},
    ],
    ids=["module", "worker", "class", "tensor"],
)
def test_an_agent_has_its_own_episode_within_the_whole(settings):
    steps, totals = episode(info_keys=["time"], **settings)

    def of_guest(key):
        return [step.observation[key][0, 2].item() for step in steps]

    assert of_guest("step_types") == [ABSENT, FIRST, MID, LAST, ABSENT]
    assert of_guest("discounts") == [0, 1, 1, 0, 0]
    assert [step.reward[0].tolist() for step in steps[1:]] == [[1, 1, r] for r in (0, 2, 2, 0)]
    assert [step.step_type.item() for step in steps] == [FIRST, MID, MID, MID, LAST]
    assert (totals.total_reward, totals.length) == (12, 4)
    assert totals.extras == {
        "AverageReturn_host": 8,
        "AverageReturn_guest": 4,
        "time": 4,
        "time_sum": 10,
    }


def test_an_agent_that_is_cut_off_keeps_its_discount_and_its_last_observation():
    steps, _ = episode(team_envs.Visit, env_kwargs={"cuts_off": True})
    assert steps[3].observation["discounts"][0].tolist() == [1, 1, 1]
    assert steps[3].observation["agents"]["guest"][0].argmax() == 3
    assert steps[4].observation["discounts"][0].tolist() == [1, 1, 0]


@pytest.mark.parametrize(
    ("wanted", "groups"),
    [
        (None, {"host": ["host_0", "host_1"], "guest": ["guest"]}),
        ("separate", {name: [name] for name in team_envs.Visit.possible_agents}),
        (
            {"the guest": ["guest"], "2": ["host_1", "host_0"]},
            {"the_guest": ["guest"], "_2": ["host_1", "host_0"]},
        ),
    ],
)
def test_agents_are_grouped(wanted, groups):
    with create_environment(team_envs.Visit, agent_groups=wanted) as env:
        assert env._interface.groups == groups


def test_wrappers_get_pettingzoos_own_environment_and_a_time_limit_ends_all_agents():
    class Doubling(BaseParallelWrapper):
        def step(self, actions):
            seen, rewards, *others = self.env.step(actions)
            return seen, {agent: 2 * reward for agent, reward in rewards.items()}, *others

    with create_environment(
        team_envs.Visit, gym_env_wrappers=[Doubling], max_episode_steps=2
    ) as env:
        env.step(ACTIONS)
        assert env.step(ACTIONS).is_last() and env._finished[0].total_reward == 12


def changed(**members):
    return type("Changed", (team_envs.Visit,), members)


class Nameless(pettingzoo.ParallelEnv):
    metadata = {}


class MovingTwice(BaseWrapper):
    def step(self, action):
        mover = self.agent_selection
        self.env.step(action)
        self.unwrapped.agent_selection = mover


class Generous(BaseWrapper):
    def step(self, action):
        self.env.step(action)
        self.unwrapped.rewards = dict.fromkeys(self.possible_agents, 1)


REFUSALS = [
    ({"env_name": "mpe2.simple_spread_v4"}, "set create_environment.backend = 'pettingzoo'"),
    (
        {"env_name": "mpe2.simple_spread_v3", "backend": "pettingzoo"},
        "mean 'mpe2.simple_spread_v4'",
    ),
    ({"env_name": "json", "backend": "pettingzoo"}, "has no `parallel_env` or `env`"),
    ({"env_name": "classic/tictactoe-v9", "backend": "pettingzoo"}, "mean 'classic/tictactoe-v3'"),
    ({"env_name": team_envs.Visit, "env_kwargs": {"size": 3}}, "cannot be built with"),
    ({"env_name": Nameless}, "has no `possible_agents`"),
    ({"env_name": changed(possible_agents=[1, "1"])}, "each with a name of its own"),
    ({"env_name": changed(action_space=lambda *_: Text(3))}, "action space has a Text"),
    ({"env_name": changed(reset=lambda *_, **__: {})}, r"must return \(observations, infos\)"),
    ({"env_name": team_envs.Visit, "agent_groups": "shared"}, "need the same spaces"),
    ({"env_name": team_envs.Visit, "agent_groups": {"a": ["host0"]}}, "Did you mean 'host_0'"),
    ({"env_name": team_envs.Visit, "agent_groups": {"a": ["guest"]}}, "has 'host_0' 0 times"),
    ({"env_name": "CartPole-v1", "agent_groups": "shared"}, "has no agents to group"),
    ({"env_name": lambda: MovingTwice(tictactoe.env())}, "moves twice in a row"),
    ({"env_name": lambda: Generous(tictactoe.env())}, "gave the rewards 1.0 and 1.0"),
    (
        {"env_name": type("T", (team_envs.TensorVisit,), {"action_space": Discrete(2)})},
        "must each be a Dict with the keys",
    ),
]


@pytest.mark.parametrize(("settings", "words"), REFUSALS, ids=[words for _, words in REFUSALS])
def test_what_cannot_be_served_is_refused_at_the_start(settings, words):
    with pytest.raises(ConfigError, match=words):
        create_environment(**settings)


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (lambda self, _: ({}, {}, {}, {}), "must return five dictionaries"),
        (lambda self, _: ({}, {}, {}, {}, {}), "'host_0' is among .* without an observation"),
        (lambda self, _: (self.reset()[0], {"host_1": "a"}, {}, {}, {}), "'host_1' got the reward"),
    ],
)
def test_a_wrong_step_is_named(step, words):
    with pytest.raises(TrainingError, match=words):
        episode(changed(step=step))


def test_a_turn_based_game_has_the_form_of_our_own():
    with (
        create_environment("classic/tictactoe-v3", backend="pettingzoo") as theirs,
        create_environment("alf_like/TicTacToe-v0") as ours,
    ):
        for move in (0, 3, 1, 4, 8, 5):
            step, wanted = theirs.step([move]), ours.step([move])
            assert step.step_type == wanted.step_type and step.reward == wanted.reward
            assert step.observation["to_play"] == wanted.observation["to_play"]
            planes = step.observation["observation"][0].numpy()
            assert np.array_equal(planes[..., 0] - planes[..., 1], wanted.observation["board"][0])
        assert step.is_last() and step.reward == 1 and step.discount == 0
