"""Updates on the latest unroll: an on-policy algorithm's, and that after `after_train_iter`."""

from collections.abc import Generator

import torch

from alf_like._runtime.agent import Agent
from alf_like._runtime.learner import BatchSource, Learner, Outcome
from alf_like._runtime.losses import WindowReduction
from alf_like.core import _ranks, summary
from alf_like.core._streams import isolated_streams
from alf_like.core.nest import flatten_with_names
from alf_like.core.time_step import Experience, LossInfo
from alf_like.data.unroll import Unroll


class UnrollBatches(BatchSource):
    is_unroll = True

    def __init__(self, agent: Agent, unroll: Unroll, learner: Learner) -> None:
        self._agent, self._unroll, self._learner = agent, unroll, learner
        self._algorithm = agent.algorithm
        self._summarizes_rollout = agent.algorithm._overrides("summarize_rollout")
        self._has_further_losses = agent.algorithm._overrides("after_train_iter")

    def batches(self, unroll: Unroll | Experience) -> Generator[tuple[Experience | None, int]]:
        if isinstance(unroll, Unroll):
            yield None, unroll.length * unroll._table.shape[1]
        else:
            yield unroll, unroll.valid[1:].numel()

    @torch.no_grad()
    def read(self, given: Experience | None, again: bool = False) -> Experience:
        unroll = self._agent.with_state(given or self._unroll.experience())
        with _ranks.pooling():
            return self._algorithm.preprocess_experience(unroll)

    def reduction(self, info: LossInfo, batch: Experience) -> WindowReduction:
        return WindowReduction(info, batch.valid, 0, len(batch.valid) - 1)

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
                    learner.step_on([] if info is None else [self.reduction(info, steps)], steps)


def summarize_steps(batch: Experience) -> None:
    named = {"reward": batch.reward, "action": batch.action, "rollout_info": batch.rollout_info}
    for name, leaf in flatten_with_names(named):
        summary.histogram(f"batch/{name}", leaf)
    summary.scalar("batch/valid_share", batch.valid)
