"""The update, for every algorithm alike: read a batch, take the gradients, step the optimizers."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from alf_like._capture.step import Captured, CaptureMode
from alf_like._runtime import update_checks
from alf_like._runtime.agent import Agent
from alf_like._runtime.batches import BatchSource
from alf_like._runtime.losses import Outcome, Reduction, followed_losses, total
from alf_like._runtime.modes import TrainingMode
from alf_like._runtime.precision import mixed_precision
from alf_like._runtime.update_summaries import summarize_gradients, summarize_outcome
from alf_like.algorithms.base import Algorithm
from alf_like.core import _ranks, summary
from alf_like.core._streams import Stream
from alf_like.core._tracing import is_traced
from alf_like.core.schedulers import Progress
from alf_like.optimizers._assignment import Declaration, assign_parameters
from alf_like.optimizers._groups import Gradient, Gradients, ParameterGroup

Options = tuple[tuple[str, Hashable], ...]  # Further arguments of `train_step`.
Stepping = tuple[bool, ...]  # For each optimizer, whether it is its turn.


@dataclasses.dataclass(kw_only=True)
class LearnerSettings:
    enable_amp: bool = False
    debug_summaries: bool = False
    summarize_grads_and_vars: bool = False
    update_counter_every_mini_batch: bool = False


class _Variant(NamedTuple):
    """What decides an update's control flow. Each value gets a graph of its own."""

    source: BatchSource
    options: Options
    stepping: Stepping
    is_quiet: bool = False  # Without summaries, a graph drops the losses of resting optimizers.

    def __repr__(self) -> str:
        """Checkpoints name their graphs by this text, so it must never change."""
        kind = self.options if self.source.is_unroll is None else self.source.is_unroll
        return f"_Variant(kind={kind}, stepping={self.stepping}, is_quiet={self.is_quiet})"


