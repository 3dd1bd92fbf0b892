"""A tensor environment that has `possible_agents`, in the form that `Parallel` has."""

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from alf_like.core.errors import ConfigError, TrainingError
from alf_like.core.nest import Nest
from alf_like.core.time_step import StepType
from alf_like.environments._agents.roster import ABSENT, TeamSettings, roster_of
from alf_like.environments._spaces import group_return
from alf_like.environments.tensor import TensorEnvironment


class TensorTeam(TensorEnvironment):
    """Its state is that of `inner`, each agent's step type, and each agent's return so far."""

    def __init__(self, inner: TensorEnvironment, settings: TeamSettings) -> None:
        self.inner, self.max_episode_steps = inner, inner.max_episode_steps
        self._name, agents = type(inner).__name__, list(inner.possible_agents or ())
        both: Any = inner.observation_space, inner.action_space
        if not all(isinstance(s, spaces.Dict) and s.keys() == set(agents) for s in both):
            raise ConfigError(
                f"{self._name} has possible_agents, so its observation_space and its action_space "
                f"must each be a Dict with the keys {agents}.",
                "create_environment.env_name",
            )
        own = {agent: (both[0][agent], both[1][agent]) for agent in agents}
        roster = roster_of(own, inner.state_space, settings)
        self.observation_space, self.action_space = roster.observation_space, roster.action_space
        self.reward_space, self._agent_groups = roster.reward_space, roster.groups
        self._ids, self._shows_state = roster.ids, settings.global_state

    def _column(self, value: Any, size: int, what: str) -> Tensor:
        value = torch.full((size,), value) if isinstance(value, int | float) else value
        if not isinstance(value, Tensor) or value.shape != (size,):
            found = f"the shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise TrainingError(
                f"{self._name} gave {found} as {what}. It must be a tensor of the shape [{size}], "
                "with a row for each environment."
            )
        return value

    def _columns(self, given: Any, size: int, what: str) -> Tensor:
        """`[B, agents]`, from a dictionary by agent or from one value for all."""
        values = given if isinstance(given, dict) else dict.fromkeys(self._ids.values(), given)
        columns = (
            self._column(values.get(a), size, f"{what} of {a!r}") for a in self._ids.values()
        )
        return torch.stack(list(columns), 1)

    def _is_present(self, state: Nest, size: int) -> Tensor:
        return self._columns(self.inner.is_present(state), size, "`is_present`") != 0

    def reset(self, batch_size: int) -> Nest:
        state = self.inner.reset(batch_size)
        is_present = self._is_present(state, batch_size)
        returns = torch.zeros(is_present.shape, dtype=torch.float64)
        return state, torch.where(is_present, StepType.FIRST, ABSENT), returns

    def step(self, state: Nest, action: Nest) -> tuple[Any, ...]:
        (state, step_types, returns), size = state, len(state[1])
        result = self.inner.step(state, {agent: action[name] for name, agent in self._ids.items()})
        info = result[3] if isinstance(result, tuple) and len(result) == 4 else {}
        if not isinstance(result, tuple) or len(result) not in (3, 4) or not isinstance(info, dict):
            raise TrainingError(
                f"{self._name}.step must give (state, rewards, terminated), and may add a "
                "dictionary of info. The platform keeps the time limit."
            )
        state, rewards, terminated = result[:3]
        goes_on = self._column(terminated, size, "`terminated`") == 0
        was_present = step_types < StepType.LAST
        is_present = self._is_present(state, size) & goes_on.unsqueeze(1)
        reward = self._columns(rewards, size, "the reward").float()
        reward = torch.where(was_present | is_present, reward, 0)
        present = torch.where(was_present, StepType.MID, StepType.FIRST)
        gone = torch.where(was_present, StepType.LAST, ABSENT)
        step_types, returns = torch.where(is_present, present, gone), returns + reward
        shares = returns.split([len(names) for names in self._agent_groups.values()], 1)
        info = info | {group_return(g): x.sum(1) for g, x in zip(self._agent_groups, shares)}
        return (state, step_types, returns), reward, ~is_present.any(1), info

    def observe(self, state: Nest) -> Nest:
        state, step_types, _ = state
        seen = self.inner.observe(state)
        if isinstance(seen, dict):  # Anything else is refused where it is stored.
            seen = {str(agent): own for agent, own in seen.items()}
        discounts = (step_types < StepType.LAST).float()
        whole = {"agents": seen, "step_types": step_types, "discounts": discounts}
        if self._shows_state:
            has_state = self.inner.state_space is not None
            whole["global_state"] = self.inner.global_state(state) if has_state else seen
        return whole
