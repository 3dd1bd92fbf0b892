"""Regression with any model, on inputs and targets that are standardised for it."""

import logging
from collections.abc import Callable, Iterable
from typing import Any

import optree
import torch
from torch import Tensor, nn

from alf_like import configurable, ops
from alf_like.algorithms.supervised import SupervisedAlgorithm
from alf_like.core.batch import Batch, Prediction
from alf_like.core.errors import ConfigError
from alf_like.core.nest import Nest, flatten, flatten_with_names, map_structure
from alf_like.core.specs import TensorSpec
from alf_like.core.time_step import LossInfo
from alf_like.networks.classifiers import build_model
from alf_like.networks.inputs import has_channels_last
from alf_like.optimizers import Adam, Optimizer

_log = logging.getLogger(__name__)


class _Standardizer(nn.Module):
    """By the mean and deviation of each element or, for an image, of each channel."""

    count: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, shape: tuple[int, ...], is_image: bool = False) -> None:
        super().__init__()
        sides = ((-3, -2) if has_channels_last(shape) else (-2, -1)) if is_image else ()
        self._axes = (0, *sides)
        own = [1 if axis - len(shape) in sides else size for axis, size in enumerate(shape)]
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(own))
        self.register_buffer("std", torch.ones(own))

    def merged(self, moments: tuple[int, Any, Any], values: Tensor) -> tuple[int, Any, Any]:
        """A count, mean and variance, with `values` too (Chan et al., 1979)."""
        count, mean, variance = moments
        spread, centre = torch.var_mean(values.double(), self._axes, correction=0, keepdim=True)
        share = len(values) / (count + len(values))
        variance += share * (spread - variance + (1 - share) * (centre - mean).square())
        return count + len(values), mean + share * (centre - mean), variance

    def adopt(self, count: int, mean: Tensor, variance: Tensor) -> None:
        self.count.fill_(count)
        self.mean.copy_(mean[0])
        self.std.copy_(variance[0].sqrt())
        self.std.masked_fill_(self.std == 0, 1)

    def blurred_columns(self, variance: Tensor) -> list[int]:
        """Those that vary by few steps of float32. A constant counts if a step is more than 1."""
        step, std = self.mean.abs() * torch.finfo(torch.float32).eps, variance[0].sqrt()
        is_blurred = torch.where(std > 0, std < 10 * step, step > 1)
        return is_blurred.flatten().nonzero().flatten().tolist()

    def forward(self, values: Tensor) -> Tensor:
        return (values.float() - self.mean) / self.std


@configurable(denylist=["input_spec", "target_spec"])
class Regressor(SupervisedAlgorithm):
    """Trains `model` on standardised inputs and targets, and answers in the targets' own units.

    The means and deviations are those of the training split, and are saved with the weights.

    Args:
        model_ctor: Builds any `nn.Module`, as `build_model` describes. Unset, it is chosen as for
            `Classifier`.
        loss_fn: The loss of each standardised target and its prediction, which it gets in that
            order. It must not reduce over the batch.
        standardize_inputs: Otherwise inputs reach the model as they are, as token numbers must.
    """

    def __init__(
        self,
        input_spec: Nest,
        target_spec: TensorSpec,
        model_ctor: Callable[..., nn.Module] | None = None,
        optimizer: Optimizer | None = None,
        loss_fn: Callable[[Tensor, Tensor], Tensor] = ops.element_wise_squared_loss,
        standardize_inputs: bool = True,
    ) -> None:
        super().__init__(input_spec, target_spec)
        if target_spec.is_discrete:
            raise ConfigError(
                "Regressor needs targets that are floats, and these are integers or names, which "
                "count as classes. Convert them, as with `targets.float()`, or use Classifier.",
                "TrainerConfig.algorithm_ctor",
            )
        specs = flatten(input_spec) if standardize_inputs else []
        self.inputs: Any = nn.ModuleList(_Standardizer(s.shape, len(s.shape) >= 3) for s in specs)
        self.targets = _Standardizer(target_spec.shape)
        spec = map_structure(lambda s: TensorSpec(s.shape), input_spec) if specs else input_spec
        self.model: Any = build_model(model_ctor, spec, target_spec.numel, "Regressor.model_ctor")
        self._loss_fn = loss_fn
        self.add_optimizer(optimizer or Adam())

    def prepare_inputs(self, inputs: Any) -> Nest:
        return self.model.tokenize(inputs) if hasattr(self.model, "tokenize") else inputs

    def observe_training_data(self, batches: Iterable[Batch]) -> None:
        if self.targets.count:  # They came with `InitialWeights`, which are fitted to them.
            return
        parts = [self.targets, *self.inputs]
        moments: Any = [(0, 0.0, 0.0)] * len(parts)
        for batch in batches:
            leaves = [batch.targets, *flatten(batch.inputs)]
            moments = list(map(_Standardizer.merged, parts, moments, leaves))
        paths = (f"inputs {path}".strip() for path, _ in flatten_with_names(self.input_spec))
        for part, own, name in zip(parts, moments, ["targets", *paths]):
            part.adopt(*own)
            if columns := part.blurred_columns(own[2]):
                _log.warning(
                    "The columns %s of the %s are too large for how little they vary, so float32 "
                    "loses their differences. Subtract an offset from them, as from timestamps, "
                    "in the data and in what you predict for.",
                    *(columns, name),
                )
            if not part.std.isfinite().all():
                raise ConfigError(
                    "the training samples hold NaN or infinity. Fill those values in, or remove "
                    "their samples.",
                    "TrainerConfig.data_ctor",
                )

    def _outputs(self, inputs: Nest) -> Tensor:
        """Standardised, `[B, *target_spec.shape]`."""
        if self.inputs:
            leaves, structure = optree.tree_flatten(inputs)
            inputs = structure.unflatten([part(x) for part, x in zip(self.inputs, leaves)])
        outputs, shape, size = self.model(inputs), self.target_spec.shape, self.target_spec.numel
        fitting = [shape, (size,), *[()] * (size == 1)]
        if isinstance(outputs, Tensor) and outputs.ndim and outputs.shape[1:] in fitting:
            return outputs.float().reshape(outputs.shape[0], *shape)
        found = f"the shape {tuple(outputs.shape)}" if isinstance(outputs, Tensor) else "no tensor"
        raise ConfigError(
            f"Regressor.model_ctor builds a {type(self.model).__name__} that returns {found}. It "
            f"must return (batch, {size}), a number for each of a target's. A constructor with "
            "the parameter `num_outputs` is told their number.",
            "Regressor.model_ctor",
        )

    def predict(self, inputs: Nest) -> Prediction:
        return Prediction(self._outputs(inputs) * self.targets.std + self.targets.mean)

    def train_step(self, batch: Batch) -> LossInfo:  # type: ignore[override]
        outputs, targets = self._outputs(batch.inputs), self.targets(batch.targets)
        loss = self._loss_fn(targets, outputs)
        if loss.shape[:1] != outputs.shape[:1]:
            raise ConfigError(
                "Regressor.loss_fn(targets, predictions) must return a loss for each sample, not "
                f"the shape {tuple(loss.shape)}. Leave it unreduced, as in "
                "nn.L1Loss(reduction='none').",
                "Regressor.loss_fn",
            )
        loss = loss.reshape(len(outputs), -1).mean(1)
        error = (outputs.detach() - targets) * self.targets.std
        # The value is the error that evaluation reports, and the gradient is that of `loss`.
        reported = error.square().reshape(len(outputs), -1).mean(1) + (loss - loss.detach())
        return LossInfo({"squared_error": reported}, extra={"standardized_loss": loss})
