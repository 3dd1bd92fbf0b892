"""Builds an algorithm's replay buffer and samplers, and adds its unrolls to the buffer."""

import inspect
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from alf_like._capture.guard.python_state import leaving_no_trace
from alf_like._capture.step import Captured, CaptureMode
from alf_like._process.memory import describe_bytes, free_bytes
from alf_like._runtime.agent import Agent
from alf_like._runtime.demonstrations import Demonstrations, Mixer
from alf_like._runtime.losses import WindowReduction
from alf_like._runtime.prioritized import PrioritizedSampler, PrioritySettings, window_priority
from alf_like._runtime.replay_settings import ReplaySettings
from alf_like.core import _ranks, summary
from alf_like.core._streams import Stream
from alf_like.core._table import Table, row_bytes
from alf_like.core.errors import ConfigError, TrainingError
from alf_like.core.nest import flatten, map_structure
from alf_like.core.specs import TensorSpec
from alf_like.core.time_step import Experience, TimeStep, Window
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
        demonstrated: tuple[TimeStep, np.ndarray[Any, Any]] | None = None,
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
        self.batch_size = batch_size
        self.epochs: Epochs | None = None
        if settings.whole_replay_buffer_training:
            rows = unroll.length if settings.clear_replay_buffer else length
            self.batch_size = min(batch_size, -(-rows // window.num_trained) * num_environments)
            count = settings.num_updates_per_train_iter
            self.epochs = Epochs(self.buffer, self.batch_size, count, stream)
        self.demonstrations = demonstrated and Demonstrations(agent, demonstrated, spec, window)
        shown = self.demonstrations.buffer if self.demonstrations else None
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
        self.buffer.add(self._rows)


def attach_sampler(agent: Agent, ctor: Callable[..., Sampler] | None) -> Sampler | None:
    """Build the user's own. As a part of `agent`, its hyperparameters follow their schedules."""
    if ctor is None:
        return None
    key = "TrainerConfig.sampler_ctor"
    for name in sorted({"buffer", "batch_size"} & inspect.signature(ctor).parameters.keys()):
        raise ConfigError(
            f"a sampler's constructor gets no `{name}`. Its methods do, such as "
            "start(self, buffer, batch_size).",
            key,
        )
    sampler = ctor()
    if not isinstance(sampler, Sampler):
        raise ConfigError(
            f"{key} built a {type(sampler).__name__}. It must build an alf_like.data.Sampler.", key
        )
    for name, parameter in sampler.named_parameters():
        if parameter.requires_grad:
            raise ConfigError(
                f"{type(sampler).__name__}.{name} is a parameter, and no optimizer moves a "
                "sampler's. Make it a buffer, and change that in place.",
                key,
            )
    agent.add_module("sampler", sampler.eval())
    return sampler


class Samplers:
    """The user's sampler for what it overrides, and for the rest the one that the settings ask for.

    `note` is part of an update, which runs between `prepare` and `finish`.

    Attributes:
        drawing: The one whose `draw`, `weights` and `update` count.
        relabelling: The one whose `relabel` counts, if any.
        weighs: Whether windows have weights.
        need_python: Whether `prepare` and `finish` do anything.
        inexact: After loading a state, why the run does not go on as it would have.
    """

    def __init__(
        self,
        agent: Agent,
        own: Sampler | None,
        settings: PrioritySettings,
        by_priority: bool,
        buffer: ReplayBuffer,
        demonstrations: ReplayBuffer | None,
        batch_size: int,
    ) -> None:
        self.buffer, self._own, self._eta = buffer, own, settings.priority_replay_eta
        self.drawing = Sampler() if own is None else own
        kind = type(self.drawing)
        methods = ("draw", "weights", "update", "relabel")
        overridden = [name for name in methods if getattr(kind, name) is not getattr(Sampler, name)]
        choosing = [name for name in overridden if name != "relabel"]
        if by_priority and choosing:
            raise ConfigError(
                f"priority_replay would replace {kind.__name__}.{choosing[0]}. Unset it. A sampler "
                "gets priorities in its `update` without it.",
                "TrainerConfig.priority_replay",
            )
        if demonstrations is not None and "update" in overridden:
            raise ConfigError(
                f"{kind.__name__}.update would get the priorities of demonstrations in place of "
                "those of its own windows. Unset TrainerConfig.demonstrations, or drop the method.",
                "TrainerConfig.demonstrations",
            )
        if by_priority or (demonstrations is not None and not choosing):
            self.drawing = PrioritizedSampler(agent, settings, learns=by_priority)
        self.relabelling = own if "relabel" in overridden else None
        self.compiles = own is None or own.compiles
        self.weighs = by_priority or demonstrations is not None or "weights" in overridden
        self._learns = by_priority or "update" in overridden
        self._all = [self.drawing] if own in (None, self.drawing) else [own, self.drawing]
        for sampler in self._all:
            sampler.start(buffer, batch_size)
        self.mixer: Mixer | None = None
        if demonstrations is not None:
            self.mixer = Mixer(
                agent, settings, demonstrations, batch_size, buffer, self.drawing, self.relabelling
            )
        prepares = any(type(each).prepare is not Sampler.prepare for each in self._all)
        self.need_python = prepares or self._learns or self.mixer is not None
        self._are_chances = torch.ones((), dtype=torch.bool)
        self._are_chances_array = self._are_chances.numpy()
        self.inexact: list[str] = []

    def prepare(self) -> None:
        for sampler in self._all:
            sampler.prepare(self.buffer)
        if self.mixer is not None:
            self.mixer.prepare()

    def note(self, starts: Tensor, batch: Experience, reduction: WindowReduction) -> None:
        """Give the windows their new priorities."""
        if self.mixer is not None and summary.should_record_summaries():
            self.mixer.note_losses(reduction)
        if self._learns and reduction.info.priority is None:
            raise self._without_priorities()
        if not (self._learns or self.mixer) or reduction.info.priority is None:
            return
        priority, valid = window_priority(reduction, self._eta).cpu(), batch.valid.any(0).cpu()
        is_chance = priority.isfinite()
        self._are_chances.copy_(is_chance.all())
        priority = torch.where(is_chance, priority, 0)  # To name its cause, it is drawn from again.
        if self._learns:
            self.drawing.update(self.buffer, starts, priority, valid)
        if self.mixer is not None:
            self.mixer.update(priority, valid)

    def _without_priorities(self) -> ConfigError:
        who, key = f"{type(self.drawing).__name__}.update", "TrainerConfig.sampler_ctor"
        if self.drawing is not self._own:
            who, key = "priority_replay", "TrainerConfig.priority_replay"
        return ConfigError(
            f"{who} needs train_step to give a LossInfo.priority, such as the size of each TD "
            f"error. Add one, or unset {key}.",
            key,
        )

    def finish(self) -> None:
        if not self._are_chances_array:
            raise TrainingError("LossInfo.priority has a negative number, a NaN or an infinity.")
        if self.mixer is not None and summary.should_record_summaries():
            self.mixer.summarize()

    def state_dict(self) -> dict[str, Any]:
        return {} if self._own is None else dict(self._own.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A resumed run may have another sampler, or a buffer of another length."""
        saved, present = (
            {name: getattr(value, "shape", None) for name, value in each.items()}
            for each in (state, self.state_dict())
        )
        if saved != present:
            self.inexact = ["the sampler's saved state does not fit it, so it starts afresh"]
        elif self._own is not None:
            self._own.load_state_dict(state)
