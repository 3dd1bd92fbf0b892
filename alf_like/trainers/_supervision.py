"""Trains a `SupervisedAlgorithm` for an epoch at a time, and measures it on held-out samples."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from alf_like._capture.guard.python_state import leaving_no_trace
from alf_like._runtime.agent import Agent
from alf_like._runtime.inference import predicted, prepared
from alf_like._runtime.supervised_learner import SupervisedLearner
from alf_like.algorithms.supervised import SupervisedAlgorithm
from alf_like.core import _ranks, summary
from alf_like.core._streams import derive_seed
from alf_like.core.batch import Batch
from alf_like.core.errors import ConfigError
from alf_like.core.schedulers import Progress
from alf_like.core.timing import record_time
from alf_like.data._loading.fetcher import Job
from alf_like.data.samples import Samples
from alf_like.trainers._dataset import Dataset
from alf_like.trainers._evaluation import confusion

_SPLITS = ("validation", "test")


class Supervision:
    """
    Args:
        safe_point: Called between two updates of an epoch. With several ranks, it is told whether
            `is_asked` was true on any.
    """

    def __init__(
        self,
        agent: Agent,
        algorithm: SupervisedAlgorithm,
        dataset: Dataset,
        learner: SupervisedLearner,
        batch_size: int,
        progress: Progress,
        safe_point: Callable[[bool | None], None],
        is_asked: Callable[[], bool],
    ) -> None:
        self._agent, self._algorithm, self._learner = agent, algorithm, learner
        self._dataset, self._epochs, self._progress = dataset, dataset.epochs, progress
        self._batch_size = batch_size
        self._safe_point, self._is_asked = safe_point, is_asked
        self._ranks = _ranks.current()
        if (least := min(batch_size, len(dataset.data.train))) < self._ranks.size:
            raise ConfigError(
                f"a batch of {least} cannot be shared among {self._ranks.size} ranks. "
                "TrainerConfig.mini_batch_size counts the samples of all ranks: raise it, or use "
                "fewer ranks.",
                "TrainerConfig.mini_batch_size",
            )
        self._measures_itself = type(algorithm).evaluate_batch != SupervisedAlgorithm.evaluate_batch

    def begin(self) -> None:
        self._algorithm._supervision = self
        self._epochs.batch_size = self._batch_size
        self._epochs.uses_unlabeled = self._algorithm.uses_unlabeled

    def train_epoch(self, options: dict[str, Any]) -> int:
        epochs, first = self._epochs, self._progress.samples
        if not epochs.position:
            self._learner.running.zero_()
        with contextlib.closing(epochs.updates()) as updates:
            (self._train_alone if self._ranks.size == 1 else self._train_together)(updates, options)
        self._learner.check_updates()
        return self._progress.samples - first

    def _train_alone(self, updates: Iterator[list[Batch]], options: dict[str, Any]) -> None:
        while True:
            with record_time("time/load"):
                batches = list(map(self._prepared, next(updates)))
            if not self._update(batches, options):
                return
            self._safe_point(None)

    def _train_together(self, updates: Iterator[list[Batch]], options: dict[str, Any]) -> None:
        """Ranks read one update ahead, so that all they have to agree on rides on the gradients."""
        dataset, flags = self._dataset, self._learner.flags.numpy()
        upcoming, may_have_failed = dataset.attempt(updates.__next__), True
        while True:
            if may_have_failed:
                dataset.raise_first(
                    self._ranks.gather(isinstance(upcoming, Exception) and upcoming)
                )
            with record_time("time/load"):
                batches = list(map(self._prepared, upcoming))
                upcoming = dataset.attempt(lambda: next(updates, None))
            flags[:] = isinstance(upcoming, Exception), self._is_asked()
            if not self._update(batches, options):
                return
            may_have_failed, is_asked = (flags > 0).tolist()
            self._safe_point(is_asked)

    def _update(self, batches: list[Batch], options: dict[str, Any]) -> bool:
        """Returns whether the epoch goes on."""
        with record_time("time/train"):
            self._learner.train_on(batches, options)
        self._epochs.note_update()
        return self._epochs.position > 0

    def try_one_batch(self) -> None:
        with contextlib.closing(self._epochs.updates()) as updates:
            first = next(updates)[0]
        self._learner.train_on([self._prepared(first)], {})
        self._measure_batch(first, 0, {})

    def _prepared(self, raw: Batch) -> Batch:
        algorithm, device = self._algorithm, self._agent.device
        inputs, unlabeled = (prepared(algorithm, x, device) for x in (raw.inputs, raw.unlabeled))
        return Batch(inputs, raw.targets.to(device, non_blocking=True), unlabeled)

    def metrics(self) -> dict[str, float]:
        """The means over this epoch so far."""
        self._learner.check_updates()
        found: dict[str, float] = {"Metrics/Samples": self._progress.samples}
        self._ranks.sum_(running := self._learner.running.to("cpu", copy=True))
        rows = zip(("Metrics/Loss", "Metrics/Accuracy"), (1, 100), running.tolist())
        return found | {tag: scale * total / count for tag, scale, (total, count) in rows if count}

    def tags(self, evaluates: bool) -> list[str]:
        """All that `stop_metric` may name."""
        data = self._dataset.data
        has_accuracy = bool(data.format.class_names) or self._measures_itself
        kinds = ["loss", "uncertainty", *["acc"] * has_accuracy]
        splits = [split for split in _SPLITS if getattr(data, split) and evaluates]
        trained = [f"train/Metrics/{name}" for name in ("Loss", "Accuracy", "Samples")]
        return [f"eval/{split}_{kind}" for split in splits for kind in kinds] + trained

    @staticmethod
    def score(results: dict[str, float]) -> float | None:
        """What the best checkpoint is chosen by. The test split never counts."""
        score = results.get("eval/validation_acc", -results.get("eval/validation_loss", math.nan))
        return None if math.isnan(score) else score

    def measure(self, options: dict[str, Any]) -> dict[str, float]:
        results: dict[str, float] = {}
        seed = derive_seed(self._dataset.seed, "evaluation", self._progress.iteration)
        for split in _SPLITS:
            if samples := getattr(self._dataset.data, split):
                with leaving_no_trace(self._agent, seed):
                    means = self._measure(split, samples, seed, options)
                results |= {f"eval/{split}_{name}": mean for name, mean in means.items()}
        return results

    def _measure(
        self, split: str, samples: Samples, seed: int, options: dict[str, Any]
    ) -> dict[str, float]:
        own = functools.partial(self._sums, split, samples, seed, options)
        shares = self._dataset.stops.gather(lambda: self._dataset.attempt(own))
        self._dataset.raise_first(shares)
        names = self._dataset.data.format.class_names
        matrices = [matrix for _, matrix in shares if matrix is not None and matrix.any()]
        if names and matrices and summary.should_record_summaries():
            confusion.summarize_confusion(f"eval/{split}confusion", np.sum(matrices, 0), names)
        return {n: sum(sums.get(n, 0) for sums, _ in shares) / len(samples) for n in shares[0][0]}

    def _sums(
        self, split: str, samples: Samples, seed: int, options: dict[str, Any]
    ) -> tuple[dict[str, float], Any]:
        """Over this rank's batches: the sum of each value, and the confusion matrix."""
        names, count = self._dataset.data.format.class_names, len(samples)
        size = self._epochs.batch_size
        starts = range(0, count, size)[self._ranks.rank :: self._ranks.size]
        jobs = (Job(split, np.arange(start, min(start + size, count)), start) for start in starts)
        sums: dict[str, float] = {}
        has_matrix = names is not None and len(names) <= confusion.MOST_CLASSES
        matrix = np.zeros((len(names),) * 2, np.int64) if names and has_matrix else None
        with contextlib.closing(self._dataset.fetch(jobs)) as batches:
            for inputs, targets in batches:
                assert targets is not None
                values, classes = self._measure_batch(Batch(inputs, targets), seed, options)
                for name, value in values.items():
                    sums[name] = sums.get(name, 0) + value.sum(dtype=torch.float64).item()
                if matrix is not None and classes is not None:
                    np.add.at(matrix, (targets.numpy(), classes.numpy()), 1)
                self._dataset.stops.check()
        return sums, matrix

    def _measure_batch(
        self, batch: Batch, seed: int, options: dict[str, Any]
    ) -> tuple[dict[str, Tensor], Tensor | None]:
        """Each sample's values and, if there are classes, the one that it is taken for."""
        algorithm, targets, classes = self._algorithm, batch.targets, None
        with summary._recording_to(None), torch.no_grad():
            if self._measures_itself:
                return algorithm.evaluate_batch(self._prepared(batch)), None
            answer = predicted(algorithm, batch.inputs, self._agent.device, seed, **options)
        output = answer.output.double()
        if self._dataset.data.format.class_names is None:
            values = {"loss": (output - targets).square().reshape(len(output), -1).mean(1)}
        else:
            classes = answer.classes()
            loss = functional.cross_entropy(output, targets, reduction="none")
            values = {"acc": 100 * (classes == targets), "loss": loss}
        if answer.uncertainty is not None:
            values["uncertainty"] = answer.uncertainty
        return values, classes
