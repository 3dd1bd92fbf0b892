"""A policy as `action, next_state = f(observation, state)`, from raw values to raw values."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import optree
import torch
from torch import Tensor, nn

from alf_like._runtime.agent import Agent
from alf_like.algorithms.base import Algorithm
from alf_like.core.errors import ConfigError
from alf_like.core.nest import Nest, flatten, flatten_with_names, map_structure
from alf_like.core.specs import with_parts
from alf_like.core.time_step import StepType, TimeStep
from alf_like.data.transformers import _Chain
from alf_like.environments._spaces import Interface, Leaf
from alf_like.ops.masking import _where_rows
from alf_like.workflow._export.function import Function, needed, traced


class Acting(NamedTuple):
    """What acts for one agent. `interface` may have a `global_state`, which `given` never has."""

    algorithm: Algorithm
    transformers: _Chain
    interface: Interface
    given: Interface


def acting_of(agent: Agent, group: str | None) -> Acting:
    interface, groups = agent.interface, list(getattr(agent.interface, "groups", ()))
    if not groups and group is None:
        return Acting(agent.algorithm, agent.transformers, interface, interface)
    group = groups[0] if group is None and len(groups) == 1 else group
    if group is None or group not in groups:
        remedy = f"Choose one of {', '.join(groups)}" if groups else "This run has none, so drop it"
        raise ConfigError(f"--agent_group names the agents whose policy is exported. {remedy}.")
    team: Any = agent.algorithm
    chain = agent.transformers.links[groups.index(group)]
    return Acting(team.groups[group], chain, *(interface.of_group(group, s) for s in (True, False)))


class _Policy(nn.Module):
    """All that it remembers is one row of floats, which is zero when an episode starts.

    That is a flag, the recurrent state, the last action, and the earlier time steps that data
    transformers look at. It holds only those that the action depends on.
    """

    def __init__(self, agent: Acting) -> None:
        super().__init__()
        self.algorithm, self.transformers = agent.algorithm, agent.transformers
        interface = agent.interface
        self._history = agent.transformers.history - agent.transformers.lead
        self.raw, self._given = flatten(agent.given.observation_space), agent.given.observation_spec
        self._has_global_state = len(flatten(interface.observation_spec)) > len(self.raw)
        self._action = flatten(interface.action_space)
        self._specs: Any = interface.time_step_spec._replace(env_info={})
        self._initial = map_structure(Tensor.detach, agent.algorithm.initial_state(1))
        now = map_structure(lambda spec: spec.zeros(2), self._specs)
        memory: Any = {
            "recurrent": map_structure(lambda leaf: torch.cat([leaf] * 2), self._initial),
            "last_action": now.prev_action,
            "earlier": map_structure(lambda s: s.zeros(2, self._history), self._specs)
            if self._history
            else (),
        }
        name = f"{type(agent.algorithm).__name__}.predict_step"
        found = traced(name, lambda: flatten(self._decide(now, memory)))
        is_needed = needed(found)
        if any(is_needed(draw.noise) for draw in found.draws):
            raise ConfigError(
                f"{name} cannot be exported: it draws random numbers. Make it greedy."
            )
        self.reads_reward = is_needed(now.reward)
        leaves: list[Tensor]
        leaves, self._structure = optree.tree_flatten(memory)
        self._parts = [(leaf.shape[1:], leaf.dtype) for leaf in leaves]
        self._is_kept = list(map(is_needed, leaves))
        if self._history and any(map(is_needed, flatten(memory["earlier"].prev_action))):
            last = set(map(id, flatten(now.prev_action)))
            self._is_kept = [k or id(x) in last for k, x in zip(self._is_kept, leaves)]
        named = zip(flatten_with_names(memory), self._is_kept)
        self.layout = {name: list(leaf.shape[1:]) for (name, leaf), kept in named if kept}
        self.has_state = bool(self.layout) or is_needed(now.step_type)
        self.state_size = 1 + sum(map(math.prod, self.layout.values()))

    def _decide(self, now: TimeStep, memory: dict[str, Nest]) -> tuple[Nest, Nest]:
        steps = map_structure(lambda leaf: leaf.unsqueeze(0), now)
        if self._history:
            earlier = map_structure(lambda leaf: leaf.transpose(0, 1), memory["earlier"])
            steps = map_structure(lambda *leaves: torch.cat(leaves), earlier, steps)
        seen = map_structure(lambda leaf: leaf[0], self.transformers.through_links(steps))
        state = map_structure(
            lambda start, carried: _where_rows(now.is_first(), start, carried),
            self._initial,
            memory["recurrent"],
        )
        step = self.algorithm.predict_step(seen, state)
        return step.output, step.state

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        size, count = inputs[0].shape[0], len(self.raw)
        state = inputs[-1] if self.has_state else torch.zeros(size, self.state_size)
        memory = self._unpacked(state)
        has_begun = state[:, 0] > 0
        now = TimeStep(
            torch.where(has_begun, StepType.MID, StepType.FIRST).int(),
            inputs[count] if self.reads_reward else self._specs.reward.zeros(size),
            torch.ones(size),
            self._observation(inputs[:count]),
            memory["last_action"],
            torch.zeros(size, dtype=torch.int32),
            {},
        )
        action, recurrent = self._decide(now, memory)
        action = map_structure(lambda part, like: part.to(like.dtype), action, now.prev_action)
        raw = tuple(map(_raw_action, flatten(action), self._action))
        if not self.has_state:
            return raw
        earlier = memory["earlier"] and map_structure(
            lambda old, new: torch.cat([old[:, 1:], new.unsqueeze(1)], 1), memory["earlier"], now
        )
        leaves = flatten({"recurrent": recurrent, "last_action": action, "earlier": earlier})
        kept = (leaf.reshape(size, -1).float() for leaf, k in zip(leaves, self._is_kept) if k)
        return *raw, torch.cat([torch.ones(size, 1), *kept], 1)

    def _unpacked(self, state: Tensor) -> Any:
        leaves, start, size = [], 1, state.shape[0]
        for (shape, dtype), is_kept in zip(self._parts, self._is_kept):
            end = start + is_kept * math.prod(shape)
            values = (
                state[:, start:end].reshape(size, *shape) if is_kept else torch.zeros(size, *shape)
            )
            leaves.append(values.to(dtype))
            start = end
        return self._structure.unflatten(leaves)

    def _observation(self, given: Sequence[Tensor]) -> Nest:
        specs, structure = optree.tree_flatten(self._given)
        leaves = []
        for value, raw, spec in zip(given, self.raw, specs):
            if raw.kind != "Box" and raw.low.any():
                value = value - torch.tensor(raw.low)
            leaves.append(value.to(getattr(torch, spec.dtype)))
        own = structure.unflatten(leaves)
        if not self._has_global_state:
            return own
        state = self._specs.observation["global_state"]
        return with_parts(
            own, global_state=map_structure(lambda s: s.zeros(leaves[0].shape[0]), state)
        )


def _raw_action(action: Tensor, raw: Leaf) -> Tensor:
    if raw.kind != "Box":
        action = action + torch.tensor(raw.low) if raw.low.any() else action
        return action.to(getattr(torch, raw.dtype))
    numbers = (*raw.centre_and_radius, raw.low.astype(float), raw.high.astype(float))
    centre, radius, low, high = map(torch.tensor, numbers)
    scaled = torch.minimum(torch.maximum(action.double() * radius + centre, low), high)
    is_whole = np.dtype(raw.dtype).kind != "f"
    return (scaled.round() if is_whole else scaled).to(getattr(torch, raw.dtype))


def _names(root: str, space: Nest) -> list[str]:
    return [".".join(map(str, (root, *path))) for path in optree.tree_paths(space)]


def policy_function(agent: Acting) -> Function:
    policy, generator = _Policy(agent), np.random.default_rng(0)

    def random(raw: Leaf, size: int) -> Tensor:
        shape = (size, *raw.low.shape)
        if np.dtype(raw.dtype).kind == "f":
            values = generator.normal(size=shape).clip(raw.low, raw.high)
        else:
            low = np.maximum(raw.low.astype(np.int64), -255)
            values = generator.integers(low, np.minimum(raw.high, low + 255), shape, endpoint=True)
        return torch.from_numpy(values.astype(raw.dtype))

    def sample(size: int) -> tuple[Tensor, ...]:
        inputs = [random(raw, size) for raw in policy.raw]
        inputs += [agent.interface.reward_spec.zeros(size)] * policy.reads_reward
        if policy.has_state:  # That of an episode's second step.
            inputs.append(policy(*inputs, torch.zeros(size, policy.state_size))[-1])
        return tuple(inputs)

    names = _names("observation", agent.given.observation_space)
    names += ["reward"] * policy.reads_reward + ["state"] * policy.has_state
    about = {"state": {"has_begun": [], **policy.layout}} if policy.has_state else {}
    outputs = _names("action", agent.interface.action_space) + ["next_state"] * policy.has_state
    return Function(policy, names, outputs, sample, 1, about)
