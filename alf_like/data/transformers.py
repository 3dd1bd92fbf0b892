"""Data transformers. Experience is stored raw; they run when acting and again on each batch."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import optree
import torch
from torch import Tensor, nn

from alf_like.core._configurable import configurable
from alf_like.core.checks import Fraction, Positive, Range
from alf_like.core.errors import ConfigError
from alf_like.core.hyperparameter import Hyperparameter
from alf_like.core.nest import Nest, flatten, map_structure
from alf_like.core.schedulers import Scheduler
from alf_like.core.specs import TensorSpec, action_mask
from alf_like.core.time_step import Experience, TimeStep
from alf_like.data import _sliding
from alf_like.ops.masking import align
from alf_like.ops.returns import discounted_sum


class DataTransformer(nn.Module):
    """Maps time steps `[history + T, B, ...]` to time steps `[T, B, ...]`, in `forward`.

    Attributes:
        transformed_observation_spec: What the observations look like afterwards.
        history: How many earlier steps it looks at.
    """

    history = 0

    def __init__(self, observation_spec: Nest) -> None:
        super().__init__()
        self.transformed_observation_spec = observation_spec

    def observe(self, time_step: TimeStep) -> None:
        """Gather statistics. Each collected step comes once. `forward` must not change yet."""

    def refresh(self) -> None:
        """Start using the statistics gathered so far. Called before each unroll."""


def _without_mask(observation: Nest) -> Nest:
    if action_mask(observation) is None:
        return observation
    return {key: value for key, value in observation.items() if key != "action_mask"}


def _with_mask(observation: Nest, mask: Any) -> Nest:
    return observation if mask is None else observation | {"action_mask": mask}


class _RunningMoments(nn.Module):
    """Mean and variance, merged batch by batch (Chan et al., 1979)."""

    count: Tensor
    mean: Tensor
    variance: Tensor
    shift: Tensor
    scale: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))
        self.register_buffer("shift", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(shape))

    def observe(self, values: Tensor, is_absent: Tensor | None = None) -> None:
        values = values.flatten(0, 1).double()
        if is_absent is None:
            variance, mean = torch.var_mean(values, 0, correction=0)
            share = len(values) / self.count.add_(len(values))
        else:
            counts = align(~is_absent.flatten(), values).double()
            weights = counts / counts.sum().clamp(min=1)
            mean = (weights * values).sum(0)
            variance = (weights * (values - mean).square()).sum(0)
            share = counts.sum() / self.count.add_(counts.sum()).clamp(min=1)
        spread = share * (1 - share) * (mean - self.mean).square()
        self.variance.lerp_(variance, share).add_(spread)
        self.mean.lerp_(mean, share)

    def refresh(self) -> None:
        self.shift.copy_(self.mean)
        self.scale.copy_((self.variance + 1e-8).rsqrt())


@configurable(denylist=["observation_spec"])
class ObservationNormalizer(DataTransformer):
    """Gives each element mean 0 and variance 1, within `clipping` deviations.

    Discrete observations and the action mask are left alone.
    """

    def __init__(self, observation_spec: Nest, clipping: Annotated[float, Range(0)] = 10.0) -> None:
        specs = _without_mask(observation_spec)
        normalized = map_structure(lambda s: s if s.is_discrete else TensorSpec(s.shape), specs)
        super().__init__(_with_mask(normalized, action_mask(observation_spec)))
        self._limit = clipping or math.inf  # 0 turns clipping off, as in ALF.
        self._indices = [i for i, spec in enumerate(flatten(specs)) if not spec.is_discrete]
        self.moments: Any = nn.ModuleList(
            _RunningMoments(flatten(specs)[i].shape) for i in self._indices
        )

    def forward(self, time_step: TimeStep) -> TimeStep:
        leaves, structure = optree.tree_flatten(_without_mask(time_step.observation))
        for i, moments in zip(self._indices, self.moments):
            standard = (leaves[i].float() - moments.shift) * moments.scale
            leaves[i] = standard.clamp(-self._limit, self._limit)
        observation = _with_mask(structure.unflatten(leaves), action_mask(time_step.observation))
        return time_step._replace(observation=observation)

    def observe(self, time_step: TimeStep) -> None:
        leaves = flatten(_without_mask(time_step.observation))
        is_absent = time_step.env_info.get("agent_is_absent")
        for i, moments in zip(self._indices, self.moments):
            moments.observe(leaves[i], is_absent)

    def refresh(self) -> None:
        for moments in self.moments:
            moments.refresh()


@configurable(denylist=["observation_spec"])
class RewardNormalizer(DataTransformer):
    """Divides rewards by the deviation of a running, discounted sum of them, and clips them.

    The sum looks back to its episode's start, as in Stable-Baselines3's `VecNormalize`. The first
    256 environments are the sample. No mean is taken off, since that would change the task.
    """

    running_return: Tensor

    def __init__(
        self,
        observation_spec: Nest,
        gamma: Fraction = 0.99,
        clipping: Annotated[float, Range(0)] = 10.0,
    ) -> None:
        super().__init__(observation_spec)
        self._gamma, self._limit = gamma, clipping or math.inf
        self.moments = _RunningMoments(())
        self.register_buffer("running_return", torch.zeros(256))

    def forward(self, time_step: TimeStep) -> TimeStep:
        if time_step.reward.ndim > time_step.step_type.ndim:
            raise _misfit(self, "needs a number as the reward. Scale a vector in a wrapper")
        scaled = time_step.reward * self.moments.scale
        return time_step._replace(reward=scaled.clamp(-self._limit, self._limit))

    def observe(self, time_step: TimeStep) -> None:
        carried = self.running_return[: time_step.reward.shape[1]]
        goes_on = ~time_step.is_first()[:, : len(carried)]
        terms = torch.cat([carried[None], time_step.reward[:, : len(carried)] * goes_on])
        decay = self._gamma * torch.cat([goes_on[:1], goes_on])
        returns = discounted_sum(terms.flip(0), decay.flip(0)).flip(0)[1:]
        carried.copy_(returns[-1])
        if "agent_is_absent" in time_step.env_info:
            goes_on = goes_on & ~time_step.env_info["agent_is_absent"][:, : len(carried)]
        if goes_on.any():
            self.moments.observe(returns[goes_on].unsqueeze(0))

    def refresh(self) -> None:
        self.moments.refresh()


@configurable(denylist=["observation_spec"])
class RewardScaling(DataTransformer):
    """Multiplies rewards by `scale`."""

    def __init__(
        self, observation_spec: Nest, scale: Annotated[Positive | Scheduler, Range(0)]
    ) -> None:
        super().__init__(observation_spec)
        self.reward_scale = Hyperparameter(scale)

    def forward(self, time_step: TimeStep) -> TimeStep:
        return time_step._replace(reward=time_step.reward * self.reward_scale.value)


@configurable(denylist=["observation_spec"])
class RewardClipping(DataTransformer):
    """Clips rewards to `minmax`."""

    def __init__(self, observation_spec: Nest, minmax: tuple[float, float] = (-1.0, 1.0)) -> None:
        super().__init__(observation_spec)
        if minmax[0] > minmax[1]:
            name = "RewardClipping.minmax"
            raise ConfigError(f"{name} is (lowest, highest), not {minmax}.", name)
        self._minmax = minmax

    def forward(self, time_step: TimeStep) -> TimeStep:
        return time_step._replace(reward=time_step.reward.clamp(*self._minmax))


@configurable(denylist=["observation_spec"])
class FrameStacker(DataTransformer):
    """Stacks the last `stack_size` observations, oldest first, on a new leading axis.

    An episode's first observation stands in for those before it. The action mask is not stacked.
    """

    def __init__(
        self, observation_spec: Nest, stack_size: Annotated[int, Range(1, 1000)] = 4
    ) -> None:
        stacked = map_structure(
            lambda spec: dataclasses.replace(spec, shape=(stack_size, *spec.shape)),
            _without_mask(observation_spec),
        )
        super().__init__(_with_mask(stacked, action_mask(observation_spec)))
        self.history = stack_size - 1

    def forward(self, time_step: TimeStep) -> TimeStep:
        history, is_first = self.history, time_step.is_first()

        def stack(leaf: Tensor) -> Tensor:
            first = align(is_first, leaf)
            frames, reached_first = [leaf[history:]], first[history:]
            for back in range(1, history + 1):
                earlier = slice(history - back, -back)
                frames.append(torch.where(reached_first, frames[-1], leaf[earlier]))
                reached_first = reached_first | first[earlier]
            return torch.stack(frames[::-1], 2)

        present = map_structure(lambda leaf: leaf[history:], time_step)
        stacked = map_structure(stack, _without_mask(time_step.observation))
        return present._replace(observation=_with_mask(stacked, action_mask(present.observation)))


def _misfit(link: object, problem: str) -> ConfigError:
    name = "TrainerConfig.data_transformer_ctor"
    return ConfigError(f"{name} builds a {type(link).__name__} that {problem}.", name)


def _check_result(link: DataTransformer, given: TimeStep, result: Any) -> None:
    if not isinstance(result, TimeStep):
        form = "time_step._replace(observation=...)"
        raise _misfit(link, f"returns a {type(result).__name__}. Return a TimeStep, as {form}")
    if link.history and result.step_type.shape[0] != given.step_type.shape[0] - link.history:
        raise _misfit(link, f"must drop its `history`, the first {link.history}, from every field")
    if result.observation is not given.observation:
        found = [tuple(leaf.shape[2:]) for leaf in flatten(result.observation)]
        declared = [tuple(spec.shape) for spec in flatten(link.transformed_observation_spec)]
        if found != declared:
            raise _misfit(
                link,
                f"returns observations of the shapes {found}, but declares {declared}. Give "
                "super().__init__ the spec of what it returns",
            )


class _Chain(DataTransformer):
    """A run's transformers, in order.

    Attributes:
        lead: How many of the `history` steps only a `SlidingState` needs.
    """

    def __init__(
        self, observation_spec: Nest, ctors: Sequence[Callable[..., DataTransformer]] = ()
    ) -> None:
        links = []
        for ctor in ctors:
            links.append(link := ctor(observation_spec))
            if not hasattr(link, "transformed_observation_spec"):
                raise _misfit(link, "must derive from alf_like.data.transformers.DataTransformer")
            observation_spec = link.transformed_observation_spec
        super().__init__(observation_spec)
        self.links: Any = nn.ModuleList(links)
        self.history, self.lead = sum(link.history for link in links), 0
        self.has_statistics = any(type(t).observe is not DataTransformer.observe for t in links)
        self._state_layout: Nest = None

    def meet_state(self, state: Nest) -> None:
        """Have batches reach back as far as the algorithm's recurrent `state` needs."""
        layout = _sliding.layout_of(state)
        if layout != map_structure(lambda _: 1, _sliding.stored(state)):
            self._state_layout = layout
            self.lead = max(0, max(flatten(layout)) - 1 - self.history)
            self.history += self.lead

    def _without_lead(self, time_step: TimeStep) -> TimeStep:
        return map_structure(lambda leaf: leaf[self.lead :], time_step) if self.lead else time_step

    def forward(self, time_step: TimeStep) -> TimeStep:
        return self.through_links(self._without_lead(time_step))

    def through_links(self, time_step: TimeStep) -> TimeStep:
        for link in self.links:
            given, time_step = time_step, link(time_step)
            _check_result(link, given, time_step)
        return time_step

    def transform_experience(self, raw: Experience) -> Experience:
        """`raw` without its first `history` steps, and with its time steps transformed."""
        if not self.links and self._state_layout is None:
            return raw
        present = raw.steps(self.history) if self.history else raw
        if self._state_layout is not None and flatten(raw.state):
            present = present._replace(state=self._whole_state(raw))
        return present._replace(time_step=self(raw.time_step))

    def _whole_state(self, raw: Experience) -> Nest:
        step_type = raw.time_step.step_type
        return _sliding.rebuilt(raw.state, step_type, self._state_layout, self.history)

    def observe(self, time_step: TimeStep) -> None:
        time_step, later_history = self._without_lead(time_step), self.history - self.lead
        for link in self.links:
            later_history -= link.history
            link.observe(map_structure(lambda x, skip=later_history: x[skip:], time_step))
            time_step = link(time_step)

    def refresh(self) -> None:
        for link in self.links:
            link.refresh()
