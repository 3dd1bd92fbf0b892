"""Updates on the latest unroll: an on-policy algorithm's, and that after `after_train_iter`."""

from collections.abc import Generator

import torch

from alf_like._capture.step import Captured, CaptureMode
from alf_like._runtime.agent import Agent
from alf_like._runtime.batches import Batches, BatchSource
from alf_like._runtime.learner import Learner
from alf_like._runtime.losses import Outcome, WindowReduction
from alf_like._runtime.update_summaries import summarize_steps
from alf_like.core import _ranks, summary
from alf_like.core._streams import Stream, isolated_streams
from alf_like.core.time_step import Experience, LossInfo
from alf_like.data.unroll import Unroll


class UnrollBatches(BatchSource):
    is_unroll = True

    def __init__(self, agent: Agent, unroll: Unroll, learner: Learner) -> None:
        self._agent, self._unroll, self._learner = agent, unroll, learner
        self._algorithm = agent.algorithm
        self._intrinsic = agent.algorithm._intrinsic_reward
        self._summarizes_rollout = agent.algorithm._overrides("summarize_rollout")
        self._has_further_losses = agent.algorithm._overrides("after_train_iter")

    def batches(self, unroll: Unroll | Experience) -> Generator[Batches]:
        if isinstance(unroll, Unroll):
            yield Batches(None, unroll.length * unroll._table.shape[1])
        else:
            yield Batches(unroll, unroll.valid[1:].numel())

    @torch.no_grad()
    def read(self, given: Experience | None, again: bool = False) -> Experience:
        unroll = self._agent.with_state(given or self._unroll.experience())
        with _ranks.pooling():
            if self._intrinsic is not None:
                unroll = self._intrinsic.add_to(unroll)
            return self._algorithm.preprocess_experience(unroll)

    def reduction(self, info: LossInfo, batch: Experience) -> WindowReduction:
        if self._intrinsic is not None:
            with _ranks.pooling():
                info = self._intrinsic.add_loss(info, batch, 0, len(batch.valid) - 1)
        return _over_unroll(info, batch)

    def note(self, batch: Experience, outcome: Outcome, summarize_batch: bool) -> None:
        if summarize_batch:
            summarize_steps(batch)

    def finish_iteration(self, unroll: Unroll) -> None:
        learner = self._learner
        learner.checks.has_finished_an_iteration = True
        if self._summarizes_rollout and summary.should_record_summaries():
            with isolated_streams(), torch.no_grad():
                self._algorithm.summarize_rollout(self._agent.with_state(unroll.experience()))
        if self._has_further_losses:
            steps = self._agent.with_state(unroll.experience())
            rollout_info, unroll.rollout_info = unroll.rollout_info, None
            with learner.stream, learner.training_mode, torch.enable_grad():
                info = self._algorithm.after_train_iter(steps, rollout_info)
                if _ranks.current().any(info is not None):
                    learner.step_on([] if info is None else [_over_unroll(info, steps)], steps)


def _over_unroll(info: LossInfo, steps: Experience) -> WindowReduction:
    return WindowReduction(info, steps.valid, 0, len(steps.valid) - 1)


def observing_step(
    agent: Agent, unroll: Unroll, stream: Stream, mode: CaptureMode
) -> Captured | None:
    """The step that shows the latest unroll to an intrinsic reward, if that keeps statistics."""
    module = agent.algorithm._intrinsic_reward
    if module is None or not module.overrides("observe"):
        return None

    def observe(*_: object) -> None:
        with torch.no_grad(), _ranks.pooling():
            module.observe(*agent.with_state(unroll.experience()).transitions())

    name = f"{type(module).__name__}.observe"
    return Captured(name, observe, agent, stream, CaptureMode(mode.enabled))
