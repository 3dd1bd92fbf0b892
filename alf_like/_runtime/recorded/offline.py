"""What an offline stage draws its batches from."""

import dataclasses
from typing import Any

import torch

from alf_like._capture.guard.python_state import leaving_no_trace
from alf_like._runtime.actor import Actor
from alf_like._runtime.agent import Agent
from alf_like._runtime.prioritized import PrioritySettings
from alf_like._runtime.recorded.buffer import RecordedBuffer
from alf_like._runtime.recorded.sources import Recording
from alf_like._runtime.replay_settings import ReplaySettings, replay_window
from alf_like._runtime.samplers import Samplers
from alf_like.algorithms.base import OffPolicyAlgorithm
from alf_like.core.errors import ConfigError
from alf_like.core.nest import map_structure
from alf_like.core.time_step import Experience
from alf_like.data.sampler import Sampler


class OfflineReplay(RecordedBuffer):
    """Stands in for a `Replay`."""

    epochs = preprocessing = None

    def __init__(
        self,
        agent: Agent,
        recording: Recording,
        settings: ReplaySettings,
        priority: PrioritySettings,
        batch_size: int,
        sampler: Sampler | None,
    ) -> None:
        _check(agent, recording.key)
        self.settings = dataclasses.replace(
            settings, whole_replay_buffer_training=False, clear_replay_buffer=False
        )
        window, self.batch_size = replay_window(self.settings, agent.algorithm), batch_size
        super().__init__(agent, recording, _step_spec(agent), window)
        agent.transformers.refresh()
        self._show_to_intrinsic_reward(agent)
        self.samplers = Samplers(
            agent, sampler, priority, settings.priority_replay, self.buffer, None, batch_size
        )

    @torch.no_grad()
    def _show_to_intrinsic_reward(self, agent: Agent) -> None:
        module = agent.algorithm._intrinsic_reward
        if module is None or not module.overrides("observe"):
            return
        for part in self._parts:
            rows = torch.arange(part.start - agent.transformers.history, part.stop + 1).clamp(min=0)
            raw = map_structure(lambda leaf: leaf.to(agent.device), self.buffer.read(rows[:, None]))
            steps = agent.with_state(agent.transformers.transform_experience(raw))
            module.observe(*steps.transitions())


def _check(agent: Agent, key: str) -> None:
    algorithm, problem = agent.algorithm, None
    if algorithm.is_on_policy or not isinstance(algorithm, OffPolicyAlgorithm):
        problem = "takes every step for one of its present policy"
    elif algorithm.episode_layout is not None:
        problem = "stores its episodes in a layout of its own"
    for method in filter(algorithm._overrides, ("preprocess_experience", "after_train_iter")):
        problem = problem or f"needs unrolls for its {method}"
    if problem:
        raise ConfigError(
            f"{type(algorithm).__name__} {problem}, so it cannot train on {key}. Use "
            "IqlAlgorithm, Td3BcAlgorithm or BcAlgorithm.",
            key,
        )


def _step_spec(agent: Agent) -> Experience:
    """It has no recurrent state, since each window starts afresh."""
    with leaving_no_trace(agent):
        trial = Actor(agent, 1)
        trial.info_spec("predict_step")
        explores = agent.algorithm._overrides("rollout_step")
        info = trial.info_spec("rollout_step") if explores else ()
    parts: Any = agent.interface.time_step_spec, agent.interface.action_spec, (), info, ()
    return Experience(*parts)
