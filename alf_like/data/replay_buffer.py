"""A preallocated ring of raw steps that holds each observation once."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from alf_like.core._configurable import configurable
from alf_like.core._table import Table
from alf_like.core.nest import flatten, map_structure
from alf_like.core.time_step import Experience, StepType, Window
from alf_like.data._replay import checks
from alf_like.data._replay.priorities import Priorities
from alf_like.data._replay.rings import Ring, RingCopy, place_among

_STEPS_IN_ONE_SEARCH = 64


@configurable(denylist=["spec", "num_environments", "max_length", "window", "history"])
class ReplayBuffer:
    """The last `max_length` steps of each environment, read as windows of consecutive steps.

    Rows are numbered from the start of the run; row r holds one step of every environment. Rows
    `oldest` to `count - 1` are complete. Row `count` has the newest time step, and no action yet.
    A step's position is `row * num_environments + environment`. Reading is tensor maths on fixed
    tensors, so it compiles along with the update.

    Args:
        spec: The specs of one step.
        window: What to read around the steps that are trained on.
        history: How many steps before a window the data transformers need.
        enable_checkpoint: Whether checkpoints hold the contents. Without them a resumed run starts
            with an empty buffer, and so is not exact.

    Attributes:
        first: The oldest position, as a 0-d tensor, like the next two.
        end: The position after the complete rows.
        num_starts: How many positions, from `first` on, start a window.
        capacity: No two stored positions are equal modulo this.
        lead: How many steps a window has before its start. They may be older than `first`.
        is_recorded: Whether it holds recorded episodes, whose `env_info` is all zeros.
    """

    is_recorded = False

    # The counters stay out of the dictionary, so the check before a compiled update finds that
    # untouched.
    __slots__ = ("__dict__", "__weakref__", "count", "oldest")

    def __init__(
        self,
        spec: Experience,
        num_environments: int,
        max_length: int,
        window: Window,
        history: int = 0,
        enable_checkpoint: bool = True,
    ) -> None:
        self.enable_checkpoint = enable_checkpoint
        self.max_length = max_length
        self.window = window
        self.oldest = self.count = 0
        self.num_environments = num_environments
        self.lead = history + window.burn_in
        self._capacity = self.lead + max_length + 1
        self.capacity = self._capacity * num_environments
        self._table = Table(spec, (self._capacity, num_environments))
        self._steps: Experience = map_structure(lambda x: x.flatten(0, 1), self._table.tensors)
        self._cursor_array = np.zeros(3, np.int64)
        self.first, self.end, self.num_starts = torch.from_numpy(self._cursor_array)
        offsets = torch.arange(-self.lead, window.length + window.look_ahead).unsqueeze(1)
        self._offsets = offsets * num_environments
        self._is_trained = (offsets >= 0) & (offsets < window.num_trained)
        self._copy: RingCopy | None = None
        self._priorities: Priorities | None = None
        self._saved_priorities: Priorities | None = None

    def _prioritize(self, batch_size: int, are_equal: bool = False) -> Priorities:
        """Keep a priority for each window from now on. Equal ones are neither saved nor loaded."""
        self._priorities = Priorities(self.capacity, batch_size)
        self._saved_priorities = None if are_equal else self._priorities
        self._move_cursor(self.oldest, self.count)
        return self._priorities

    def _read_from(self, device: torch.device) -> None:
        """Sample from a copy on `device`, which `_catch_up` keeps up to date."""
        self._copy = RingCopy(self._table, device)
        self._steps = map_structure(lambda leaf: leaf.flatten(0, 1), self._copy.tensors)
        self._offsets, self._is_trained = self._offsets.to(device), self._is_trained.to(device)

    def _catch_up(self) -> None:
        if self._copy is not None:
            self._copy.catch_up(self.count)

    @property
    def size(self) -> int:
        """The number of steps held, fillers included, summed over environments."""
        return (self.count - self.oldest) * self.num_environments

    @property
    def can_sample(self) -> bool:
        return self.count - self.oldest >= self.window.length + self.window.look_ahead

    def add(self, rows: np.ndarray[Any, Any] | Experience) -> None:
        """Append an unroll `[T + 1, B]`, as a nest or as packed rows that have this layout."""
        if isinstance(rows, np.ndarray):
            self._write(self._table.bytes, rows)
            added = len(rows) - 1
        else:
            for ring, leaf in zip(flatten(self._table.arrays), flatten(rows), strict=True):
                self._write(ring, leaf.numpy(force=True))
            added = len(flatten(rows.action)[0]) - 1
        self._move_cursor(
            max(self.oldest, self.count + added - self.max_length), self.count + added
        )

    def _write(self, ring: np.ndarray[Any, Any], rows: np.ndarray[Any, Any]) -> None:
        skipped = max(0, len(rows) - self._capacity)
        rows, start = rows[skipped:], (self.count + skipped) % self._capacity
        room = self._capacity - start
        if len(rows) <= room:
            ring[start : start + len(rows)] = rows
        else:
            ring[start:] = rows[:room]
            ring[: len(rows) - room] = rows[room:]

    def _set_history(self, steps: Experience, count: int) -> None:
        """The first `count` rows of these arrays are those before the newest time step."""
        rows = np.arange(self.count - count, self.count) % self._capacity
        own = self._table.arrays
        rings, leaves = flatten((own.time_step, own.state)), flatten((steps.time_step, steps.state))
        for ring, leaf in zip(rings, leaves):
            ring[rows] = leaf[:count]

    def clear(self) -> None:
        self._move_cursor(self.count, self.count)

    def _follow_cursor(self) -> None:
        """After compiled code has added rows."""
        self.oldest, self.count = (self._cursor_array[:2] // self.num_environments).tolist()

    def _move_cursor(self, oldest: int, count: int) -> None:
        self.oldest, self.count = oldest, count
        num_starts = count - oldest - self.window.length - self.window.look_ahead + 1
        cursor, batch_size = self._cursor_array, self.num_environments
        cursor[0] = oldest * batch_size
        cursor[1] = count * batch_size
        cursor[2] = num_starts * batch_size
        if self._priorities is not None:
            self._priorities.follow(oldest * batch_size, (oldest + num_starts) * batch_size)

    def sample(self, batch_size: int) -> Experience:
        """Uniformly drawn windows of complete rows: `[history + window steps, batch_size]`."""
        return self.windows(self.starts_at(torch.rand(batch_size, dtype=torch.float64)))

    def starts_at(self, shares: Tensor) -> Tensor:
        """The starts of the windows that lie these shares of the way from oldest to newest."""
        return self.first + place_among(self.num_starts, shares)

    def windows(self, starts: Tensor) -> Experience:
        """The raw windows at `[B]` starts, all of whose rows must be complete."""
        return self._read(starts.to(self._offsets.device) + self._offsets, self._is_trained)

    def later(self, positions: Tensor, steps: Tensor | int) -> Tensor:
        """The positions `steps` on in the same environment, or its newest if that is nearer."""
        newest = self.end + positions % self.num_environments
        return torch.minimum(positions + steps * self.num_environments, newest)

    def steps_left(self, positions: Tensor, most: int) -> Tensor:
        """How many stored steps follow each of `[B]` positions in its episode, up to `most`.

        It is not compiled, since it looks only as far as it has to.
        """
        step_types, size = self._table.arrays.time_step.step_type, self.num_environments
        rows, columns = np.divmod(positions.numpy(), size)
        left, searched = np.minimum(self.count - rows, most), 0
        while (is_open := left > searched).any():
            ahead = rows[is_open, None] + searched + np.arange(_STEPS_IN_ONE_SEARCH)
            is_last = step_types[ahead % self._capacity, columns[is_open, None]] == StepType.LAST
            found = np.where(is_last.any(1), searched + is_last.argmax(1), most)
            left[is_open] = np.minimum(left[is_open], found)
            searched += _STEPS_IN_ONE_SEARCH
        return torch.from_numpy(left)

    def read(self, positions: Tensor) -> Experience:
        """The raw steps at positions of any shape. The newest have no action, and are not valid."""
        checks.check_read(self, positions)
        device = self._offsets.device
        return self._read(positions.to(device), (positions < self.end).to(device))

    def window_starts(self) -> Tensor:
        """Positions for `gather` whose windows train on each step in the buffer once."""
        rows = np.arange(self.oldest, self.count, self.window.num_trained)[:, None]
        starts = rows * self.num_environments + np.arange(self.num_environments)
        return torch.from_numpy(starts.reshape(-1))

    def gather(self, starts: Tensor) -> Experience:
        """The windows at `starts`. A start of -1 is padding, and has no valid step."""
        starts, end = starts.to(self._offsets.device), self.end.to(self._offsets.device)
        positions = starts + self._offsets
        needed_ahead = max(1, self.window.bootstraps + self.window.look_ahead)
        has_future = positions + (needed_ahead - 1) * self.num_environments < end
        # Steps that do not exist repeat a real one, so that no stale memory reaches the maths.
        newest = end + starts % self.num_environments
        positions = torch.where(starts >= 0, torch.minimum(positions, newest), newest)
        return self._read(positions, self._is_trained & has_future & (starts >= 0))

    def _read(self, positions: Tensor, wanted: Tensor) -> Experience:
        index = positions % self.capacity
        steps: Experience = map_structure(lambda leaf: leaf[index], self._steps)
        return steps._replace(valid=wanted & ~steps.time_step.is_last())

    def state_dict(self) -> dict[str, Any]:
        """Everything but the complete rows, which a checkpoint saves in chunks."""
        newest = self._table.bytes[self.count % self._capacity]
        state = {"oldest": self.oldest, "count": self.count, "newest": torch.tensor(newest)}
        if self._saved_priorities is not None and self.enable_checkpoint:
            state["priorities"] = self._saved_priorities.state_dict()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._move_cursor(max(state["oldest"], state["count"] - self.max_length), state["count"])
        self._table.bytes[self.count % self._capacity] = state["newest"].numpy()
        if self._saved_priorities is not None and "priorities" in state:
            self._saved_priorities.load_state_dict(state["priorities"])
        if self._copy is not None:
            self._copy.invalidate()

    def _rings(self) -> dict[str, Ring]:
        """What a checkpoint saves in chunks."""
        rows = range(max(0, self.oldest - self.lead), self.count)
        return {"steps": Ring(self._table.bytes, rows)}

    def _forget(self) -> None:
        """Start again from nothing, after the saved rows turned out to be unusable."""
        self._table.bytes[: self.lead + 1] = 0
        self._table.bytes[self._capacity - self.lead :] = 0
        self._move_cursor(0, 0)