class Learner:
    """Holds the optimizers' state from `begin` to `end`. Each update is one `Captured` step."""

    groups: list[ParameterGroup]

    def __init__(
        self,
        agent: Agent,
        algorithm: Algorithm,
        settings: LearnerSettings,
        progress: Progress,
        stream: Stream,
        mode: CaptureMode,
        runs_ahead: bool,
    ) -> None:
        self._agent, self._algorithm, self._settings = agent, algorithm, settings
        self._progress, self.stream, self._mode = progress, stream, mode
        self.finite = update_checks.FiniteCheck(progress, agent.device, runs_ahead)
        self._stream_now = stream.state.numpy()
        self._stream_before = self._stream_now.copy()
        self.end()

    def begin(self, declarations: list[Declaration], resting: Sequence[nn.Module]) -> None:
        """Give the parameters that are trainable now to fresh optimizers."""
        update_checks.check_parameters(self._algorithm)
        self._declarations = declarations
        self.groups = assign_parameters(self._algorithm, declarations)
        self.checks = update_checks.GradientCheck(self._algorithm, self.groups)
        self.training_mode = TrainingMode(self._algorithm, [*self._agent.resting, *resting])
        self._periods = {group.period for group in self.groups} - {1}
        self.cycle = math.lcm(*self._periods)
        all_stepping = (True,) * len(self.groups)
        self._usual_variant = functools.cache(functools.partial(_Variant, stepping=all_stepping))

    def end(self) -> None:
        """Free the optimizers' state and the graphs."""
        self.groups = []
        self.checks = update_checks.GradientCheck(self._algorithm, self.groups)
        self.update = Captured("the update", self._update, self._agent, self.stream, self._mode)

    def trace(self, source: BatchSource) -> None:
        """Trace the next update ahead of time. Its source must give None to `read`."""
        self.update.trace(self._variant(source, (), self._progress.updates + 1))

    def train(self, source: BatchSource, *arguments: Any, options: Options = ()) -> int:
        """An update for each of the source's batches, up to a stop. Counts their samples."""
        batches, num_samples, has_stopped = source.batches(*arguments), 0, False
        try:
            for given, count, times in batches:
                done = 0
                while done < times and not has_stopped:
                    made, has_stopped = self.step(source, given, options, times - done)
                    done += made
                num_samples += count * done // times
        finally:
            batches.close()
        self.finite.catch_up()
        return num_samples

    def step(
        self, source: BatchSource, given: Any, options: Options = (), most: int = 1
    ) -> tuple[int, bool]:
        """Up to `most` updates as one loop. Returns how many, and whether the algorithm stops."""
        progress = self._progress
        progress.updates += 1
        variant = self._variant(source, options, progress.updates)
        are_counted = self._settings.update_counter_every_mini_batch
        if self._periods or (are_counted and summary.should_record_summaries()):
            most = 1
        self.note_stream()
        done = self.update.run_some(variant, given, most, self.finite.has_passed)
        has_stopped = self.finite.take_stop()
        progress.updates += done - has_stopped - 1
        self.check_finite(variant, given, done)
        return done - has_stopped, has_stopped

    def note_stream(self) -> None:
        self._stream_before[:] = self._stream_now

    def check_finite(self, variant: _Variant, given: Any, done: int) -> None:
        """After `done` updates since `note_stream`. A bad one runs again, to name the cause."""
        if self.finite.passed:
            return
        self._stream_now[:] = self._stream_before
        with self.stream, summary._recording_to(None):
            for _ in range(done):  # All but the last only move the stream on.
                batch = variant.source.read(given, again=True)
                with self.training_mode:
                    outcome = self._outcome(variant, batch)
            raise self._non_finite(outcome, batch)

    def next_variants(self, source: BatchSource) -> list[_Variant]:
        """Those of the next `cycle` updates, after which they come again."""
        first = self._progress.updates + 1
        return [self._variant(source, (), first + number) for number in range(self.cycle)]

    def step_on(self, reductions: list[Reduction], batch: Any) -> None:
        """An eager step on the losses of `after_train_iter`. Periods count iterations here."""
        stepping = self._stepping(self._progress.iteration + 1)
        outcome = self._differentiate(reductions, stepping, is_complete=False)
        self._apply(outcome, stepping)
        self.finite.catch_up()
        if not self.finite.passed:
            raise self._non_finite(outcome, batch)
        if reductions and summary.should_record_summaries():
            summarize_outcome(outcome, self._settings.summarize_grads_and_vars)

    def _stepping(self, number: int) -> Stepping:
        return tuple(number % group.period == 0 for group in self.groups)

    def _variant(self, source: BatchSource, options: Options, number: int) -> _Variant:
        if not self._periods:
            return self._usual_variant(source, options)
        stepping = self._stepping(number)
        gains = len(self._periods) == 1 and not all(stepping)  # More would take too many graphs.
        return _Variant(source, options, stepping, gains and not summary.should_record_summaries())

    # The update. It only writes to tensors and calls `summary`, so a graph can stand in for it.

    def _update(self, variant: _Variant, given: Any) -> None:
        if variant.is_quiet and summary.should_record_summaries():  # As while it is traced.
            with summary._recording_to(None):
                return self._update(variant, given)
        batch = variant.source.read(given)
        with self.training_mode:  # A module's `eval` may fold its weights into others.
            outcome = self._outcome(variant, batch)
            self._apply(outcome, variant.stepping)
        is_summarized = summary.should_record_summaries()
        with torch.no_grad():
            self._algorithm.after_update()
            variant.source.note(batch, outcome, is_summarized and self._settings.debug_summaries)
            if is_summarized:
                summary.scalar("loss", total(outcome.losses.values()))
                summarize_outcome(outcome, self._settings.summarize_grads_and_vars)

    def _outcome(self, variant: _Variant, batch: Any) -> Outcome:
        with torch.enable_grad():
            return self._differentiate(self._reductions(variant, batch), variant.stepping)

    def _reductions(self, variant: _Variant, batch: Any) -> Iterator[Reduction]:
        for part in batch if isinstance(batch, list) else [batch]:
            with mixed_precision(self._agent.device, self._settings.enable_amp), _ranks.pooling():
                info = self._algorithm.train_step(part, **dict(variant.options))
                stops = update_checks.stop_of(self._algorithm, part, info)
            reduction = variant.source.reduction(info, part)
            reduction.stops = stops
            yield reduction

    def _differentiate(
        self, given: Iterable[Reduction], stepping: Stepping, is_complete: bool = True
    ) -> Outcome:
        """The means over the valid steps of all reductions, as one large batch would have them."""
        means, gradients, reductions, _ = Outcome({}, [], [], [])
        for reduction in given:
            losses, share = reduction.losses(), None
            if is_complete:
                self.checks.check_losses(self._followed(losses), losses)
            reductions.append(reduction)
            if len(reductions) > 1:
                share = reduction.count / total(r.count for r in reductions).clamp(min=1)
            weighted, step = self._weighted(losses, share, reductions)
            onto = {} if step is None else {group: (old, step) for group, old in gradients}
            gradients = self._gradients(weighted, stepping, onto)
            if share is not None:
                losses = {n: means[n].detach().lerp(v.detach(), share) for n, v in losses.items()}
            means = losses
        return Outcome(means, gradients, reductions, self._in_use(means, stepping))

    def _weighted(
        self, losses: dict[str, Tensor], share: Tensor | None, reductions: list[Reduction]
    ) -> tuple[dict[str, Tensor], Tensor | None]:
        """The losses to differentiate, and their share. Several ranks weigh them otherwise."""
        return losses, share

    def _followed(self, losses: dict[str, Tensor]) -> list[list[str]]:
        return followed_losses(self.groups, self._declarations, losses)

    def _gradients(
        self,
        losses: dict[str, Tensor],
        stepping: Stepping,
        onto: Mapping[ParameterGroup, tuple[Gradient, Tensor]],
    ) -> Gradients:
        """Each optimizer's gradient, of its own losses alone. All are taken before any step."""
        jobs = list(itertools.compress(zip(self.groups, self._followed(losses)), stepping))
        if is_traced() or not self.checks.has_finished_an_iteration:
            update_checks.check_checkpointing(losses.values())
        gradients = []
        for group, names in jobs:
            loss = total(losses[name] for name in names) if names else None
            is_last = group is jobs[-1][0]
            gradient = None if loss is None else group.gradient(loss, not is_last, onto.get(group))
            if gradient is not None:
                gradients.append((group, gradient))
        return gradients

    def _in_use(self, losses: dict[str, Tensor], stepping: Stepping) -> list[Tensor]:
        due = () if all(stepping) else itertools.compress(self._followed(losses), stepping)
        return list(({name: losses[name] for names in due for name in names} or losses).values())

    @torch.no_grad()
    def _apply(self, outcome: Outcome, stepping: Stepping) -> None:
        """Step every optimizer whose turn it is, or none if anything is not finite."""
        gradients = outcome.gradients
        checked = total([*outcome.in_use, *(gradient.norm for _, gradient in gradients)])
        if self._settings.summarize_grads_and_vars and summary.should_record_summaries():
            summarize_gradients(gradients)  # Before they are clipped.
        self.checks.note_turns(itertools.compress(self.groups, stepping), gradients)
        stops = outcome.reductions[-1].stops if outcome.reductions else None
        gate = self.finite.gate(checked, stops, is_traced() or self.update.is_compiled)
        if gate is not None or self.finite.passed:
            for group, gradient in gradients:
                group.apply(gradient, gate)

    def _non_finite(self, outcome: Outcome, batch: Any) -> update_checks.NonFiniteUpdate:
        return update_checks.non_finite(outcome.losses, outcome.gradients, batch, self._progress)

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizers": {group.name: group.state_dict() for group in self.groups},
            "history": {g.name: [s.history() for s in g.segments.values()] for g in self.groups},
            "trainable": {n: p.requires_grad for n, p in self._algorithm.named_parameters()},
            "update": self.update.state_dict(),
            "stream": self.stream.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for group in self.groups:
            history = state.get("history", {}).get(group.name, ())
            group.load_state_dict(state["optimizers"][group.name], history)
        for name, parameter in self._algorithm.named_parameters():
            parameter.requires_grad_(state["trainable"][name])
        self.update.load_state_dict(state["update"])
        self.stream.load_state_dict(state["stream"])
