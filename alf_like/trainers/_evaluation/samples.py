"""Measures a supervised algorithm on the held-out samples."""

import contextlib
import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from alf_like._capture.guard.python_state import leaving_no_trace
from alf_like._runtime.agent import Agent
from alf_like._runtime.inference import predicted, prepared_batch
from alf_like.algorithms.supervised import SupervisedAlgorithm
from alf_like.core import summary
from alf_like.core._streams import derive_seed
from alf_like.core.batch import Batch
from alf_like.data._loading.fetcher import Job
from alf_like.data.samples import Samples
from alf_like.trainers._evaluation import confusion
from alf_like.trainers._session import Session
from alf_like.trainers._stages.dataset import Dataset

_SPLITS = ("validation", "test")


def score_of(results: dict[str, float]) -> float | None:
    """What the best checkpoint is chosen by. The test split never counts."""
    score = results.get("eval/validation_acc", -results.get("eval/validation_loss", math.nan))
    return None if math.isnan(score) else score


class SampleEvaluator:
    def __init__(
        self, session: Session, agent: Agent, algorithm: SupervisedAlgorithm, dataset: Dataset
    ) -> None:
        self._session, self._agent = session, agent
        self._algorithm, self._dataset = algorithm, dataset
        self._measures_itself = type(algorithm).evaluate_batch != SupervisedAlgorithm.evaluate_batch

    def tags(self) -> list[str]:
        data = self._dataset.data
        has_accuracy = bool(data.format.class_names) or self._measures_itself
        kinds = ["loss", "uncertainty", *["acc"] * has_accuracy]
        return [
            f"eval/{split}_{kind}" for split in _SPLITS if getattr(data, split) for kind in kinds
        ]

    def measure(self, options: dict[str, Any]) -> dict[str, float]:
        results: dict[str, float] = {}
        seed = derive_seed(self._session.start.seed, "evaluation", self._session.progress.iteration)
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
        shares = self._session.interrupts.gather(lambda: self._dataset.attempt(own))
        self._dataset.raise_first(shares)
        names = self._dataset.data.format.class_names
        matrices = [matrix for _, matrix in shares if matrix is not None and matrix.any()]
        if names and matrices and summary.should_record_summaries():
            confusion.summarize_confusion(f"eval/{split}_confusion", np.sum(matrices, 0), names)
        return {n: sum(sums.get(n, 0) for sums, _ in shares) / len(samples) for n in shares[0][0]}

    def _sums(
        self, split: str, samples: Samples, seed: int, options: dict[str, Any]
    ) -> tuple[dict[str, float], Any]:
        """Over this rank's batches: the sum of each value, and the confusion matrix."""
        names, count = self._dataset.data.format.class_names, len(samples)
        size, ranks = self._dataset.epochs.batch_size, self._session.ranks
        starts = range(0, count, size)[ranks.rank :: ranks.size]
        jobs = (Job(split, np.arange(start, min(start + size, count)), start) for start in starts)
        sums: dict[str, float] = {}
        has_matrix = names is not None and len(names) <= confusion.MOST_CLASSES
        matrix = np.zeros((len(names),) * 2, np.int64) if names and has_matrix else None
        with contextlib.closing(self._dataset.fetch(jobs)) as batches:
            for inputs, targets in batches:
                assert targets is not None
                values, classes = self.measure_batch(Batch(inputs, targets), seed, options)
                for name, value in values.items():
                    sums[name] = sums.get(name, 0) + value.sum(dtype=torch.float64).item()
                if matrix is not None and classes is not None:
                    np.add.at(matrix, (targets.numpy(), classes.numpy()), 1)
                self._session.interrupts.check()
        return sums, matrix

    def measure_batch(
        self, batch: Batch, seed: int, options: dict[str, Any]
    ) -> tuple[dict[str, Tensor], Tensor | None]:
        """Each sample's values and, if there are classes, the one that it is taken for."""
        algorithm, targets, classes = self._algorithm, batch.targets, None
        with summary._recording_to(None), torch.no_grad():
            if self._measures_itself:
                return algorithm.evaluate_batch(
                    prepared_batch(algorithm, batch, self._agent.device)
                ), None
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
