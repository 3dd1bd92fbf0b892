"""Builds an algorithm's replay buffer, and adds its unrolls to the buffer."""

import logging
from typing import Any

import torch

from alf_like._capture.guard.python_state import leaving_no_trace
from alf_like._capture.step import Captured, CaptureMode
from alf_like._process.memory import describe_bytes, free_bytes
from alf_like._runtime.agent import Agent
from alf_like._runtime.prioritized import PrioritySettings
from alf_like._runtime.recorded.buffer import RecordedBuffer
from alf_like._runtime.recorded.sources import Recording
from alf_like._runtime.replay_settings import ReplaySettings
from alf_like._runtime.samplers import Samplers
from alf_like.core import _ranks
from alf_like.core._streams import Stream
from alf_like.core._table import Table, row_bytes
from alf_like.core.errors import ConfigError
from alf_like.core.nest import flatten, map_structure
from alf_like.core.specs import TensorSpec
from alf_like.core.time_step import Experience, Window
from alf_like.data._replay.episode_buffer import EpisodeBuffer, bytes_a_step
from alf_like.data._replay.epochs import Epochs
from alf_like.data.replay_buffer import ReplayBuffer
from alf_like.data.sampler import Sampler
from alf_like.data.unroll import Unroll

_log = logging.getLogger(__name__)

_SHARE_OF_GPU = 0.5  # Of its free memory. The rest is for the update.


class Replay:
    """Stores unrolls raw, with the `rollout_info` that `preprocess_experience` gives them.

    Attributes:
        preprocessing: The step that runs `preprocess_experience`, if the algorithm has one.
        epochs: What gives the batches where the whole buffer is trained on, in place of `samplers`.
    """

    def __init__(
        self,
        agent: Agent,
        unroll: Unroll,
        settings: ReplaySettings,
        priority: PrioritySettings,
        window: Window,
        length: int,
        batch_size: int,
        stream: Stream,
        mode: CaptureMode,
        demonstrated: Recording | None = None,
        sampler: Sampler | None = None,
    ) -> None:
        self._agent, self.settings = agent, settings
        self._history = agent.transformers.history
        self._unroll = unroll
        self._rows: Any = unroll._table.bytes[self._history :]
        steps = unroll._raw.steps(self._history)
        self.preprocessing: Captured | None = None
        spec: Experience = unroll._table.spec
        if agent.algorithm._overrides("preprocess_experience"):
            with leaving_no_trace(agent):
                info = self._preprocessed(unroll).rollout_info
            spec = spec._replace(
                rollout_info=map_structure(lambda x: TensorSpec.from_tensor(x, 2), info)
            )
            self._prepared = Table(spec, self._rows.shape[:2])
            self._rows, steps = self._prepared.bytes, self._prepared.tensors
            self._prepared_leaves = flatten(self._prepared.tensors)
            self.preprocessing = Captured(
                "preprocess_experience", self._prepare, agent, stream, CaptureMode(mode.enabled)
            )
        num_environments = unroll._table.shape[1]
        layout = agent.algorithm.episode_layout
        step_bytes = row_bytes(spec) if layout is None else bytes_a_step(spec, layout)
        needed, free = step_bytes * length * num_environments, free_bytes()
        if needed > free:
            raise ConfigError(
                f"the replay buffer needs {describe_bytes(needed)}, and {describe_bytes(free)} is "
                f"free. TrainerConfig.replay_buffer_length is {length:,} for each of "
                f"{num_environments} environments: make it less than "
                f"{length * free // needed:,}.",
                "TrainerConfig.replay_buffer_length",
            )
        sizes = (num_environments, length, window, self._history)
        if layout is None:
            self.buffer = ReplayBuffer(spec, *sizes)
        else:
            self.buffer, self._rows = EpisodeBuffer(spec, *sizes, layout), steps
        if agent.device.type == "cuda" and layout is None and sampler is None:
            self._place_on_gpu(needed)
        self.forgets_each_unroll = bool(settings.clear_replay_buffer) and length == unroll.length
        self.forgets_each_unroll &= layout is None and not window.burn_in
        self.batch_size = batch_size
        self.epochs: Epochs | None = None
        if settings.whole_replay_buffer_training:
            rows = unroll.length if settings.clear_replay_buffer else length
            self.batch_size = min(batch_size, -(-rows // window.num_trained) * num_environments)
            count = settings.num_updates_per_train_iter
            self.epochs = Epochs(self.buffer, self.batch_size, count, stream)
        self.demonstrations, shown = None, None
        if demonstrated is not None:
            self.demonstrations = read = RecordedBuffer(agent, demonstrated, spec, window)
            counts = f"{read.num_episodes:,}", f"{read.num_steps:,}"
            _log.info("Read %s demonstrations of %s steps.", *counts)
            shown = read.buffer
        self.samplers = Samplers(
            agent, sampler, priority, settings.priority_replay, self.buffer, shown, batch_size
        )

    def optional_parts(self) -> dict[str, Any]:
        """Those of its parts with a state that it has. A resumed run may have others."""
        parts = {"preprocessing": self.preprocessing, "demonstrations": self.demonstrations}
        found = {name: part for name, part in parts.items() if part is not None}
        return found | ({"sampler": self.samplers} if self.settings.sampler_ctor else {})

    def _place_on_gpu(self, needed: int) -> None:
        device = self._agent.device
        if needed <= _SHARE_OF_GPU * torch.cuda.mem_get_info(device)[0]:
            self.buffer._read_from(device)
        else:
            size = describe_bytes(needed)
            _log.info(
                "Replay needs %s, so it stays off the GPU, and batches are copied over.", size
            )

    def _prepare(self, *_: object) -> None:
        with _ranks.pooling():
            leaves = flatten(self._preprocessed(self._unroll))
        for slot, leaf in zip(self._prepared_leaves, leaves, strict=True):
            slot.copy_(leaf)

    def _preprocessed(self, unroll: Unroll) -> Experience:
        algorithm, given = self._agent.algorithm, self._agent.with_state(unroll.experience())
        with torch.no_grad():
            if (intrinsic := algorithm._intrinsic_reward) is not None:
                given = intrinsic.add_to(given)
            result = algorithm.preprocess_experience(given)
        name = f"{type(algorithm).__name__}.preprocess_experience"
        kept = (flatten(e._replace(rollout_info=())) for e in (given, result))
        if any(a is not b for a, b in zip(*kept, strict=True)):
            raise ConfigError(
                f"{name} may replace only `rollout_info`, since replay stores steps raw. To change "
                "rewards or observations, use a DataTransformer, or do it in train_step."
            )
        if any(leaf.shape[:2] != given.valid.shape for leaf in flatten(result.rollout_info)):
            raise ConfigError(
                f"{name} must give `rollout_info` for every step of the unroll, the last one "
                f"included: each leaf has to start with the shape {tuple(given.valid.shape)}."
            )
        return unroll._raw.steps(self._history)._replace(rollout_info=result.rollout_info)

    def add(self, unroll: Unroll) -> None:
        assert unroll is self._unroll
        if not self.buffer.max_length:
            return
        if self.preprocessing is not None:
            self.preprocessing()
        if self._history and self.forgets_each_unroll:  # Its columns may have changed places.
            self.buffer._set_history(unroll._table.arrays, self._history)
        self.buffer.add(self._rows)
