"""The batches of an epoch over supervised samples, and the running means of its updates."""

import functools
from collections.abc import Callable, Generator, Iterator

import torch
from torch import Tensor

from alf_like._runtime.batches import Batches, BatchSource
from alf_like._runtime.inference import prepared_batch
from alf_like._runtime.losses import Outcome, Reduction, total
from alf_like._runtime.update_summaries import mean_extra
from alf_like.algorithms.supervised import SupervisedAlgorithm
from alf_like.core import summary
from alf_like.core.batch import Batch
from alf_like.core.errors import ConfigError
from alf_like.core.nest import flatten_with_names
from alf_like.core.time_step import LossInfo
from alf_like.core.timing import record_time
from alf_like.data._loading.epochs import Epochs
from alf_like.ops.masking import masked_mean


class SampleBatches(BatchSource):
    """
    Attributes:
        running: For the loss and the accuracy, a sum over this epoch's samples and their number.
    """

    def __init__(
        self, algorithm: SupervisedAlgorithm, epochs: Epochs, device: torch.device
    ) -> None:
        self._algorithm, self._epochs, self._device = algorithm, epochs, device
        self.running = torch.zeros(2, 2, dtype=torch.float64, device=device)
        self._running_rows = [row.unbind() for row in self.running]

    def batches(
        self, updates: Iterator[list[Batch]], between: Callable[[], None]
    ) -> Generator[Batches]:
        """`updates` gives the raw batches of each update that is left of the epoch."""
        if not self._epochs.position:
            self.running.zero_()
        while True:
            with record_time("time/load"):
                batches = [prepared_batch(self._algorithm, b, self._device) for b in next(updates)]
            with record_time("time/train"):
                yield Batches(batches, self._epochs.next_size)
            self._epochs.note_update()
            if not self._epochs.position:
                return
            between()

    def reduction(self, info: LossInfo, batch: Batch) -> Reduction:
        return _SampleReduction(info, batch.targets.shape[0], self._device)

    def note(self, batch: list[Batch], outcome: Outcome, summarize_batch: bool) -> None:
        size = sum(part.targets.shape[0] for part in batch)
        means = total(outcome.losses.values()), mean_extra(outcome.reductions, "accuracy")
        for (running_sum, count), value in zip(self._running_rows, means):
            if value is not None:
                running_sum.add_(value, alpha=size)
                count.add_(size)
        for name, leaf in flatten_with_names(batch[0]) if summarize_batch else ():
            summary.histogram(f"batch/{name}", leaf)


class _SampleReduction(Reduction):
    """Over the `size` samples of a supervised batch, or those that the algorithm's mask keeps."""

    def __init__(self, info: LossInfo, size: int, device: torch.device) -> None:
        super().__init__(info)
        self._size, self._device = size, device
        self._mask = None if info.mask is None else self._checked("mask", info.mask).bool()

    @functools.cached_property
    def count(self) -> Tensor:  # type: ignore[override]
        if self._mask is None:
            return torch.full((), self._size, device=self._device)
        return self._mask.sum()

    def _fits(self, value: Tensor) -> bool:
        return value.shape == (self._size,)

    def _checked(self, name: str, value: Tensor) -> Tensor:
        if not self._fits(value):
            raise ConfigError(
                f"LossInfo's {name} has shape {tuple(value.shape)}. It must be ({self._size},), "
                "with a number for each sample, or a scalar."
            )
        return value

    def _mean(self, name: str, value: Tensor, is_loss: bool) -> Tensor:
        value = self._checked(name, value)
        if self._mask is not None:
            return masked_mean(value, self._mask)
        return value.mean() if value.is_floating_point() else value.float().mean()
