"""The update: masks, differentiates, clips and steps, for every algorithm alike."""

from __future__ import annotations

import dataclasses
import logging
import math
from typing import Any

import torch
from torch import Tensor, nn

from alf_like.algorithms.base import OffPolicyAlgorithm, OnPolicyAlgorithm
from alf_like.core import summary
from alf_like.core._streams import Stream, isolated_streams
from alf_like.core.nest import flatten_with_names
from alf_like.core.schedulers import Progress
from alf_like.core.time_step import Experience, LossInfo
from alf_like.data.unroll import Unroll
from alf_like.optimizers._groups import assign_parameters
from alf_like.runtime._agent import Agent
from alf_like.runtime._capture import Captured, CaptureMode
from alf_like.runtime._losses import Reduction, followed_losses, total
from alf_like.runtime._precision import mixed_precision
from alf_like.runtime._replay import Replay
from alf_like.runtime._update_checks import (
    Gradients,
    check_followed,
    non_finite,
    unmoved_parameters,
)

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class LearnerSettings:
    summarize_grads_and_vars: bool
    debug_summaries: bool
    enable_amp: bool


@dataclasses.dataclass(frozen=True)
class _Variant:
    """What decides an update's control flow. Each value gets a graph of its own."""

    is_unroll: bool
    stepping: tuple[bool, ...]
    is_quiet: bool = False  # Without summaries, a graph drops the losses of resting optimizers.


class _TrainingMode:
    """`module.train()` for the length of a block, at a fraction of the cost."""

    def __init__(self, root: nn.Module, resting: list[nn.Module]) -> None:
        root.train()
        for module in resting:
            module.training = False
        training = [vars(module) for module in root.modules() if module.training]
        root.eval()
        self._flags = [flags for flags in training if not flags["training"]]

    def __enter__(self) -> None:
        for flags in self._flags:
            flags["training"] = True

    def __exit__(self, *exception: object) -> None:
        for flags in self._flags:
            flags["training"] = False


