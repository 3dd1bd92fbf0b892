"""What the batches that step in this process share: episode totals, checks and saving."""

from typing import Any

import numpy as np

from alf_like.core.errors import TrainingError
from alf_like.core.nest import flatten
from alf_like.core.time_step import StepType
from alf_like.environments._observations import Observations
from alf_like.environments._spaces import Interface
from alf_like.environments.batched import BatchedEnvironment, _Episode

LARGEST_REWARD = 3e38  # Larger values overflow float32.


class InProcessEnvironment(BatchedEnvironment):
    """Environments `ids` of a run, with the totals of each one's episode so far."""

    def __init__(self, interface: Interface, ids: range, batch: str | None = None) -> None:
        super().__init__(interface, len(ids))
        self._ids, self._group_returns = ids, interface.group_returns
        self._arrays = self._table.arrays
        self._arrays.env_id[:] = ids
        self._zero_at_first = flatten((self._arrays.reward, self._arrays.prev_action))
        # Memoryviews are fastest one row at a time. A batch that steps all at once keeps arrays.
        totals = (np.zeros(len(ids), dtype) for dtype in (bool, float, np.int64))
        kept: list[Any] = [array if batch else array.data for array in totals]
        self._has_ended, self._returns, self._lengths = kept
        self._extras: list[dict[str, float]] = [{} for _ in ids]
        observations = Observations(interface, self._arrays.observation, self._place, batch)
        self._write_observation, self._check_observations = observations.write, observations.check

    def _note_info(self, row: int, info: dict[str, Any]) -> None:
        extras = self._extras[row] if self._lengths[row] else {}  # A reset adds nothing to them.
        if "is_success" in info:
            extras["SuccessRate"] = float(bool(info["is_success"]))
        for name in self._group_returns:
            extras[name] = info.get(name, 0.0)
        for key, array in self._arrays.env_info.items():
            try:
                array[row] = value = float(info.get(key, 0))
            except (TypeError, ValueError):
                raise TrainingError(
                    f"{self._place(row)} gave info[{key!r}] = {info[key]!r}. Each of "
                    "create_environment.info_keys must name a number."
                ) from None
            if key in info:
                extras[key] = value
                extras[f"{key}_sum"] = extras.get(f"{key}_sum", 0.0) + value

    def _start_episode(self, row: int) -> None:
        self._has_ended[row], self._returns[row], self._lengths[row] = False, 0.0, 0
        self._extras[row] = {}
        self._arrays.step_type[row], self._arrays.discount[row] = StepType.FIRST, 1
        for array in self._zero_at_first:
            array[row] = 0

    def _end_episode(self, row: int, terminated: Any) -> None:
        self._cut_off(row)
        self._arrays.discount[row] = not terminated
        totals = float(self._returns[row]), int(self._lengths[row])
        self._finished.append(_Episode(self._ids[row], *totals, self._extras[row]))

    def _non_finite_reward(self, row: int, reward: Any) -> TrainingError:
        return TrainingError(f"{self._place(row)} gave the non-finite reward {reward}.")

    def _place(self, row: int) -> str:
        return f"environment {self._ids[row]}, at step {self._lengths[row]} of its episode,"

    def _save_row(self, row: int) -> dict[str, Any]:
        totals = float(self._returns[row]), int(self._lengths[row]), dict(self._extras[row])
        return {
            "time_step": self._table.bytes[row].tobytes(),
            "episode": (bool(self._has_ended[row]), *totals),
        }

    def _restore_row(self, row: int, state: dict[str, Any]) -> None:
        self._table.bytes[row] = np.frombuffer(state["time_step"], np.uint8)
        self._has_ended[row], self._returns[row], self._lengths[row], extras = state["episode"]
        self._extras[row] = dict(extras)

    def _cut_off(self, row: int) -> None:
        """End an episode as if at a time limit, without counting it."""
        self._has_ended[row] = True
        self._arrays.step_type[row] = StepType.LAST
