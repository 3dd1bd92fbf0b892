"""Reads a batch of windows as n-step transitions, for networks with a memory or without."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from alf_like import ops
from alf_like.core.nest import Nest, flatten, map_structure
from alf_like.core.time_step import Experience

# A network, or a function that is called like one: (observation, state, step_type).
_Network = Callable[[Nest, Nest, Tensor], tuple[Any, Nest]]


class Transitions:
    """The `[T, B]` transitions of a batch that has `burn_in + T + num_steps` steps.

    Each goes `num_steps` on, or to the end of its episode if that is nearer. With a vector
    reward, `reward` is `[T, B, R]` and `discount` is `[T, B, 1]`.

    Attributes:
        now: The steps that start them.
        reward: The discounted sum of the rewards on the way.
        discount: What the value at the end counts for: 0 after a true ending.
    """

    def __init__(
        self, batch: Experience, gamma: Tensor | float, num_steps: int = 1, burn_in: int = 0
    ) -> None:
        self._is_recurrent = bool(flatten(batch.state))
        self._burn_in = batch.steps(stop=burn_in) if burn_in and self._is_recurrent else None
        self._steps = steps = batch.steps(burn_in) if burn_in else batch
        self._warm_states: dict[_Network, Nest] = {}
        self.now = steps.steps(stop=-num_steps)
        self._num_steps = num_steps
        self._step_discount = gamma * ops.align(steps.discount[1:], steps.reward)
        self.reward, self.discount = steps.reward[1:], self._step_discount
        self._ends: Any = slice(1, None)
        if num_steps > 1:
            self.reward, self.discount, span = ops.n_step_transition(
                self.reward, self.discount, self._is_last()[1:], num_steps
            )
            span = span.reshape(span.shape[:2])
            rows, columns = (torch.arange(size, device=span.device) for size in span.shape)
            self._ends = (rows.unsqueeze(1) + span, columns)

    def _is_last(self) -> Tensor:
        return ops.align(self._steps.time_step.is_last(), self._steps.reward)

    def _at_ends(self, nest: Nest) -> Nest:
        return map_structure(lambda leaf: leaf[self._ends], nest)

    @functools.cached_property
    def next_observation(self) -> Nest:
        """The observations that end the transitions."""
        return self._at_ends(self._steps.observation)

    def _state_for(self, network: _Network) -> Nest:
        if self._burn_in is None:
            return self._steps.initial_state
        if network not in self._warm_states:
            with torch.no_grad():
                self._warm_states[network] = network(*self._burn_in.network_inputs())[1]
        return self._warm_states[network]

    def inputs(self, network: _Network) -> tuple[Nest, Nest, Tensor]:
        """`now.network_inputs()`, with the state that `network` has after the burn-in."""
        return self.now.observation, self._state_for(network), self.now.time_step.step_type

    def add_bonus(self, network: _Network, weight: Tensor) -> None:
        """Add to `reward` the `[T, B]` output of `network` at the steps between start and end."""
        if self._num_steps == 1:
            return
        steps = self._steps.steps(stop=-1)
        with torch.no_grad():
            step_type = steps.time_step.step_type
            bonus, _ = network(steps.observation, self._state_for(network), step_type)
        discount, is_last = self._step_discount[:-1], self._is_last()[1:-1]
        earned = torch.where(is_last, 0, discount * bonus[1:])
        total, _, _ = ops.n_step_transition(earned, discount, is_last, self._num_steps - 1)
        self.reward = self.reward + weight * total

    def at_end(self, network: _Network) -> Nest:
        """The output of `network`, a nest of tensors, where each transition ends. No gradient."""
        steps, state = self._steps, self._state_for(network)
        with torch.no_grad():
            if self._is_recurrent:  # It has to see the steps on the way.
                output, _ = network(steps.observation, state, steps.time_step.step_type)
                return self._at_ends(output)
            return network(self.next_observation, state, steps.time_step.step_type[self._ends])[0]
