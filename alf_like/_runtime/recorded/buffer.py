"""A replay buffer that holds a recording, and never changes."""

import hashlib
import operator
from typing import Any

import numpy as np

from alf_like._runtime.agent import Agent
from alf_like._runtime.recorded.sources import Recording
from alf_like._runtime.recorded.steps import check_shapes, lay_out
from alf_like.core._table import as_tensors, row_bytes
from alf_like.core.errors import ConfigError
from alf_like.core.nest import flatten, map_structure
from alf_like.core.time_step import Experience, TimeStep, Window
from alf_like.data._demonstrations.episode import check_fits_memory
from alf_like.data._sliding import stored
from alf_like.data.replay_buffer import ReplayBuffer

_BYTES_AT_A_TIME = 2**20


class RecordedBuffer:
    """Episodes end to end, as one environment's. Checkpoints hold only their priorities.

    It takes the episodes out of `recording`, so that they are held once.

    Args:
        spec: That of a step in replay.

    Attributes:
        inexact: After loading a state, why the run does not go on as it would have.
    """

    def __init__(
        self, agent: Agent, recording: Recording, spec: Experience, window: Window
    ) -> None:
        if flatten(spec.rollout_info):
            raise ConfigError(
                f"{type(agent.algorithm).__name__} trains on what it noted while acting "
                "(rollout_info), which recorded episodes lack. Use DqnAlgorithm, SacAlgorithm, "
                "Td3Algorithm or IqlAlgorithm.",
                recording.key,
            )
        check_shapes(recording, agent.interface)
        self._key, count = recording.key, recording.num_rows
        with recording.blamed():
            what = f"the {count:,} time steps of {recording.name}"
            check_fits_memory(count * row_bytes(spec), what)
        length = count + window.length + window.look_ahead - 1
        self.buffer = ReplayBuffer(spec, 1, length, window, agent.transformers.history)
        self.buffer.is_recorded, table = True, self.buffer._table
        rows = map_structure(lambda leaf: leaf[:count, 0], table.arrays)
        lay_out(recording, agent.interface, rows.time_step, rows.action)
        recording.sources.clear()
        # Nobody knows the state that a policy would have had, so each window starts afresh.
        initial_state = stored(agent.algorithm.initial_state(1))
        for leaf, initial in zip(flatten(rows.state), flatten(initial_state)):
            leaf[:] = initial.numpy(force=True)
        # The last step is LAST, so repeating it makes fillers that complete the last windows.
        table.bytes[count : length + 1] = table.bytes[count - 1]
        self.buffer._move_cursor(0, length)
        size = max(1, _BYTES_AT_A_TIME // row_bytes(spec))
        self._parts = parts = [slice(n, min(n + size, count)) for n in range(0, count, size)]
        digest = hashlib.sha256()
        for leaf in flatten((rows.time_step, rows.action)):
            for part in parts:
                digest.update(np.ascontiguousarray(leaf[part]).data)
        self._sha256 = digest.hexdigest()
        if agent.transformers.has_statistics:
            _show_to_transformers(agent, table.arrays.time_step, parts)
        self.inexact: list[str] = []
        self.num_episodes, self.num_steps = recording.num_episodes, count - recording.num_episodes

    def state_dict(self) -> dict[str, Any]:
        priorities = self.buffer._saved_priorities
        saved = {"priorities": priorities.state_dict()} if priorities else {}
        return {"sha256": self._sha256} | saved

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["sha256"] != self._sha256:
            self.inexact = [f"the episodes of {self._key} are not those that it was saved with"]
        elif self.buffer._saved_priorities and "priorities" in state:
            self.buffer._saved_priorities.load_state_dict(state["priorities"])


def _show_to_transformers(agent: Agent, arrays: TimeStep, parts: list[slice]) -> None:
    """Statistics of the agent's own steps alone would clip all that only an expert reaches."""
    for part in parts:
        rows = np.arange(part.start - agent.transformers.history, part.stop).clip(0)
        time_step = as_tensors(map_structure(operator.itemgetter(rows), arrays))
        agent.transformers.observe(map_structure(lambda x: x.to(agent.device), time_step))
