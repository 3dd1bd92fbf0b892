"""The algorithm of a run with several agents, which hands each step to that of each group."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from alf_like._runtime.team.losses import TeamLoss, joined
from alf_like._runtime.team.steps import Group
from alf_like.algorithms.base import Algorithm, OffPolicyAlgorithm
from alf_like.core import summary
from alf_like.core.errors import ConfigError
from alf_like.core.nest import Nest, flatten, map_structure
from alf_like.core.time_step import AlgStep, Experience, LossInfo, TimeStep
from alf_like.environments._spaces import Interface
from alf_like.ops.masking import _where_rows

_SHARED = "defaults window random_initial_actions is_on_policy corrects_for_lag only_imitates"


class Team(Algorithm):
    """Its observation is what `ByGroup` gives. States and infos have an entry for each group.

    `build_team` mixes in the members' base class.

    Attributes:
        groups: Each group's algorithm, by the group's name.
    """

    def __init__(self, interface: Interface, spec: Nest, members: dict[str, Algorithm]) -> None:
        super().__init__(spec, interface.action_spec)
        self.groups: Any = nn.ModuleDict()
        self.groups._modules.update(members)  # A name such as `keys` is allowed too.
        self._members = {Group(name, interface): member for name, member in members.items()}
        for name in _SHARED.split():
            setattr(self, name, getattr(next(iter(members.values())), name))

    @property
    def num_environments(self) -> int:
        group, member = next(iter(self._members.items()))
        return max(1, member.num_environments // group.size)

    @num_environments.setter
    def num_environments(self, count: int) -> None:
        for group, member in self._members.items():
            member.num_environments = count * group.size

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "_attachments" and value is not None:  # For `is_offline`.
            for member in self._members.values():
                member._attachments = value

    def _overrides(self, method: str) -> bool:
        return any(member._overrides(method) for member in self._members.values())

    def _tagging(self, group: Group) -> contextlib.AbstractContextManager[None]:
        """With several groups, each one's summaries end in its name."""
        if (sink := summary._sink.get()) is None or len(self._members) == 1:
            return contextlib.nullcontext()
        return summary._recording_to(lambda x: sink(x._replace(name=f"{x.name}_{group.name}")))

    # Acting.

    def initial_state(self, batch_size: int) -> Nest:
        return {
            group.name: group.by_agent(member.initial_state(batch_size * group.size), 0)
            for group, member in self._members.items()
        }

    def _inputs(self, group: Group, time_step: TimeStep, state: Nest) -> tuple[TimeStep, Nest]:
        return group.rows((time_step.observation[group.name], state[group.name]), 0)

    def _act(self, method: str, time_step: TimeStep, state: Nest) -> AlgStep:
        actions, states, infos = {}, {}, {}
        for group, member in self._members.items():
            own, own_state = self._inputs(group, time_step, state)
            with self._tagging(group):
                step: AlgStep = getattr(member, method)(own, own_state)
            if flatten(own_state):  # An agent that joins must find a fresh state.
                fresh = member.initial_state(len(own.discount))
                reset = functools.partial(_where_rows, own.is_last())
                step = step._replace(state=map_structure(reset, fresh, step.state))
            output, states[group.name], infos[group.name] = group.by_agent(step, 0)
            for number, agent in enumerate(group.agents):
                actions[agent] = map_structure(lambda x, n=number: x[:, n], output)
        return AlgStep(actions, states, infos)

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        return self._act("rollout_step", time_step, state)

    def predict_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        return self._act("predict_step", time_step, state)

    def predict_value(self, time_step: TimeStep, state: Nest) -> Tensor | None:
        """The sum over the agents that are present."""
        values = []
        for group, member in self._members.items():
            own, own_state = self._inputs(group, time_step, state)
            if (value := member.predict_value(own, own_state)) is None:
                return None
            values.append(group.by_agent(torch.where(own.is_last(), 0, value), 0))
        return torch.cat(values, 1).sum(1)

    # Training.

    def _each(self, batch: Experience) -> Iterator[tuple[Group, Any, Experience]]:
        return ((g, member, g.experience(batch)) for g, member in self._members.items())

    def _changed(self, batch: Experience, change: Callable[[Any, Experience], Any]) -> Experience:
        """What no group replaces stays the same object, since replay checks that."""
        seen, state, infos = dict(batch.observation), dict(batch.state), {}
        for group, member, given in self._each(batch):
            with self._tagging(group):
                result = change(member, given)
            if result.action is not given.action or result.valid is not given.valid:
                raise ConfigError(
                    f"{type(member).__name__} replaces a batch's `action` or `valid`, which it "
                    "cannot with several agents. Do that in train_step, or use LossInfo.mask."
                )
            if result.time_step is not given.time_step:
                seen[group.name] = group.by_agent(result.time_step, 1)
            if result.state is not given.state:
                state[group.name] = group.by_agent(result.state, 1)
            infos[group.name] = group.by_agent(result.rollout_info, 1)
        time_step = batch.time_step._replace(observation=seen)
        return batch._replace(time_step=time_step, state=state, rollout_info=infos)

    def preprocess_experience(self, experience: Experience) -> Experience:
        return self._changed(experience, lambda member, own: member.preprocess_experience(own))

    def prepare_batch(self, batch: Experience) -> Experience:
        return self._changed(batch, lambda member, own: member.prepare_batch(own))

    def _trained(self, batch: Experience) -> tuple[int, int]:
        """The first step of `batch` that is trained on, and how many are."""
        if not isinstance(self, OffPolicyAlgorithm):
            return 0, len(batch.valid) - 1
        window = self.window
        return window.burn_in, len(batch.valid) - window.num_steps + window.num_trained

    def train_step(self, batch: Experience) -> LossInfo:
        infos, stops = {}, []
        for group, member, own in self._each(batch):
            with self._tagging(group):
                infos[group] = (info := member.train_step(own)), own.valid
                with torch.no_grad():
                    stops.append(member.should_stop_updates(own, info))
        whole = joined(infos, batch, *self._trained(batch))
        whole.stops = stops
        return whole

    def should_stop_updates(self, batch: Experience, info: LossInfo) -> Tensor | None:
        assert isinstance(info, TeamLoss)
        stops = [each for each in info.stops if each is not None]
        return functools.reduce(torch.logical_or, stops) if stops else None

    def after_update(self) -> None:
        for group, member in self._members.items():
            with self._tagging(group):
                member.after_update()

    def tuned_values(self) -> dict[str, Tensor]:
        return {
            name if len(self._members) == 1 else f"{name}_{group.name}": value
            for group, member in self._members.items()
            for name, value in member.tuned_values().items()
        }

    def summarize_rollout(self, experience: Experience) -> None:
        for group, member, own in self._each(experience):
            with self._tagging(group):
                member.summarize_rollout(own)

    def after_train_iter(
        self, experience: Experience, rollout_info: Nest = None
    ) -> LossInfo | None:
        infos = {}
        for group, member, own in self._each(experience):
            given = rollout_info and group.rows(rollout_info[group.name], 1)
            with self._tagging(group):
                if (info := member.after_train_iter(own, given)) is not None:
                    infos[group] = info, own.valid
        return joined(infos, experience, 0, len(experience.valid) - 1) if infos else None

    @property
    def _intrinsic_reward(self) -> Any:
        has_one = any(member._intrinsic_reward for member in self._members.values())
        return _Bonuses(self) if has_one else None


class _Bonuses:
    """The groups' intrinsic rewards, with the methods that the platform calls on one."""

    def __init__(self, team: Team) -> None:
        self._team = team

    def _each(self, batch: Experience) -> Iterator[tuple[Group, Any, Experience]]:
        found = ((g, member._intrinsic_reward, own) for g, member, own in self._team._each(batch))
        return (each for each in found if each[1] is not None)

    def overrides(self, method: str) -> bool:
        modules = (member._intrinsic_reward for member in self._team._members.values())
        return any(module is not None and module.overrides(method) for module in modules)

    def observe(self, now: Experience, after: Experience) -> None:
        for group, module, own in self._each(now):
            module.observe(own, group.experience(after))

    def add_to(self, batch: Experience, logs: bool = True) -> Experience:
        def add(member: Algorithm, own: Experience) -> Experience:
            return own if (module := member._intrinsic_reward) is None else module.add_to(own, logs)

        return self._team._changed(batch, add)

    def add_loss(self, info: Any, batch: Experience, first: int, count: int) -> LossInfo:
        infos = {
            group: (module.add_loss(LossInfo({}), own, first, count), own.valid)
            for group, module, own in self._each(batch)
        }
        return info._replace(loss=info.loss | joined(infos, batch, first, count).loss)
