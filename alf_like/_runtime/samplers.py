"""Builds a run's own sampler, and joins it with priorities and demonstrations."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from alf_like._runtime.agent import Agent
from alf_like._runtime.losses import WindowReduction
from alf_like._runtime.prioritized import PrioritizedSampler, PrioritySettings, window_priority
from alf_like._runtime.recorded.mixer import Mixer
from alf_like.core import summary
from alf_like.core.errors import ConfigError, TrainingError
from alf_like.core.time_step import Experience
from alf_like.data.replay_buffer import ReplayBuffer
from alf_like.data.sampler import Sampler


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
