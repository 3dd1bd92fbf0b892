"""The stage that trains a `SupervisedAlgorithm`, an epoch at a time."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from alf_like._capture.guard.python_state import leaving_no_trace
from alf_like._capture.step import CaptureMode
from alf_like._distributed.learner import DataParallelLearner
from alf_like._runtime.agent import Agent
from alf_like._runtime.batches.samples import SampleBatches
from alf_like._runtime.inference import prepared_batch
from alf_like.algorithms.supervised import SupervisedAlgorithm
from alf_like.core._streams import Stream, derive_seed
from alf_like.core.batch import Batch
from alf_like.core.errors import ConfigError
from alf_like.trainers._evaluation.samples import SampleEvaluator, score_of
from alf_like.trainers._session import Session
from alf_like.trainers._stages.dataset import Dataset
from alf_like.trainers._stages.stage import Hooks, Stage, build_learner
from alf_like.trainers.phase import Phase


class SupervisedStage(Stage):
    algorithm: SupervisedAlgorithm

    def __init__(
        self,
        session: Session,
        phase: Phase,
        agent: Agent,
        algorithm: SupervisedAlgorithm,
        dataset: Dataset,
        mode: CaptureMode,
        hooks: Hooks,
    ) -> None:
        self.phase, self.algorithm, self._agent = phase, algorithm, agent
        self._session, self._ranks, self._hooks = session, session.ranks, hooks
        self._dataset, self._epochs = dataset, dataset.epochs
        self._batch_size = phase.mini_batch_size or session.config.mini_batch_size
        if (least := min(self._batch_size, len(dataset.data.train))) < self._ranks.size:
            raise ConfigError(
                f"a batch of {least} cannot be shared among {self._ranks.size} ranks. "
                "TrainerConfig.mini_batch_size counts the samples of all ranks: raise it, or use "
                "fewer ranks.",
                "TrainerConfig.mini_batch_size",
            )
        seed = derive_seed(self._ranks.own_seed(session.start.seed), "learning", phase.name)
        self.learner = build_learner(session, agent, algorithm, Stream(seed), mode, True)
        self.batches = SampleBatches(algorithm, dataset.epochs, agent.device)
        self._evaluator = SampleEvaluator(session, agent, algorithm, dataset)
        if not session.start.has_checkpoint:
            dataset.show_to(algorithm, self._batch_size, agent.device)

    @property
    def moment(self) -> str:
        return f"after epoch {self._session.progress.iteration:,}"

    def begin(self) -> None:
        self.algorithm._supervision = self
        self._epochs.batch_size = self._batch_size
        self._epochs.uses_unlabeled = self.algorithm.uses_unlabeled

    def train_epoch(self, options: dict[str, Any]) -> int:
        learner, flags = self.learner, None

        def between_updates() -> None:
            learner.checks.has_finished_an_iteration = True
            self._hooks.after_update(None if flags is None else bool(flags[1] > 0))

        with contextlib.closing(self._epochs.updates()) as left:
            updates: Iterator[list[Batch]] = left
            if isinstance(learner, DataParallelLearner):
                updates = self._read_ahead(left, flags := learner.flags.numpy())
            given = tuple(sorted(options.items()))
            num_samples = learner.train(self.batches, updates, between_updates, options=given)
        learner.checks.has_finished_an_iteration = True
        return num_samples

    def _read_ahead(
        self, updates: Iterator[list[Batch]], flags: np.ndarray[Any, Any]
    ) -> Iterator[list[Batch]]:
        """Ranks read one update ahead, so that all they have to agree on rides on the gradients."""
        dataset = self._dataset
        upcoming, may_have_failed = dataset.attempt(updates.__next__), True
        while True:
            if may_have_failed:
                dataset.raise_first(
                    self._ranks.gather(isinstance(upcoming, Exception) and upcoming)
                )
            current, upcoming = upcoming, dataset.attempt(lambda: next(updates, None))
            flags[:] = isinstance(upcoming, Exception), self._session.interrupts.is_due()
            yield current
            may_have_failed = flags[0] > 0

    def try_once(self) -> None:
        with contextlib.closing(self._epochs.updates()) as updates:
            first = next(updates)[0]
        self.learner.step(self.batches, [prepared_batch(self.algorithm, first, self._agent.device)])
        self._evaluator.measure_batch(first, 0, {})

    def tags(self) -> list[str]:
        """All that `stop_metric` may name."""
        evaluated = self._evaluator.tags() if self._session.config.evaluate else []
        return evaluated + [f"train/Metrics/{name}" for name in ("Loss", "Accuracy", "Samples")]

    def metrics(self) -> dict[str, float]:
        """The means over this epoch so far."""
        self.learner.finite.catch_up()
        found: dict[str, float] = {"Metrics/Samples": self._session.progress.samples}
        self._ranks.sum_(running := self.batches.running.to("cpu", copy=True))
        rows = zip(("Metrics/Loss", "Metrics/Accuracy"), (1, 100), running.tolist())
        return found | {tag: scale * total / count for tag, scale, (total, count) in rows if count}

    def evaluate(self) -> tuple[dict[str, float], float | None]:
        with leaving_no_trace(self._agent):
            results = {tag: float(value) for tag, value in self.algorithm.evaluate().items()}
        return results, score_of(results) if self.algorithm is self._agent.algorithm else None

    def measure(self, options: dict[str, Any]) -> dict[str, float]:
        return self._evaluator.measure(options)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"running": self.batches.running.clone()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.batches.running.copy_(state["running"])
