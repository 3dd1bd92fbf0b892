"""A PettingZoo environment whose agents act at the same time, as one Gymnasium environment."""

import collections
import numbers
from typing import Any

import numpy as np
from gymnasium import spaces

from alf_like.core.errors import TrainingError
from alf_like.core.time_step import StepType
from alf_like.environments._agents.adapter import Adapter
from alf_like.environments._agents.roster import ABSENT, TeamSettings, roster_of
from alf_like.environments._spaces import Interface, blank, group_return


class Parallel(Adapter):
    """An agent's episode lasts from joining to leaving, and the whole one while any is left."""

    def __init__(self, inner: Any, settings: TeamSettings) -> None:
        super().__init__(inner)
        agents = self.spaces_of_agents()
        state_space = _state_space(inner) if settings.global_state else None
        roster = roster_of(agents, state_space, settings)
        self.observation_space, self.action_space = roster.observation_space, roster.action_space
        self.reward_space, self._agent_groups = roster.reward_space, roster.groups
        self._columns = {agent: column for column, agent in enumerate(roster.ids.values())}
        self._totals = [group_return(g) for g, names in roster.groups.items() for _ in names]
        self._shows_state, self._has_state = settings.global_state, state_space is not None
        self._blank = blank(Interface.of(self, ()).observation_space["agents"])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observations, infos = self.inner.reset(seed=seed, options=options)
        self._shown, self._acting = dict(self._blank), list(self.inner.agents)
        self._returns = dict.fromkeys(self._totals, 0.0)
        return self._observe(observations, infos, [], ()), _merged(infos)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        env, acted = self.inner, self._acting
        result = env.step({agent: action[str(agent)] for agent in env.agents})
        if len(result) != 5 or not all(isinstance(part, dict) for part in result):
            raise TrainingError(
                f"{env}.step must return five dictionaries by agent: observations, rewards, "
                "terminations, truncations and infos."
            )
        observations, rewards, terminations, truncations, infos = result
        self._acting = [a for a in env.agents if not (terminations.get(a) or truncations.get(a))]
        # Only an agent that is cut off, and has seen where, has a future worth estimating.
        cut_off = [
            a for a in acted if truncations.get(a) and not terminations.get(a) and a in observations
        ]
        observation = self._observe(observations, infos, acted, cut_off)
        reward = np.zeros(len(self._columns))
        for agent in dict.fromkeys((*acted, *self._acting)):
            column = self._columns[agent]
            reward[column] = _number(rewards.get(agent, 0), agent)
            self._returns[self._totals[column]] += float(reward[column])
        is_over, info = not self._acting, _merged(infos) | self._returns
        return observation, reward, is_over and not cut_off, is_over and bool(cut_off), info

    def _observe(self, observations: Any, infos: Any, acted: Any, cut_off: Any) -> dict[str, Any]:
        step_types = np.full(len(self._columns), ABSENT)
        discounts = np.zeros(len(self._columns), np.float32)
        acted = set(acted)
        for agent in acted:
            step_types[self._columns[agent]] = StepType.LAST
        for agent in self._acting:
            if agent not in self._columns or agent not in observations:
                lack = "an observation" if agent in self._columns else "a place in possible_agents"
                raise TrainingError(
                    f"{agent!r} is among the `agents` of {self.inner}, without {lack}."
                )
            step_types[self._columns[agent]] = StepType.MID if agent in acted else StepType.FIRST
        for agent in (*self._acting, *cut_off):
            discounts[self._columns[agent]] = 1
        for agent in observations.keys() & {*acted, *self._acting}:
            self._shown[str(agent)] = self.with_mask(agent, observations[agent], infos)
        whole = {"agents": dict(self._shown), "step_types": step_types, "discounts": discounts}
        if self._shows_state:
            whole["global_state"] = self.inner.state() if self._has_state else whole["agents"]
        return whole


def _state_space(env: Any) -> Any:
    """None if it has no `state`. One that has no `state_space` is taken at its shape."""
    if not callable(env.unwrapped.state):
        return None
    try:
        state = env.state()
    except NotImplementedError:
        return None
    space = getattr(env, "state_space", None)
    return spaces.Box(-np.inf, np.inf, np.shape(state)) if space is None else space


def _number(reward: Any, agent: Any) -> float:
    try:
        return float(reward.item() if isinstance(reward, np.ndarray) else reward)
    except (TypeError, ValueError):
        raise TrainingError(f"{agent!r} got the reward {reward!r}. It must be a number.") from None


def _merged(infos: dict[Any, Any]) -> dict[str, Any]:
    """Each number's mean over the agents that report it. Success needs all of those."""
    found = collections.defaultdict(list)
    for info in infos.values():
        for key, value in info.items() if isinstance(info, dict) else ():
            if isinstance(value, numbers.Real | np.bool_):
                found[key].append(float(value))
    return {
        k: all(each) if k == "is_success" else sum(each) / len(each) for k, each in found.items()
    }
