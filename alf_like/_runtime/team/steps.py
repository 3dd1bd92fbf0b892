"""From the steps of whole environments to those of each group's agents."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from alf_like.core.nest import Nest, map_structure
from alf_like.core.specs import TensorSpec, with_global_state
from alf_like.core.time_step import Experience, StepType, TimeStep
from alf_like.data.transformers import DataTransformer, _Chain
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
        first = [*itertools.chain(*interface.groups.values())].index(self.agents[0])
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

    def raw_time_step(self, whole: TimeStep) -> TimeStep:
        """`[T, B * agents]`, from the environments' `[T, B]`."""
        seen = whole.observation
        is_over = whole.is_last().unsqueeze(2)  # A time limit or a resume may cut an episode off.
        step_type = torch.where(is_over, StepType.LAST, seen["step_types"][..., self._columns])
        observation = self._stacked(seen["agents"])
        if "global_state" in seen:
            observation = with_global_state(observation, self._repeated(seen["global_state"]))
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
            + torch.arange(self.size, dtype=torch.int32, device=is_over.device),
            self._repeated(whole.env_info),
        )
        return self.rows(own, 1)

    def experience(self, whole: Experience) -> Experience:
        """Of a batch that has been through `ByGroup`. An absent agent's steps are not valid."""
        steps: TimeStep = whole.observation[self.name]
        info = whole.rollout_info[self.name] if whole.rollout_info else ()
        valid = whole.valid.unsqueeze(2) & ~steps.is_last()
        parts = steps, self._stacked(whole.action), whole.state[self.name], info, valid
        return self.rows(Experience(*parts), 1)


class ByGroup(DataTransformer):
    """Makes the observation a `TimeStep` for each group, after its own transformers."""

    def __init__(self, interface: Interface, chains: dict[str, _Chain]) -> None:
        self._groups = [Group(name, interface) for name in chains]
        specs = {}
        for group in self._groups:
            own = interface.of_group(group.name).time_step_spec
            own = own._replace(observation=chains[group.name].transformed_observation_spec)
            specs[group.name] = map_structure(
                lambda spec, size=group.size: TensorSpec((size, *spec.shape), spec.dtype), own
            )
        super().__init__(specs)
        self.chains: Any = nn.Module()
        self.chains._modules.update(chains)
        self.history = max(chain.history for chain in chains.values())

    def _each(self, whole: TimeStep) -> list[tuple[Group, _Chain, TimeStep]]:
        found = []
        for group, chain in zip(self._groups, self.chains.children()):
            skip = self.history - chain.history
            own = map_structure(lambda leaf, skip=skip: leaf[skip:], group.raw_time_step(whole))
            found.append((group, chain, own))
        return found

    def forward(self, time_step: TimeStep) -> TimeStep:
        seen = {g.name: g.by_agent(chain(own), 1) for g, chain, own in self._each(time_step)}
        present = map_structure(lambda x: x[self.history :], time_step._replace(observation=()))
        return present._replace(observation=seen)

    @property
    def _has_statistics(self) -> bool:
        return any(chain.has_statistics for chain in self.chains.children())

    def observe(self, time_step: TimeStep) -> None:
        for _, chain, own in self._each(time_step):
            chain.observe(own)

    def refresh(self) -> None:
        for chain in self.chains.children():
            chain.refresh()
