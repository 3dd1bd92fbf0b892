"""A second replay buffer, filled once with demonstrations (Paine et al., 2020)."""

import hashlib
import logging
from typing import Any

import numpy as np
import torch

from alf_like._runtime.agent import Agent
from alf_like.core._table import as_tensors
from alf_like.core.errors import ConfigError
from alf_like.core.nest import flatten, map_structure
from alf_like.core.time_step import Experience, TimeStep, Window
from alf_like.data.replay_buffer import ReplayBuffer

_log = logging.getLogger(__name__)

_STEPS_AT_A_TIME = 256


def _show_to_transformers(agent: Agent, time_step: TimeStep) -> None:
    """Statistics of the agent's own steps alone would clip all that only an expert reaches."""
    count, history = len(time_step.step_type), agent.transformers.history
    for start in range(0, count, _STEPS_AT_A_TIME):
        rows = torch.arange(start - history, min(start + _STEPS_AT_A_TIME, count)).clamp(min=0)
        part = map_structure(lambda leaf, rows=rows: leaf[rows].to(agent.device), time_step)
        agent.transformers.observe(part)


class Demonstrations:
    """Episodes end to end, as one environment's. Checkpoints hold only their priorities.

    Args:
        steps: The time steps and the action at each.
        spec: That of a step in replay.

    Attributes:
        inexact: After loading a state, why the run does not go on as it would have.
    """

    def __init__(
        self,
        agent: Agent,
        steps: tuple[TimeStep, np.ndarray[Any, Any]],
        spec: Experience,
        window: Window,
    ) -> None:
        if flatten(spec.rollout_info):
            raise ConfigError(
                f"{type(agent.algorithm).__name__} trains on what it noted while acting "
                "(rollout_info), which demonstrations lack. Use DqnAlgorithm, SacAlgorithm or "
                "Td3Algorithm.",
                "TrainerConfig.demonstrations",
            )
        count, padding = len(steps[1]), window.length + window.look_ahead - 1
        self.buffer = ReplayBuffer(spec, 1, count + padding, window, agent.transformers.history)
        # Nobody knows the state that a policy would have had, so each window starts afresh.
        initial = agent.algorithm.initial_state(1) if flatten(spec.state) else spec.state
        state = map_structure(lambda leaf: leaf.expand(count, *leaf.shape), initial)
        time_step, action = map_structure(lambda leaf: leaf.unsqueeze(1), as_tensors(steps))
        parts: Any = (time_step, action, state, spec.rollout_info, ())
        rows = Experience(*parts)
        self.buffer.add(rows)
        # The last step is LAST, so repeating it makes fillers that complete the last windows.
        self.buffer.add(map_structure(lambda x: x[-1].expand(padding + 2, *x.shape[1:]), rows))
        if agent.transformers.has_statistics:
            _show_to_transformers(agent, time_step)
        digest = hashlib.sha256()
        for leaf in flatten(steps):
            digest.update(np.ascontiguousarray(leaf).data)
        self._sha256 = digest.hexdigest()
        self.inexact: list[str] = []
        episodes = int(time_step.is_first().sum())
        _log.info("Read %s demonstrations of %s steps.", f"{episodes:,}", f"{count - episodes:,}")

    def state_dict(self) -> dict[str, Any]:
        assert self.buffer._priorities is not None
        return {"sha256": self._sha256, "priorities": self.buffer._priorities.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        assert self.buffer._priorities is not None
        if state["sha256"] == self._sha256:
            self.buffer._priorities.load_state_dict(state["priorities"])
        else:
            self.inexact = ["the demonstrations are not those that it was saved with"]
