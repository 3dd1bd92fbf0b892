"""What flows between environments, algorithms and the learner."""

from __future__ import annotations

import dataclasses
import operator
from typing import TYPE_CHECKING, Any, NamedTuple

import optree

from alf_like.core.nest import Nest, map_structure

if TYPE_CHECKING:
    from torch import Tensor


class StepType:
    """Where a time step lies in its episode."""

    FIRST = 0
    MID = 1
    LAST = 2


class TimeStep(NamedTuple):
    """What an environment shows after `prev_action`.

    A true ending is LAST with discount 0. A time limit is LAST with discount 1 and the real final
    observation. The move from LAST to FIRST is a filler: its action is ignored, it has no loss
    and it is no environment step.
    """

    step_type: Tensor
    reward: Tensor
    discount: Tensor
    observation: Nest
    prev_action: Nest
    env_id: Tensor
    env_info: dict[str, Tensor]

    def is_first(self) -> Tensor:
        return self.step_type == StepType.FIRST

    def is_last(self) -> Tensor:
        return self.step_type == StepType.LAST


class AlgStep(NamedTuple):
    """An algorithm's answer to a time step: the action, the next state, and what to store.

    An action is a tensor, or for a Dict or Tuple space a nest of them.
    """

    output: Nest
    state: Nest = ()
    info: Nest = ()


class SlidingState(NamedTuple):
    """A part of a recurrent state that has an entry for each of the last steps: `[B, steps, F]`.

    It starts as zeros, and each step must drop the first entry and append one. Only that one is
    stored, and `Experience.initial_state` puts the others together from earlier rows.
    """

    entries: Tensor


class _SlidingRows(NamedTuple):
    """A batch's `SlidingState`s: overlapping views, and which entries are each episode's."""

    rows: Tensor
    is_own: Tensor


def _first_state(part: Any) -> Any:
    if isinstance(part, _SlidingRows):
        return SlidingState(part.rows[0].masked_fill(~part.is_own[0].unsqueeze(-1), 0))
    return part[0]


class LossInfo(NamedTuple):
    """What `train_step` hands to the learner.

    Attributes:
        loss: One loss, or a dictionary of named ones. Each is either `[T, B]`, which the learner
            averages over the valid steps, or a scalar, which it takes as it is. A loss may leave
            out the last steps of the window, if they start no transition to train on.
        mask: An optional `[T, B]` mask of the algorithm's own, on top of `Experience.valid`.
        extra: Named values to log under `values/`, averaged like the losses.
        priority: How much is left to learn from each step, such as the size of its TD error:
            `[T, B]` and not negative. Prioritised replay draws by it.
    """

    loss: Tensor | dict[str, Tensor]
    mask: Tensor | None = None
    extra: dict[str, Tensor] | None = None
    priority: Tensor | None = None


class Experience(NamedTuple):
    """Consecutive steps of several environments. Every leaf is `[T, B, ...]`.

    `action[t]` was taken on seeing `time_step[t]` with recurrent state `state[t]`, and earned
    `reward[t + 1]`. `valid[t]` says that step t starts a real transition that is to be trained
    on. The last step of an unroll has no action yet: it is not valid, and serves to bootstrap.
    """

    time_step: TimeStep
    action: Nest
    state: Nest
    rollout_info: Nest
    valid: Tensor

    @property
    def observation(self) -> Nest:
        return self.time_step.observation

    @property
    def reward(self) -> Tensor:
        return self.time_step.reward

    @property
    def discount(self) -> Tensor:
        return self.time_step.discount

    @property
    def initial_state(self) -> Nest:
        """The recurrent state before the first step, `[B, ...]`."""
        return optree.tree_map(_first_state, self.state, is_leaf=lambda x: type(x) is _SlidingRows)

    def network_inputs(self) -> tuple[Nest, Nest, Tensor]:
        """The observations, initial state and step types, as a network takes them."""
        return self.observation, self.initial_state, self.time_step.step_type

    def steps(self, start: int | None = None, stop: int | None = None) -> Experience:
        """A slice along time."""
        return map_structure(operator.itemgetter(slice(start, stop)), self)

    def transitions(self) -> tuple[Experience, Experience]:
        """The steps that start a transition and the steps that end it, `[T - 1, B]` each."""
        return self.steps(stop=-1), self.steps(start=1)


@dataclasses.dataclass(frozen=True)
class Window:
    """The steps that an algorithm needs around those it trains on, when it uses replay.

    A batch has `burn_in + mini_batch_length + look_ahead` steps.

    Attributes:
        length: The default for `mini_batch_length`.
        bootstraps: Whether the last of those steps only ends a transition, as for a TD learner.
        burn_in: Steps before them, to warm up a recurrent state.
        look_ahead: Steps after them, for n-step returns.
    """

    length: int = 2
    bootstraps: bool = True
    burn_in: int = 0
    look_ahead: int = 0

    @property
    def num_trained(self) -> int:
        return self.length - self.bootstraps

    @property
    def num_steps(self) -> int:
        return self.burn_in + self.length + self.look_ahead


@dataclasses.dataclass(frozen=True)
class EpisodeLayout:
    """What an algorithm knows of its episodes, so that replay can store and draw by them.

    Attributes:
        max_length: The most actions that an episode has.
        constant: The parts of an `Experience` that stay the same through an episode, and so are
            stored once. Each is a path, such as `time_step/observation/image` or `rollout_info`.
        whole: Whether each window is an episode: it starts with a FIRST step, and no step of a
            later episode is valid. Set the `Window.length` to `max_length + 1`.
    """

    max_length: int
    constant: tuple[str, ...] = ()
    whole: bool = False
