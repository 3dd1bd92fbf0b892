"""A replay buffer that knows its episodes: it stores their constants once, and can draw them."""

import bisect
from typing import Any, cast

import numpy as np
import optree
import torch
from torch import Tensor

from alf_like.core._table import Table, row_bytes
from alf_like.core.errors import ConfigError, TrainingError, _suggest
from alf_like.core.nest import flatten, flatten_with_names
from alf_like.core.time_step import EpisodeLayout, Experience, StepType, Window
from alf_like.data._replay import checks
from alf_like.data._replay.rings import Ring, place_among
from alf_like.data.replay_buffer import ReplayBuffer


def _constant_leaves(spec: Experience, layout: EpisodeLayout) -> dict[int, str]:
    names = [name for name, _ in flatten_with_names(spec)]
    found: dict[int, str] = {}
    for path in layout.constant:
        if not (under := {n: x for n, x in enumerate(names) if f"{x}/".startswith(f"{path}/")}):
            raise ConfigError(
                f"EpisodeLayout.constant has '{path}', which is no part of a step."
                + (_suggest(path, names) or f" A step has: {', '.join(names)}.")
            )
        found |= under
    return dict(sorted(found.items()))


def bytes_a_step(spec: Experience, layout: EpisodeLayout) -> int:
    """In episodes of the full length."""
    leaves = flatten(spec)
    constant = row_bytes([leaves[number] for number in _constant_leaves(spec, layout)])
    return row_bytes(spec) - constant + constant // (layout.max_length + 1)


