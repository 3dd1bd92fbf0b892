"""Who the agents are, how they are grouped, and the spaces that they have together."""

import collections
import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from gymnasium import Space, spaces

from alf_like.core.errors import ConfigError, _suggest

AgentGroups = Literal["shared", "separate"] | Mapping[str, Sequence[str | int]] | None

ABSENT = 3  # An agent's step type before its FIRST step, and after its LAST.
_KEY = "create_environment.agent_groups"
_MOST_AGENTS = 1000


@dataclasses.dataclass(frozen=True)
class TeamSettings:
    """Those of `create_environment`."""

    agent_groups: AgentGroups = None
    global_state: bool = False


@dataclasses.dataclass(frozen=True)
class Roster:
    """
    Attributes:
        groups: The names of each group's agents. Rewards, step types and discounts have a column
            for each agent, in this order.
        ids: For each name, in that order, what the environment calls the agent.
    """

    groups: dict[str, list[str]]
    ids: dict[str, Any]
    observation_space: spaces.Dict
    action_space: spaces.Dict
    reward_space: spaces.Box


def roster_of(
    agents: Mapping[Any, tuple[Space[Any], Space[Any]]],
    state_space: Space[Any] | None,
    settings: TeamSettings,
) -> Roster:
    """From each agent's observation space and action space."""
    ids = {str(agent): agent for agent in agents}
    if not 0 < len(ids) == len(agents) <= _MOST_AGENTS:
        raise ConfigError(
            f"the environment has {len(agents):,} possible_agents, with {len(ids):,} different "
            f"names. It needs from 1 to {_MOST_AGENTS:,}, each with a name of its own.",
            "create_environment.env_name",
        )
    own = {name: agents[agent] for name, agent in ids.items()}
    groups = _groups(own, settings.agent_groups)
    ids = {name: ids[name] for names in groups.values() for name in names}
    observations = spaces.Dict({name: own[name][0] for name in ids})
    parts: dict[str, Space[Any]] = {
        "agents": observations,
        "step_types": spaces.MultiDiscrete([ABSENT + 1] * len(ids)),
        "discounts": spaces.Box(0, 1, (len(ids),)),
    }
    if settings.global_state:
        if any("global_state" in s.spaces for s in observations.values() if type(s) is spaces.Dict):
            raise ConfigError(
                "an agent's observation has the key 'global_state', under which the critic gets "
                "the environment's state. Rename it.",
                "create_environment.global_state",
            )
        parts["global_state"] = observations if state_space is None else state_space
    actions = spaces.Dict({name: own[name][1] for name in ids})
    return Roster(
        groups, ids, spaces.Dict(parts), actions, spaces.Box(-np.inf, np.inf, (len(ids),))
    )


def _groups(own: dict[str, Any], wanted: AgentGroups) -> dict[str, list[str]]:
    if wanted is None:
        groups = _by_prefix(own)
    elif isinstance(wanted, str):
        groups = {"agent": list(own)} if wanted == "shared" else {name: [name] for name in own}
    else:
        groups = {group: list(map(str, names)) for group, names in wanted.items()}
        _check_members(groups, own)
    for group, (first, *others) in groups.items():
        if other := next((name for name in others if own[name] != own[first]), None):
            raise ConfigError(
                f"the agents of the group '{group}' share a policy, so they need the same spaces. "
                f"'{first}' has {own[first]}, and '{other}' has {own[other]}. Put them into "
                f"different groups, or unset {_KEY}.",
                _KEY,
            )
    # A group's name is a gin scope, and part of tags and of the names of weights.
    named = {
        re.sub(r"\W|^(?=\d)|^$", "_", group, flags=re.ASCII): groups[group] for group in groups
    }
    if len(named) < len(groups):
        raise ConfigError(
            f"the groups {list(groups)} differ only in punctuation. Give them names of letters, "
            f"digits and underscores in {_KEY}.",
            _KEY,
        )
    return named


def _by_prefix(own: dict[str, Any]) -> dict[str, list[str]]:
    """`red_0` and `red_1` are the group `red`, unless their spaces differ."""
    kinds = collections.defaultdict(list)
    for name in own:
        kinds[re.sub(r"[\W_]*\d+$", "", name) or "agent"].append(name)
    groups: dict[str, list[str]] = {}
    for kind, names in kinds.items():
        are_alike = all(own[name] == own[names[0]] for name in names)
        groups |= {kind: names} if are_alike else {name: [name] for name in names}
    return groups


def _check_members(groups: dict[str, list[str]], own: dict[str, Any]) -> None:
    counts = collections.Counter(name for names in groups.values() for name in names)
    problems = [
        *(f"has the unknown agent '{n}'.{_suggest(n, own)}" for n in counts if n not in own),
        *(f"has '{n}' {counts[n]} times. Put it into one group." for n in own if counts[n] != 1),
        *(f"has the empty group '{group}'. Remove it." for group in groups if not groups[group]),
    ]
    if problems:
        raise ConfigError(f"{_KEY} {problems[0]}", _KEY)
