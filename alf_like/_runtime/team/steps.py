"""From the steps of whole environments to those of each group's agents."""

import operator
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from alf_like.core.nest import Nest, map_structure
from alf_like.core.specs import with_parts
from alf_like.core.time_step import Experience, StepType, TimeStep
from alf_like.data._sliding import rebuilt
from alf_like.data.transformers import _Chain
from alf_like.environments._agents.roster import ABSENT
from alf_like.environments._spaces import Interface
from alf_like.ops.masking import _where_rows


class Group:
    """The agents that share a policy.

    Between the platform's parts a group's values are `[..., B, agents, ...]`. Its algorithm gets
    them as `[..., B * agents, ...]`. `axis` is that of B: 0 when acting, and 1 when training.
    """

    def __init__(self, name: str, interface: Interface) -> None:
        self.name, self.agents = name, interface.groups[name]
        self.size = len(self.agents)
        first = interface.agents.index(self.agents[0])
        self._columns = slice(first, first + self.size)

    def rows(self, nest: Nest, axis: int) -> Nest:
        return map_structure(lambda leaf: leaf.flatten(axis, axis + 1), nest)

    def by_agent(self, nest: Nest, axis: int) -> Nest:
        return map_structure(lambda leaf: leaf.unflatten(axis, (-1, self.size)), nest)

    def _stacked(self, by_name: Mapping[str, Nest]) -> Nest:
        return map_structure(lambda *each: torch.stack(each, 2), *map(by_name.get, self.agents))

    def _repeated(self, nest: Nest) -> Nest:
        return map_structure(
            lambda leaf: leaf.unsqueeze(2).expand(-1, -1, self.size, *leaf.shape[2:]), nest
        )

    def step_type(self, whole: TimeStep) -> Tensor:
        """`[T, B, agents]`. It is LAST while one is absent, and if the whole episode is cut off."""
        own = whole.observation["step_types"][..., self._columns]
        return torch.where(whole.is_last().unsqueeze(2) | (own == ABSENT), StepType.LAST, own)

    def raw_time_step(self, whole: TimeStep) -> TimeStep:
        """`[T, B * agents]`, from the environments' `[T, B]`."""
        seen, step_type = whole.observation, self.step_type(whole)
        is_absent = seen["step_types"][..., self._columns] == ABSENT
        observation = self._stacked(seen["agents"])
        if "global_state" in seen:
            observation = with_parts(observation, global_state=self._repeated(seen["global_state"]))
        is_first = step_type == StepType.FIRST
        own = TimeStep(
            step_type.int(),
            whole.reward[..., self._columns],
            seen["discounts"][..., self._columns],
            observation,
            map_structure(
                lambda part: _where_rows(is_first, part.new_zeros(()), part),
                self._stacked(whole.prev_action),
            ),
            whole.env_id.unsqueeze(2) * self.size
            + torch.arange(self.size, dtype=torch.int32, device=is_first.device),
            self._repeated(whole.env_info) | {"agent_is_absent": is_absent},
        )
        return self.rows(own, 1)

    def experience(self, whole: Experience) -> Experience:
        """Of a batch that has been through `ByGroup`. An absent agent's steps are not valid."""
        steps: TimeStep = whole.observation[self.name]
        info = whole.rollout_info[self.name] if whole.rollout_info else ()
        valid = whole.valid.unsqueeze(2) & ~steps.is_last()
        parts = steps, self._stacked(whole.action), whole.state[self.name], info, valid
        return self.rows(Experience(*parts), 1)


class ByGroup(_Chain):
    """Makes the observation a `TimeStep` for each group, after its own transformers.

    Attributes:
        links: Each group's chain. They run side by side.
    """

    def __init__(self, interface: Interface, chains: dict[str, _Chain]) -> None:
        super().__init__({name: each.transformed_observation_spec for name, each in chains.items()})
        self._groups = [Group(name, interface) for name in chains]
        self.links.extend(chains.values())
        self.history = max(chain.history for chain in self.links)
        self.has_statistics = any(chain.has_statistics for chain in self.links)

    def _each(self, whole: TimeStep) -> Iterator[tuple[Group, _Chain, TimeStep]]:
        for group, chain in zip(self._groups, self.links):
            steps = operator.itemgetter(slice(self.history - self.lead - chain.history, None))
            yield group, chain, map_structure(steps, group.raw_time_step(whole))

    def through_links(self, time_step: TimeStep) -> TimeStep:
        seen = {g.name: g.by_agent(chain(own), 1) for g, chain, own in self._each(time_step)}
        steps = operator.itemgetter(slice(self.history - self.lead, None))
        return map_structure(steps, time_step._replace(observation=()))._replace(observation=seen)

    def _whole_state(self, raw: Experience) -> Nest:
        states, layouts = raw.state, self._state_layout
        return {
            g.name: rebuilt(
                states[g.name], g.step_type(raw.time_step), layouts[g.name], self.history
            )
            for g in self._groups
        }

    def observe(self, time_step: TimeStep) -> None:
        for _, chain, own in self._each(self._without_lead(time_step)):
            chain.observe(own)
