"""A policy as `action, next_state = f(observation, state)`, from raw values to raw values."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor, nn

from alf_like._runtime.agent import Agent
from alf_like.core.errors import ConfigError
from alf_like.core.nest import Nest, flatten, flatten_with_names, map_structure
from alf_like.core.time_step import StepType, TimeStep
from alf_like.environments._spaces import Leaf
from alf_like.ops.masking import _where_rows
from alf_like.workflow._export.function import Function, needed, traced


class _Policy(nn.Module):
    """All that it remembers is one row of floats, which is zero when an episode starts.

    That is a flag, the recurrent state, the last action, and the earlier time steps that data
    transformers look at. It holds only those that the action depends on.
    """

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.algorithm, self.transformers = agent.algorithm, agent.transformers
        interface, self._history = agent.interface, agent.transformers.history
        self.raw = flatten(interface.observation_space)
        self._action = interface.action_space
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
        if self._history and is_needed(memory["earlier"].prev_action):
            self._is_kept = [k or x is now.prev_action for k, x in zip(self._is_kept, leaves)]
        named = zip(flatten_with_names(memory), self._is_kept)
        self.layout = {name: list(leaf.shape[1:]) for (name, leaf), kept in named if kept}
        self.has_state = bool(self.layout) or is_needed(now.step_type)
        self.state_size = 1 + sum(map(math.prod, self.layout.values()))

    def _decide(self, now: TimeStep, memory: dict[str, Nest]) -> tuple[Tensor, Nest]:
        steps = map_structure(lambda leaf: leaf.unsqueeze(0), now)
        if self._history:
            earlier = map_structure(lambda leaf: leaf.transpose(0, 1), memory["earlier"])
            steps = map_structure(lambda *leaves: torch.cat(leaves), earlier, steps)
        seen = map_structure(lambda leaf: leaf[0], self.transformers(steps))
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
        action = action.to(now.prev_action.dtype)
        if not self.has_state:
            return (self._raw_action(action),)
        earlier = memory["earlier"] and map_structure(
            lambda old, new: torch.cat([old[:, 1:], new.unsqueeze(1)], 1), memory["earlier"], now
        )
        leaves = flatten({"recurrent": recurrent, "last_action": action, "earlier": earlier})
        kept = (leaf.reshape(size, -1).float() for leaf, k in zip(leaves, self._is_kept) if k)
        return self._raw_action(action), torch.cat([torch.ones(size, 1), *kept], 1)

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
        specs, structure = optree.tree_flatten(self._specs.observation)
        leaves = []
        for value, raw, spec in zip(given, self.raw, specs):
            if raw.kind != "Box" and raw.low.any():
                value = value - torch.tensor(raw.low)
            leaves.append(value.to(getattr(torch, spec.dtype)))
        return structure.unflatten(leaves)

    def _raw_action(self, action: Tensor) -> Tensor:
        raw = self._action
        if raw.kind != "Box":
            action = action + torch.tensor(raw.low) if raw.low.any() else action
            return action.to(getattr(torch, raw.dtype))
        numbers = (*raw.centre_and_radius, raw.low.astype(float), raw.high.astype(float))
        centre, radius, low, high = map(torch.tensor, numbers)
        scaled = torch.minimum(torch.maximum(action.double() * radius + centre, low), high)
        is_whole = np.dtype(raw.dtype).kind != "f"
        return (scaled.round() if is_whole else scaled).to(getattr(torch, raw.dtype))


def policy_function(agent: Agent) -> Function:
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
            inputs.append(policy(*inputs, torch.zeros(size, policy.state_size))[1])
        return tuple(inputs)

    paths = optree.tree_paths(agent.interface.observation_space)
    names = [".".join(map(str, ("observation", *path))) for path in paths]
    names += ["reward"] * policy.reads_reward + ["state"] * policy.has_state
    about = {"state": {"has_begun": [], **policy.layout}} if policy.has_state else {}
    return Function(policy, names, ["action", *["next_state"] * policy.has_state], sample, 1, about)
