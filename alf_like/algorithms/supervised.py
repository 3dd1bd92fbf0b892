"""The base class of algorithms that learn from a set of samples."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from alf_like.algorithms._protocols import Supervision
from alf_like.algorithms.base import Algorithm
from alf_like.core.batch import Batch, Prediction
from alf_like.core.nest import Nest
from alf_like.core.specs import TensorSpec
from alf_like.core.time_step import LossInfo


class SupervisedAlgorithm(Algorithm):
    """Writes `train_step` and `predict`. An iteration is an epoch.

    `input_spec` is None for text, and `target_spec` is discrete for classes. A constructor that
    has the parameter `num_samples` is told how many there are to train on.

    Attributes:
        uses_unlabeled: Whether batches are to have unlabelled inputs too.
    """

    defaults = {"TrainerConfig.keep_checkpoints": 2, "TrainerConfig.summary_interval": 1}
    uses_unlabeled = False
    closing_results = {
        "eval/test_acc": "a test accuracy of {:.1f}%",
        "eval/test_loss": "a test loss of {:.4g}",
    }
    closing_command = "predict --input PATH"

    def __init__(self, input_spec: Nest, target_spec: TensorSpec) -> None:
        super().__init__(input_spec, target_spec)
        self.input_spec = input_spec
        self.target_spec = target_spec
        self._supervision: Supervision | None = None

    def prepare_inputs(self, inputs: Any) -> Nest:
        """Turn a batch of inputs, such as a list of texts, into tensors. It is never compiled."""
        return inputs

    def observe_training_data(self, batches: Iterable[Batch]) -> None:
        """Runs once, as a new run starts, with the training split. Keep statistics in buffers."""

    def train_step(self, batch: Batch) -> LossInfo:  # type: ignore[override]
        """Losses that are `[B]` or scalars. The `extra` value `accuracy` is shown as it runs."""
        raise NotImplementedError(f"{type(self).__name__} must define train_step")

    def predict(self, inputs: Nest) -> Prediction:
        """In one evaluation, each batch starts from the same state of torch's random stream."""
        raise NotImplementedError(f"{type(self).__name__} must define predict")

    def evaluate_batch(self, batch: Batch) -> dict[str, Tensor]:
        """Override it where targets are neither classes nor values to regress on.

        It gives `[B]` values of `loss` and optionally `acc`, in percent, in place of those that
        follow from `predict`.
        """
        raise NotImplementedError

    def train_iter(self, **options: Any) -> int:
        """Train to the end of the epoch. `options`, which must be hashable, go to `train_step`."""
        return self._supervised.train_epoch(options)

    def evaluate(self, **options: Any) -> dict[str, float]:
        """The metrics of the validation and test samples, by tag. `options` go to `predict`."""
        return self._supervised.measure(options)

    @property
    def _supervised(self) -> Supervision:
        if self._supervision is None:
            raise RuntimeError("an algorithm trains under a trainer: see alf_like.train")
        return self._supervision
