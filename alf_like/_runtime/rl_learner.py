"""The learner of RL. An update's `kind` is True for an unroll, and False for replay."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, cast

import torch

from alf_like._runtime.agent import Agent
from alf_like._runtime.learner import Learner, Outcome
from alf_like._runtime.losses import WindowReduction
from alf_like._runtime.precision import mixed_precision
from alf_like._runtime.replay import Replay
from alf_like.algorithms.base import OffPolicyAlgorithm, OnPolicyAlgorithm
from alf_like.core import _ranks, summary
from alf_like.core._streams import isolated_streams
from alf_like.core.nest import flatten_with_names
from alf_like.core.time_step import Experience, LossInfo
from alf_like.data.unroll import Unroll


class RLLearner(Learner):
    def __init__(self, agent: Agent, unroll: Unroll, replay: Replay | None, *rest: Any) -> None:
        super().__init__(agent, algorithm := agent.algorithm, *rest)
        self._unroll = unroll
        self._replay = replay
        self._prioritized = replay.prioritized if replay else None
        self._optional_parts = replay.optional_parts() if replay else {}
        self._runs_ahead = agent.device.type != "cpu" and bool(replay and replay.has_many_updates)
        self._prepares = algorithm._overrides("prepare_batch")
        self._summarizes_rollout = algorithm._overrides("summarize_rollout")
        self._has_further_losses = algorithm._overrides("after_train_iter")

    def trace(self) -> None:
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
        self.check_updates()
        return num_samples

    def _batch(self, kind: bool, given: Experience | None, again: bool = False) -> Experience:
        with torch.no_grad():
            if kind:
                unroll = self._agent.with_state(given or self._unroll.experience())
                with _ranks.pooling():
                    return self._algorithm.preprocess_experience(unroll)
            assert self._replay is not None
            return given or self._replay.batch(again)

    def _reductions(self, kind: bool, batch: Experience) -> Iterator[WindowReduction]:
        with mixed_precision(self._agent.device, self._settings.enable_amp), _ranks.pooling():
            info = self._algorithm.train_step(batch)
        if kind or self._replay is None:
            yield WindowReduction(info, batch.valid, 0, len(batch.valid) - 1)
            return
        window, prioritized = self._replay.buffer.window, self._prioritized
        importance = None if prioritized is None else prioritized.importance.to(self._agent.device)
        yield WindowReduction(info, batch.valid, window.burn_in, window.num_trained, importance)

    def _note(self, kind: bool, batch: Experience, outcome: Outcome) -> None:
        if self._prioritized is not None and not kind:
            self._prioritized.note(cast(WindowReduction, outcome.reductions[0]))

    def _summarize_batch(self, batch: Experience) -> None:
        named = {"reward": batch.reward, "action": batch.action, "rollout_info": batch.rollout_info}
        for name, leaf in flatten_with_names(named):
            summary.histogram(f"batch/{name}", leaf)
        summary.scalar("batch/valid_share", batch.valid)

    def finish_iteration(self, unroll: Unroll) -> None:
        self._has_finished_an_iteration = True
        if self._summarizes_rollout and summary.should_record_summaries():
            with isolated_streams(), torch.no_grad():
                self._algorithm.summarize_rollout(self._agent.with_state(unroll.experience()))
        if self._has_further_losses:
            experience = self._agent.with_state(unroll.experience())
            rollout_info, unroll.rollout_info = unroll.rollout_info, None
            with self._stream, self._training_mode, torch.enable_grad():
                info = self._algorithm.after_train_iter(experience, rollout_info)
                if _ranks.current().any(info is not None):
                    self._train_auxiliary(info, experience)

    def _train_auxiliary(self, info: LossInfo | None, experience: Experience) -> None:
        valid = experience.valid
        reductions = [] if info is None else [WindowReduction(info, valid, 0, len(valid) - 1)]
        stepping = self._variant(True, self._progress.iteration + 1).stepping
        outcome = self._differentiated(reductions, stepping)
        with torch.no_grad():
            self._apply(outcome, stepping)
            self.check_updates()
            if not self._was_finite_array:
                raise self._non_finite(outcome, experience)
            if reductions and summary.should_record_summaries():
                self._summarize(outcome)

    def state_dict(self) -> dict[str, Any]:
        parts = self._optional_parts.items()
        return super().state_dict() | {name: part.state_dict() for name, part in parts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for name in self._optional_parts.keys() & state.keys():
            self._optional_parts[name].load_state_dict(state[name])
