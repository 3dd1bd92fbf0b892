"""The update: masks, differentiates, clips and steps, for every algorithm alike."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from alf_like._capture.step import Captured, CaptureMode
from alf_like._runtime.agent import Agent
from alf_like._runtime.losses import Reduction, followed_losses, total
from alf_like._runtime.modes import TrainingMode
from alf_like._runtime.pooling import pooled, running_statistics, weight_of
from alf_like._runtime.update_checks import (
    Gradients,
    NonFiniteUpdate,
    check_checkpointing,
    check_followed,
    check_parameters,
    non_finite,
    unmoved_parameters,
)
from alf_like.algorithms.base import Algorithm
from alf_like.core import _ranks, summary
from alf_like.core._streams import Stream
from alf_like.core._tracing import is_traced
from alf_like.core.errors import TrainingError
from alf_like.core.schedulers import Progress
from alf_like.optimizers._groups import Declaration, Gradient, ParameterGroup, assign_parameters

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class LearnerSettings:
    summarize_grads_and_vars: bool
    debug_summaries: bool
    enable_amp: bool


class _Variant(NamedTuple):
    """What decides an update's control flow. Each value gets a graph of its own."""

    kind: Hashable  # What a kind of learner tells apart.
    stepping: tuple[bool, ...]
    is_quiet: bool = False  # Without summaries, a graph drops the losses of resting optimizers.


class Outcome(NamedTuple):
    """The losses and gradients of an update, and the batches that they are means over.

    With several ranks the gradients are those of all, and so is `pooled_loss`: the sum of the
    losses that are in use.
    """

    losses: dict[str, Tensor]
    gradients: Gradients
    reductions: list[Reduction]
    pooled_loss: Tensor | None = None

    def extra(self, name: str) -> Tensor | None:
        values: Any = [reduction.extra(name) for reduction in self.reductions]
        if len(values) == 1 or values[0] is None:
            return values[0]
        counts = [reduction.count for reduction in self.reductions]
        return total(map(torch.mul, values, counts)) / total(counts).clamp(min=1)


