"""EnvPool as a vector environment that takes seeds on reset, and can be saved.

EnvPool shows none of its state, and takes seeds only when a pool is made, so the one way back to a
state is to replay the pool's whole life. To bound that, a pool is replaced now and then. Each
environment moves to the new pool on its next filler step, so no episode is cut short.
"""

import collections
import itertools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np

from alf_like.core._streams import derive_seed
from alf_like.core.nest import flatten, map_structure
from alf_like.environments._saving.resumable import MAX_REPLAYED_STEPS, CannotRestore

# Some environments, and their observations, rewards, terminations, truncations and info.
_Part = tuple[np.ndarray, tuple[Any, ...]]


def _lifetime(size: int) -> int:
    """After how many calls a pool is replaced. Using two at once is slower, so not too often."""
    return min(max(100_000 // size, 2_000), 20_000)


class Pool(gymnasium.vector.VectorEnv[Any, Any, Any]):
    """Steps like the pool that it wraps.

    Args:
        make: Builds a pool from a seed for each environment.
        spec: EnvPool's description of such a pool.
        limit: A time limit to enforce, since some of EnvPool's environments ignore theirs.
    """

    metadata = {"render_modes": ["rgb_array"]}

    def __init__(self, make: Callable[[list[int]], Any], spec: Any, limit: int | None) -> None:
        self.num_envs = size = spec.config.num_envs
        self.single_observation_space = spec.observation_space
        self.single_action_space = _with_true_bounds(spec.action_space)
        self._make, self._limit = make, limit
        self._is_cut_off = np.zeros(size, bool)
        self._seeds: list[list[int]] = []
        self._pools: list[Any] = []  # The newest is last. There are at most two.
        self._homes = np.zeros(size, int)  # The pool that each environment is in.
        self._arrivals = np.zeros(size, int)  # The call that first reset it there.
        self._call = self._next_renewal = 0
        self._actions: collections.deque[np.ndarray] = collections.deque(
            maxlen=_lifetime(size) + MAX_REPLAYED_STEPS
        )
        self._latest: tuple[Any, ...] = ()

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._open([[value % 2**31 for value in seed]])
        self._homes[:] = self._arrivals[:] = self._call = 0
        self._next_renewal = _lifetime(self.num_envs)
        self._actions.clear()
        self._latest = _joined(self._advance(None))
        return self._latest[0], self._latest[-1]

    def _open(self, seeds: list[list[int]]) -> None:
        self.close_extras()
        self._is_cut_off[:] = False
        self._seeds, self._pools = seeds, [self._make(each) for each in seeds]

    def step(self, actions: np.ndarray) -> Any:
        self._call += 1
        self._actions.append(actions)
        if len(self._pools) == 1:
            if self._call < self._next_renewal:
                if self._limit is None:
                    self._latest = self._pools[0].step(actions)
                else:
                    self._latest = _joined(self._advance(actions))
                return self._latest
            self._seeds.append([derive_seed(seed, "next pool") for seed in self._seeds[0]])
            self._pools.append(self._make(self._seeds[1]))
            self._next_renewal = self._call + _lifetime(self.num_envs)
        _, _, terminated, truncated, _ = self._latest
        moving = (terminated | truncated) & (self._homes == 0)
        self._homes[moving], self._arrivals[moving] = 1, self._call
        self._latest = _joined(self._advance(actions))
        if self._homes.all():
            self._pools.pop(0).close()
            del self._seeds[0]
            self._homes[:] = 0
            while len(self._actions) > self._num_to_replay:
                self._actions.popleft()
        return self._latest

    def _advance(self, actions: Any) -> list[_Part]:
        """Make the present call, for the environments that have arrived in their pools by now."""
        parts: list[_Part] = []
        resets = (self._arrivals == self._call) | self._is_cut_off
        steps = (self._arrivals < self._call) & ~resets
        self._is_cut_off[:] = False
        for home, pool in enumerate(self._pools):
            is_here = self._homes == home
            if len(rows := np.flatnonzero(is_here & steps)):
                observations, rewards, terminated, truncated, info = pool.step(actions[rows], rows)
                if self._limit is not None:
                    is_over = info["elapsed_step"] >= self._limit
                    self._is_cut_off[rows] = is_over & ~(terminated | truncated)
                    truncated = truncated | is_over
                parts.append((rows, (observations, rewards, terminated, truncated, info)))
            if len(rows := np.flatnonzero(is_here & resets)):
                observations, info = pool.reset(rows.astype(np.int32))
                no = np.zeros(len(rows), bool)
                parts.append((rows, (observations, no.astype(np.float32), no, no, info)))
        return parts

    @property
    def _num_to_replay(self) -> int:
        return self._call - int(self._arrivals.min())

    def _checksum(self) -> int:
        return zlib.crc32(b"".join(leaf.tobytes() for leaf in flatten(self._latest[:-1])))

    def state_dict(self) -> dict[str, Any]:
        first = len(self._actions) - self._num_to_replay
        actions = np.array([*itertools.islice(self._actions, first, None)]) if first >= 0 else None
        return {
            "seeds": self._seeds,
            "homes": self._homes,
            "arrivals": self._arrivals,
            "call": self._call,
            "next_renewal": self._next_renewal,
            "actions": actions,
            "checksum": self._checksum(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["actions"] is None:
            raise CannotRestore(f"an episode went on for over {MAX_REPLAYED_STEPS:,} steps")
        self._open(state["seeds"])
        self._homes, self._arrivals = state["homes"], state["arrivals"]
        self._call, self._next_renewal = int(self._arrivals.min()), state["next_renewal"]
        self._actions.clear()
        parts = self._advance(None)
        for actions in state["actions"]:
            self._call += 1
            self._actions.append(actions)
            parts = self._advance(actions)
        self._latest = _joined(parts)
        if self._checksum() != state["checksum"]:
            raise CannotRestore("replaying EnvPool led to other time steps")

    def render(self) -> Any:
        return self._pools[self._homes[0]].render()

    def close_extras(self, **_: Any) -> None:
        while self._pools:
            self._pools.pop().close()


def _with_true_bounds(space: Any) -> Any:
    """EnvPool bounds an unbounded number by the smallest positive float and the largest."""
    if isinstance(space, gymnasium.spaces.Box) and space.low.dtype.kind == "f":
        extremes = np.finfo(space.low.dtype)
        if (space.low == extremes.tiny).all() and (space.high == extremes.max).all():
            return gymnasium.spaces.Box(-np.inf, np.inf, space.shape, space.low.dtype.type)
    return space


def _joined(parts: Sequence[_Part]) -> tuple[Any, ...]:
    """The results for the whole batch, in its order."""
    if len(parts) == 1:
        return parts[0][1]
    order = np.argsort(np.concatenate([rows for rows, _ in parts]))
    return map_structure(lambda *leaves: np.concatenate(leaves)[order], *(r for _, r in parts))