class EpisodeBuffer(ReplayBuffer):
    """Episodes are numbered as they begin, and have a ring of their own.

    That has room for `max_length` steps of each environment in episodes of the full length. Where
    episodes are shorter, the buffer holds as many of them, and so fewer steps.
    """

    def __init__(
        self,
        spec: Experience,
        num_environments: int,
        max_length: int,
        window: Window,
        history: int,
        layout: EpisodeLayout,
    ) -> None:
        self._layout, self._constant = layout, _constant_leaves(spec, layout)
        leaves, self._whole_structure = flatten(spec), optree.tree_structure(cast(Any, spec))
        varying = [None if n in self._constant else leaf for n, leaf in enumerate(leaves)]
        steps: Any = self._whole_structure.unflatten(varying)
        super().__init__(steps, num_environments, max_length, window, history)
        # With the spare ones, no running episode is overwritten, and a window is always left.
        spare = layout.max_length + 2 + history + window.num_steps
        self._num_slots = num_environments * (max_length // (layout.max_length + 1) + spare)
        self._episodes = Table([leaves[number] for number in self._constant], (self._num_slots,))
        self._constants: list[Tensor] = self._episodes.tensors
        self._first_episode = self._num_episodes = 0
        self._running = np.full(num_environments, -1)
        # The positions of each episode's first and last step, and each position's slot.
        self._spans = np.zeros((self._num_slots, 2), np.int64)
        self._slots = np.zeros(self.capacity, np.int64)
        self._drawable = np.zeros(2, np.int64)  # The first episode to draw, and how many.
        self._span_tensor, self._slot_tensor, self._drawable_tensor = map(
            torch.from_numpy, (self._spans, self._slots, self._drawable)
        )

    @property
    def can_sample(self) -> bool:
        return bool(self._drawable[1]) if self._layout.whole else super().can_sample

    def add(self, rows: Any) -> None:
        """Append an unroll `[T + 1, B]`, as a nest of tensors."""
        leaves, size = flatten(rows), self.num_environments
        constants = [leaves[number].numpy() for number in self._constant]
        step_types = rows.time_step.step_type.numpy()[:-1]  # The last step is not complete yet.
        before = self._table.arrays.time_step.step_type[(self.count - 1) % self._capacity]
        # A step that was cut off before it began an episode is LAST too, and stands alone.
        begins = (step_types == StepType.FIRST) | (
            np.vstack([before, step_types[:-1]]) == StepType.LAST
        )
        for (row, column), step_type in np.ndenumerate(step_types):
            position = (self.count + row) * size + column
            values = [constant[row, column] for constant in constants]
            if begins[row, column] or self._running[column] < 0:
                self._begin(position, values)
            slot = self._running[column] % self._num_slots
            self._spans[slot, 1], self._slots[position % len(self._slots)] = position, slot
            if position - self._spans[slot, 0] > self._layout.max_length * size:
                raise TrainingError(
                    f"an episode has more than the {self._layout.max_length} steps of the "
                    "algorithm's EpisodeLayout.max_length. Raise that, or set a time limit."
                )
            if step_type == StepType.LAST:
                self._check_unchanged(slot, values)
        varying = [None if n in self._constant else leaf for n, leaf in enumerate(leaves)]
        steps: Any = self._whole_structure.unflatten(varying)
        super().add(steps)
        self._note_newest()

    def _begin(self, position: int, values: list[Any]) -> None:
        slot = self._num_episodes % self._num_slots
        if self._num_episodes - self._first_episode == self._num_slots:
            self._drop_first(self._spans[slot, 1])
        for array, value in zip(self._episodes.arrays, values):
            array[slot] = value
        self._spans[slot] = position
        self._running[position % self.num_environments] = self._num_episodes
        self._num_episodes += 1

    def _drop_first(self, last_position: int) -> None:
        self._first_episode += 1
        self.oldest = max(self.oldest, int(last_position) // self.num_environments + 1 + self.lead)

    def _check_unchanged(self, slot: int, values: list[Any]) -> None:
        for name, array, value in zip(self._constant.values(), self._episodes.arrays, values):
            # What a network gives may round differently after a resume on another machine.
            if not (
                np.array_equal(array[slot], value) or np.allclose(array[slot], value, 1e-2, 1e-2)
            ):
                raise TrainingError(
                    f"'{name}' has changed in an episode, and replay stores it only once. Take it "
                    "out of the algorithm's EpisodeLayout.constant."
                )

    def _note_newest(self) -> None:
        start = self.count % self._capacity * self.num_environments
        self._slots[start : start + self.num_environments] = self._running % self._num_slots

    def _move_cursor(self, oldest: int, count: int) -> None:
        super()._move_cursor(oldest, count)
        first, _, num_starts = self._cursor_array
        episodes = range(self._first_episode, self._num_episodes)
        low, high = (
            bisect.bisect_left(episodes, end, key=lambda n: self._spans[n % self._num_slots, 0])
            for end in (first, first + num_starts)
        )
        self._drawable[:] = self._first_episode + low, max(0, high - low)

    def starts_at(self, shares: Tensor) -> Tensor:
        if not self._layout.whole:
            return super().starts_at(shares)
        first, count = self._drawable_tensor
        return self._span_tensor[(first + place_among(count, shares)) % self._num_slots, 0]

    def windows(self, starts: Tensor) -> Experience:
        if not self._layout.whole:
            return super().windows(starts)
        begins, ends = self._span_tensor[self._slot_tensor[starts % self.capacity]].unbind(1)
        problem = (
            "the algorithm trains on whole episodes, and the sampler drew a position{} that begins "
            "none. buffer.starts_at(shares) gives those that do."
        )
        checks.require(starts == begins, starts, problem)
        positions = starts + self._offsets
        return self._read(positions, self._is_trained & (positions <= ends))

    def _read(self, positions: Tensor, wanted: Tensor) -> Experience:
        steps = super()._read(positions, wanted)
        slots = self._slot_tensor[positions % self.capacity]
        leaves = flatten(steps._replace(valid=()))  # type: ignore[arg-type]
        for number, constant in zip(self._constant, self._constants):
            leaves.insert(number, constant[slots])
        whole: Any = self._whole_structure.unflatten(leaves)
        return whole._replace(valid=steps.valid)

    def state_dict(self) -> dict[str, Any]:
        slots = np.arange(self._first_episode, self._num_episodes) % self._num_slots
        return super().state_dict() | {
            "first_episode": self._first_episode,
            "spans": torch.from_numpy(self._spans[slots]),
            "running": self._running.tolist(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        spans, size = state["spans"].tolist(), self.num_environments
        self.oldest, self._first_episode = state["oldest"], state["first_episode"]
        self._num_episodes = self._first_episode + len(spans)
        self._running[:] = state["running"]
        lowest = (state["count"] - self._capacity + 1) * size
        for number, (first, last) in enumerate(spans, self._first_episode):
            if self._num_episodes - number > self._num_slots:  # The buffer has been made shorter.
                self._drop_first(last)
                continue
            self._spans[slot := number % self._num_slots] = first, last
            positions = np.arange(first, last + 1, size)
            self._slots[positions[positions >= lowest] % len(self._slots)] = slot
        super().load_state_dict(state | {"oldest": self.oldest})
        self._note_newest()

    def _rings(self) -> dict[str, Ring]:
        episodes = Ring(self._episodes.bytes, range(self._first_episode, self._num_episodes))
        return super()._rings() | ({"episodes": episodes} if self._constant else {})

    def _forget(self) -> None:
        self._first_episode = self._num_episodes = 0
        self._running[:], self._slots[:], self._episodes.bytes[0] = -1, 0, 0
        super()._forget()