class Learner:
    """Owns the optimizers' state, and runs each whole update as one `Captured` step."""

    def __init__(
        self,
        agent: Agent,
        unroll: Unroll,
        replay: Replay | None,
        settings: LearnerSettings,
        progress: Progress,
        stream: Stream,
        mode: CaptureMode,
    ) -> None:
        self._agent = agent
        self._algorithm = algorithm = agent.algorithm
        self._unroll = unroll
        self._replay = replay
        self._prioritized = replay.prioritized if replay else None
        self._optional_parts = replay.optional_parts() if replay else {}
        self._settings = settings
        self._progress = progress
        self._stream = stream
        self._declarations = agent.declarations()
        self.groups = assign_parameters(algorithm, self._declarations)
        self._training_mode = _TrainingMode(algorithm, agent.resting)
        self._was_finite = torch.ones((), dtype=torch.bool)
        self._was_finite_array = self._was_finite.numpy()
        self._was_reached: dict[str, bool] = {}
        self._has_finished_an_iteration = False
        self._warned: set[str] = set()
        self._prepares = algorithm._overrides("prepare_batch")
        self._summarizes_rollout = algorithm._overrides("summarize_rollout")
        self._has_after_train_iter = algorithm._overrides("after_train_iter")
        self._periods = {group.period for group in self.groups} - {1}
        self._variants = [_Variant(kind, (True,) * len(self.groups)) for kind in (False, True)]
        self.update = Captured("the update", self._update, agent, stream, mode)

    def _variant(self, is_unroll: bool, number: int) -> _Variant:
        if not self._periods:
            return self._variants[is_unroll]
        stepping = tuple(number % group.period == 0 for group in self.groups)
        gains = len(self._periods) == 1 and not all(stepping)  # More would take too many graphs.
        return _Variant(is_unroll, stepping, gains and not summary.should_record_summaries())

    def trace(self) -> None:
        """Trace the next update ahead of time, if its batch does not come from eager code."""
        algorithm = type(self._algorithm)
        is_usual = algorithm.train_iter in (
            OnPolicyAlgorithm.train_iter,
            OffPolicyAlgorithm.train_iter,
        )
        if is_usual and (self._replay is None or not self._prepares):
            self.update.trace(self._variant(self._replay is None, self._progress.updates + 1))

    def train_from_unroll(self, unroll: Unroll | Experience) -> int:
        if isinstance(unroll, Unroll):
            self._run(True, None)
            return unroll.length * unroll._table.shape[1]
        self._run(True, unroll)
        return unroll.valid[1:].numel()

    def train_from_replay_buffer(self) -> int:
        assert self._replay is not None
        num_samples = 0
        for batch_samples in self._replay.batches():
            batch = None
            if self._prepares:
                with self._stream, torch.no_grad():
                    batch = self._algorithm.prepare_batch(self._replay.batch())
            self._run(False, batch)
            num_samples += batch_samples
        return num_samples

    def _run(self, is_unroll: bool, batch: Experience | None) -> None:
        self._progress.updates += 1
        variant = self._variant(is_unroll, self._progress.updates)
        if not self.update.is_compiled:
            self._gather_parameters()
        stream_state = self._stream.generator.get_state()
        self.update(variant, batch)
        if not self._was_finite_array:
            self._stream.generator.set_state(stream_state)
            with self._stream, summary._recording_to(None):
                batch = self._batch(variant, batch, again=True)
                with self._training_mode:
                    losses = self._reduction(variant, batch).losses()
                gradients = self._gradients(losses, variant.stepping)
                raise non_finite(losses, gradients, batch, self._progress)

    def _gather_parameters(self) -> None:
        for group in self.groups:
            group.gather_parameters()

    def _update(self, variant: _Variant, given: Experience | None) -> None:
        """One whole update. It only writes to tensors and calls `summary`."""
        if variant.is_quiet and summary.should_record_summaries():  # As while it is traced.
            with summary._recording_to(None):
                return self._update(variant, given)
        batch = self._batch(variant, given)
        with self._training_mode, torch.enable_grad():
            reduction = self._reduction(variant, batch)
            losses = reduction.losses()
            self._check_followed(losses)
            gradients = self._gradients(losses, variant.stepping)
        with torch.no_grad():
            self._apply(self._in_use(losses, variant.stepping), gradients)
            self._algorithm.after_update()
            if self._prioritized is not None and not variant.is_unroll:
                self._prioritized.note(reduction)
            if summary.should_record_summaries():
                summary.scalar("loss", total(losses.values()))
                self._summarize(reduction, losses, gradients)
                if self._settings.debug_summaries:
                    _summarize_batch(batch)

    def _batch(
        self, variant: _Variant, given: Experience | None, again: bool = False
    ) -> Experience:
        with torch.no_grad():
            if variant.is_unroll:
                unroll = self._agent.with_state(given or self._unroll.experience())
                return self._algorithm.preprocess_experience(unroll)
            assert self._replay is not None
            return given or self._replay.batch(again)

    def _reduction(self, variant: _Variant, batch: Experience) -> Reduction:
        with mixed_precision(self._agent.device, self._settings.enable_amp):
            info = self._algorithm.train_step(batch)
        if variant.is_unroll or self._replay is None:
            return Reduction(info, batch.valid, 0, len(batch.valid) - 1)
        window, prioritized = self._replay.buffer.window, self._prioritized
        importance = None if prioritized is None else prioritized.importance.to(self._agent.device)
        return Reduction(info, batch.valid, window.burn_in, window.num_trained, importance)

    def _check_followed(self, losses: dict[str, Tensor]) -> None:
        followed = followed_losses(self.groups, self._declarations, losses)
        # `warn_of_unmoved_parameters` covers an algorithm that has further losses.
        for group, names in () if self._has_after_train_iter else zip(self.groups, followed):
            check_followed(group, names, losses)

    def _in_use(self, losses: dict[str, Tensor], stepping: tuple[bool, ...]) -> dict[str, Tensor]:
        """`losses` without those that only resting optimizers follow."""
        if all(stepping):
            return losses
        followed = zip(followed_losses(self.groups, self._declarations, losses), stepping)
        used = {name: losses[name] for names, is_due in followed if is_due for name in names}
        return used or losses

    def _gradients(self, losses: dict[str, Tensor], stepping: tuple[bool, ...]) -> Gradients:
        """Each optimizer's gradient, of its own losses alone. All are taken before any step."""
        followed = followed_losses(self.groups, self._declarations, losses)
        jobs = [job for job, is_due in zip(zip(self.groups, followed), stepping) if is_due]
        gradients = []
        for group, names in jobs:
            self._was_reached.setdefault(group.name, False)
            loss = total(losses[name] for name in names) if names else None
            gradient = None if loss is None else group.gradient(loss, group is not jobs[-1][0])
            if gradient is not None:
                self._was_reached[group.name] = True
                gradients.append((group, gradient))
        return gradients

    def warn_of_unmoved_parameters(self) -> None:
        """Name, once, each optimizer that no loss has reached and each parameter without one."""
        if not self._has_finished_an_iteration:
            return
        for problem in unmoved_parameters(self._algorithm, self.groups, self._was_reached):
            if problem not in self._warned:
                self._warned.add(problem)
                _log.warning("%s", problem)

    def _apply(self, losses: dict[str, Tensor], gradients: Gradients) -> None:
        """Step every optimizer, or none if anything is not finite."""
        checked = total([*losses.values(), *(gradient.norm for _, gradient in gradients)])
        gate = None
        if self.update.is_compiled:
            self._was_finite.copy_(gate := checked.isfinite())
        else:  # Eager code can simply look, which is cheaper than gating every write.
            self._was_finite_array[...] = math.isfinite(checked.item())
        if gate is not None or self._was_finite_array:
            for group, gradient in gradients:
                group.apply(gradient, gate)

    def _summarize(
        self, reduction: Reduction, losses: dict[str, Tensor], gradients: Gradients
    ) -> None:
        for name, loss in losses.items():
            summary.scalar(f"loss/{name}", loss)
        for name, value in reduction.extras().items():
            summary.scalar(f"values/{name}", value)
        for group, gradient in gradients:
            summary.scalar(f"grad_norm/{group.name}", gradient.norm)
            if self._settings.summarize_grads_and_vars:
                for name, part in group.split(gradient.flat).items():
                    summary.histogram(f"summarize_grads/{name}", part)
                    summary.histogram(f"summarize_vars/{name}", group.parameters[name])

    def finish_iteration(self, unroll: Unroll) -> None:
        self._has_finished_an_iteration = True
        if self._summarizes_rollout and summary.should_record_summaries():
            with isolated_streams(), torch.no_grad():
                self._algorithm.summarize_rollout(self._agent.with_state(unroll.experience()))
        if self._has_after_train_iter:
            experience = self._agent.with_state(unroll.experience())
            rollout_info, unroll.rollout_info = unroll.rollout_info, None
            with self._stream, self._training_mode, torch.enable_grad():
                info = self._algorithm.after_train_iter(experience, rollout_info)
                if info is not None:
                    self._train_auxiliary(info, experience)

    def _train_auxiliary(self, info: LossInfo, experience: Experience) -> None:
        self._gather_parameters()
        reduction = Reduction(info, experience.valid, 0, len(experience.valid) - 1)
        losses = reduction.losses()
        iteration = self._progress.iteration + 1
        gradients = self._gradients(losses, self._variant(True, iteration).stepping)
        with torch.no_grad():
            self._apply(losses, gradients)
            if not self._was_finite_array:
                raise non_finite(losses, gradients, experience, self._progress)
            if summary.should_record_summaries():
                self._summarize(reduction, losses, gradients)

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizers": {group.name: group.state_dict() for group in self.groups},
            "trainable": {n: p.requires_grad for n, p in self._algorithm.named_parameters()},
            "update": self.update.state_dict(),
            **{name: part.state_dict() for name, part in self._optional_parts.items()},
            "stream": self._stream.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for group in self.groups:
            group.load_state_dict(state["optimizers"][group.name])
        for name, parameter in self._algorithm.named_parameters():
            parameter.requires_grad_(state["trainable"][name])
        self.update.load_state_dict(state["update"])
        for name in self._optional_parts.keys() & state.keys():
            self._optional_parts[name].load_state_dict(state[name])
        self._stream.load_state_dict(state["stream"])


def _summarize_batch(batch: Experience) -> None:
    named = {"reward": batch.reward, "action": batch.action, "rollout_info": batch.rollout_info}
    for name, leaf in flatten_with_names(named):
        summary.histogram(f"batch/{name}", leaf)
    summary.scalar("batch/valid_share", batch.valid)