class Learner:
    """Holds the optimizers' state from `begin` to `end`. Each update is one `Captured` step.

    A subclass says where an update's batch comes from, and what its losses are.

    Attributes:
        flags: Two numbers that travel with the ranks' gradients, to save a message of their own.
            After an update, each is above 0 if it was on any rank.
    """

    groups: list[ParameterGroup]
    update: Captured

    def __init__(
        self,
        agent: Agent,
        algorithm: Algorithm,
        settings: LearnerSettings,
        progress: Progress,
        stream: Stream,
        mode: CaptureMode,
    ) -> None:
        self._agent = agent
        self._algorithm = algorithm
        self._settings = settings
        self._progress = progress
        self._stream = stream
        self._mode = mode
        self._has_peers = _ranks.current().size > 1
        self.flags = torch.zeros(2)
        self._was_finite = torch.ones((), dtype=torch.bool)
        self._was_finite_array = self._was_finite.numpy()
        # With this, a GPU is given the next update before it is asked about the last.
        self._runs_ahead = False
        self._num_skipped = torch.zeros((), dtype=torch.int64, device=agent.device)
        self._has_finished_an_iteration = False
        self._has_further_losses = False
        self._warned: set[str] = set()
        self.end()

    def begin(self, declarations: list[Declaration], resting: Sequence[nn.Module]) -> None:
        """Give the parameters that are trainable now to fresh optimizers."""
        self._declarations = declarations
        check_parameters(self._algorithm)
        self.groups = assign_parameters(self._algorithm, declarations)
        self._training_mode = TrainingMode(self._algorithm, [*self._agent.resting, *resting])
        with self._training_mode:
            self._statistics = [s for m, s in running_statistics(self._algorithm) if m.training]
        self._periods = {group.period for group in self.groups} - {1}
        all_stepping = (True,) * len(self.groups)
        self._usual_variant = functools.cache(lambda kind: _Variant(kind, all_stepping))

    def end(self) -> None:
        """Free the optimizers' state and the graphs."""
        self.groups = []
        self.update = Captured("the update", self._update, self._agent, self._stream, self._mode)

    # What a kind of learner provides.

    def trace(self) -> None:
        """Trace the next update ahead of time, if its batch does not come from eager code."""

    def _batch(self, kind: Any, given: Any, again: bool = False) -> Any:
        return given

    def _reductions(self, kind: Any, batch: Any) -> Iterator[Reduction]:
        """Call `train_step`. With several calls, the update accumulates their gradients."""
        raise NotImplementedError

    def _note(self, kind: Any, batch: Any, outcome: Outcome) -> None:
        """The last part of an update."""

    def _summarize_batch(self, batch: Any) -> None:
        raise NotImplementedError

    # The update.

    def _variant(self, kind: Hashable, number: int) -> _Variant:
        if not self._periods:
            return self._usual_variant(kind)
        stepping = tuple(number % group.period == 0 for group in self.groups)
        gains = len(self._periods) == 1 and not all(stepping)  # More would take too many graphs.
        return _Variant(kind, stepping, gains and not summary.should_record_summaries())

    def _run(self, kind: Hashable, batch: Any) -> None:
        self._progress.updates += 1
        variant = self._variant(kind, self._progress.updates)
        stream_state = self._stream.generator.get_state()
        self.update(variant, batch)
        if not self._was_finite_array:
            self._stream.generator.set_state(stream_state)
            with self._stream, summary._recording_to(None):
                batch = self._batch(kind, batch, again=True)
                with self._training_mode:
                    raise self._non_finite(self._outcome(variant, batch), batch)

    def check_updates(self) -> None:
        """Stop the run if one of those that it has not waited for was not finite."""
        if self._runs_ahead and (count := int(self._num_skipped)):
            first = self._progress.updates - count + 1
            raise TrainingError(
                f"a loss or a gradient is not finite, at update {first}. No update has been "
                "applied since. With TrainerConfig.compile = False, the run names it and saves its "
                "batch."
            )

    def _non_finite(self, outcome: Outcome, batch: Any) -> Exception:
        """That of the first rank whose own loss is at fault, if there is one."""
        error = non_finite(outcome.losses, outcome.gradients, batch, self._progress)
        if not self._has_peers:
            return error
        ranks = _ranks.current()
        are_fine = ranks.gather(all(loss.isfinite() for loss in outcome.losses.values()))
        culprit = 0 if all(are_fine) else are_fine.index(False)
        message, saved = ranks.gather(ranks.rank == culprit and (str(error), error.batch))[culprit]  # type: ignore[misc]
        return NonFiniteUpdate(f"on rank {culprit}, " * (not all(are_fine)) + message, saved)

    def _update(self, variant: _Variant, given: Any) -> None:
        """One whole update. It only writes to tensors and calls `summary`."""
        if variant.is_quiet and summary.should_record_summaries():  # As while it is traced.
            with summary._recording_to(None):
                return self._update(variant, given)
        batch = self._batch(variant.kind, given)
        with self._training_mode:  # A module's `eval` may fold its weights into others.
            outcome = self._outcome(variant, batch)
            self._apply(outcome, variant.stepping)
        with torch.no_grad():
            self._algorithm.after_update()
            self._note(variant.kind, batch, outcome)
            if summary.should_record_summaries():
                summary.scalar("loss", total(outcome.losses.values()))
                self._summarize(outcome)
                if self._settings.debug_summaries:
                    self._summarize_batch(batch)

    def _outcome(self, variant: _Variant, batch: Any) -> Outcome:
        with torch.enable_grad():
            reductions = self._reductions(variant.kind, batch)
            return self._differentiated(reductions, variant.stepping, self._check_followed)

    def _differentiated(
        self,
        given: Iterable[Reduction],
        stepping: tuple[bool, ...],
        check: Callable[[dict[str, Tensor]], None] = lambda losses: None,
    ) -> Outcome:
        """The means over the valid steps of all reductions, as one large batch would have them."""
        means, gradients, reductions, _ = Outcome({}, [], [])
        for reduction in given:
            losses, share = reduction.losses(), None
            check(losses)
            reductions.append(reduction)
            if len(reductions) > 1:
                share = reduction.count / total(r.count for r in reductions).clamp(min=1)
            followed, step = losses, share
            if self._has_peers:  # The weight comes before the gradient, which may cross ranks.
                weight = weight_of(reduction.count)
                followed = {name: loss * weight for name, loss in losses.items()}
                step = None if share is None else torch.full_like(share, 1 / len(reductions))
            onto = {} if step is None else {g: (old, step) for g, old in gradients}
            gradients = self._gradients(followed, stepping, onto)
            if share is not None:
                losses = {n: means[n].detach().lerp(v.detach(), share) for n, v in losses.items()}
            means = losses
        outcome = Outcome(means, gradients, reductions)
        return self._pooled(outcome, stepping) if self._has_peers else outcome

    @torch.no_grad()
    def _pooled(self, outcome: Outcome, stepping: tuple[bool, ...]) -> Outcome:
        due = list(itertools.compress(self.groups, stepping))
        nothing = torch.zeros((), device=self._agent.device)  # A rank may have no loss at all.
        loss = total([nothing, *self._in_use(outcome.losses, stepping).values()])
        counts = [reduction.count for reduction in outcome.reductions] or [nothing]
        weight = total(map(weight_of, counts)) / len(counts)
        statistics = [*self._statistics, self.flags.to(weight.device)]
        gradients, loss = pooled(due, outcome.gradients, loss, weight, statistics)
        self.flags.copy_(statistics[-1])
        return outcome._replace(gradients=gradients, pooled_loss=loss)

    def _check_followed(self, losses: dict[str, Tensor]) -> None:
        followed = followed_losses(self.groups, self._declarations, losses)
        # `warn_of_unmoved_parameters` covers an algorithm that has further losses.
        for group, names in () if self._has_further_losses else zip(self.groups, followed):
            check_followed(group, names, losses)

    def _in_use(self, losses: dict[str, Tensor], stepping: tuple[bool, ...]) -> dict[str, Tensor]:
        """`losses` without those that only resting optimizers follow."""
        if all(stepping):
            return losses
        followed = zip(followed_losses(self.groups, self._declarations, losses), stepping)
        used = {name: losses[name] for names, is_due in followed if is_due for name in names}
        return used or losses

    def _gradients(
        self,
        losses: dict[str, Tensor],
        stepping: tuple[bool, ...],
        onto: Mapping[ParameterGroup, tuple[Gradient, Tensor]],
    ) -> Gradients:
        """Each optimizer's gradient, of its own losses alone. All are taken before any step."""
        followed = followed_losses(self.groups, self._declarations, losses)
        if is_traced() or not self._has_finished_an_iteration:
            check_checkpointing(losses.values())
        jobs = [job for job, is_due in zip(zip(self.groups, followed), stepping) if is_due]
        gradients = []
        for group, names in jobs:
            loss = total(losses[name] for name in names) if names else None
            is_last = group is jobs[-1][0]
            gradient = None if loss is None else group.gradient(loss, not is_last, onto.get(group))
            if gradient is not None:
                gradients.append((group, gradient))
        return gradients

    def warn_of_unmoved_parameters(self) -> None:
        """Name, once, each optimizer that no loss has reached and each parameter without one."""
        check_parameters(self._algorithm)
        if not self._has_finished_an_iteration:
            return
        for problem in unmoved_parameters(self._algorithm, self.groups):
            if problem not in self._warned:
                self._warned.add(problem)
                _log.warning("%s", problem)

    @torch.no_grad()
    def _apply(self, outcome: Outcome, stepping: tuple[bool, ...]) -> None:
        """Step every optimizer, or none if anything is not finite."""
        gradients, loss = outcome.gradients, outcome.pooled_loss
        losses = self._in_use(outcome.losses, stepping).values() if loss is None else [loss]
        checked = total([*losses, *(gradient.norm for _, gradient in gradients)])
        if self._settings.summarize_grads_and_vars and summary.should_record_summaries():
            for group, gradient in gradients:  # Before they are clipped.
                for name, part in group.split(gradient.flat).items():
                    summary.histogram(f"summarize_grads/{name}", part)
        for group in itertools.compress(self.groups, stepping):
            group.note_turn(any(group is reached for reached, _ in gradients))
        gate, is_compiled = None, is_traced() or self.update.is_compiled
        if is_compiled and self._runs_ahead:
            gate = checked.isfinite() & (self._num_skipped == 0)
            self._num_skipped.add_(~gate)
        elif is_compiled:
            self._was_finite.copy_(gate := checked.isfinite())
        else:  # Eager code can simply look, which is cheaper than gating every write.
            self._was_finite_array[...] = math.isfinite(checked.item())
        if gate is not None or self._was_finite_array:
            for group, gradient in gradients:
                group.apply(gradient, gate)

    def _summarize(self, outcome: Outcome) -> None:
        for name, loss in outcome.losses.items():
            summary.scalar(f"loss/{name}", loss)
        for name in outcome.reductions[0].extra_names:
            summary.scalar(f"values/{name}", outcome.extra(name))
        for group, gradient in outcome.gradients:
            summary.scalar(f"grad_norm/{group.name}", gradient.norm)
            if self._settings.summarize_grads_and_vars:
                for name, parameter in group.parameters.items():
                    summary.histogram(f"summarize_vars/{name}", parameter)

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizers": {group.name: group.state_dict() for group in self.groups},
            "history": {group.name: group.history() for group in self.groups},
            "trainable": {n: p.requires_grad for n, p in self._algorithm.named_parameters()},
            "update": self.update.state_dict(),
            "stream": self._stream.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for group in self.groups:
            group.load_state_dict(state["optimizers"][group.name])
            group.load_history(state.get("history", {}).get(group.name, ()))
        for name, parameter in self._algorithm.named_parameters():
            parameter.requires_grad_(state["trainable"][name])
        self.update.load_state_dict(state["update"])
        self._stream.load_state_dict(state["stream"])
