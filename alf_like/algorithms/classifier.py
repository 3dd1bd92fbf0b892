"""Classification by cross-entropy, with any model and any mix of regularizers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from alf_like import configurable, ops
from alf_like.algorithms.regularizers import (
    ConditionalDecoder,
    CutMix,
    VirtualAdversarialLoss,
    shift_randomly,
)
from alf_like.algorithms.supervised import SupervisedAlgorithm
from alf_like.core.batch import Batch, Prediction
from alf_like.core.checks import Count
from alf_like.core.errors import ConfigError
from alf_like.core.hyperparameter import Hyperparameter, ScheduledFraction
from alf_like.core.nest import Nest, map_structure
from alf_like.core.specs import TensorSpec
from alf_like.core.time_step import LossInfo
from alf_like.networks.classifiers import build_model
from alf_like.optimizers import Adam, Optimizer


@configurable(denylist=["input_spec", "target_spec"])
class Classifier(SupervisedAlgorithm):
    """Trains `model`, which maps inputs to logits. Bytes reach it as floats from 0 to 1.

    Args:
        model_ctor: Builds any `nn.Module`, and is given `input_spec` and `num_classes` if it has
            parameters with those names. Unset, `ResNet` for inputs with three axes,
            `TransformerClassifier` for text, and `MLP` for the rest.
        label_smoothing: The share of each label that is spread evenly over all classes.
        vat: Applies to the labelled and the unlabelled inputs.
        decoder_ctor: Needs a model with `features(inputs)`, `feature_size` and `head`.
        random_shift: Training images move by up to this many pixels along each side.
    """

    def __init__(
        self,
        input_spec: Nest,
        target_spec: TensorSpec,
        model_ctor: Callable[..., nn.Module] | None = None,
        optimizer: Optimizer | None = None,
        label_smoothing: ScheduledFraction = 0.0,
        cutmix: CutMix | None = None,
        vat: VirtualAdversarialLoss | None = None,
        decoder_ctor: Callable[..., ConditionalDecoder] | None = None,
        random_shift: Count = 0,
    ) -> None:
        super().__init__(input_spec, target_spec)
        if not target_spec.is_discrete or target_spec.shape:
            raise ConfigError(
                f"Classifier needs one class for each sample, but a target is {target_spec}. "
                "Give the targets as integers or strings, or use Regressor.",
                "TrainerConfig.algorithm_ctor",
            )
        spec = map_structure(_scaled_spec, input_spec)
        _require_floats(spec, 2, cutmix=cutmix, random_shift=random_shift)
        _require_floats(spec, 1, vat=vat, decoder_ctor=decoder_ctor)
        self._num_classes = target_spec.num_categories[0]
        self.model: Any = build_model(model_ctor, spec, self._num_classes, "Classifier.model_ctor")
        self.label_smoothing = Hyperparameter(label_smoothing)
        self.cutmix, self.vat, self._random_shift = cutmix, vat, random_shift
        self.uses_unlabeled = vat is not None
        self.decoder = None
        if decoder_ctor is not None:
            self.decoder = decoder_ctor(spec, _feature_size(self.model), self._num_classes)
        self.add_optimizer(optimizer or Adam())

    def prepare_inputs(self, inputs: Any) -> Nest:
        return self.model.tokenize(inputs) if hasattr(self.model, "tokenize") else inputs

    def predict(self, inputs: Nest) -> Prediction:
        return Prediction(self._checked(self.model(map_structure(_scaled, inputs))))

    def train_step(self, batch: Batch) -> LossInfo:  # type: ignore[override]
        inputs = unmixed = self._augmented(batch.inputs)
        labels = nn.functional.one_hot(batch.targets, self._num_classes).float()
        if self.cutmix is not None:
            inputs, labels = self.cutmix(inputs, labels)
        if self.decoder is None:
            logits, losses = self._checked(self.model(inputs)), {}
        else:
            features = self.model.features(inputs)
            logits = self._checked(self.model.head(features))
            losses = self.decoder(self.model, inputs, features, labels)
        smoothed = labels - self.label_smoothing.value * (labels - 1 / self._num_classes)
        losses["cross_entropy"] = ops.cross_entropy(logits, smoothed)
        if self.vat is not None:
            if batch.unlabeled is not None:
                unmixed = torch.cat([unmixed, self._augmented(batch.unlabeled)])
            losses["vat"] = self.vat(self.model, unmixed)
        accuracy = labels.gather(-1, logits.argmax(-1, keepdim=True)).squeeze(-1)
        return LossInfo(losses, extra={"accuracy": accuracy})

    def _augmented(self, inputs: Nest) -> Nest:
        inputs = map_structure(_scaled, inputs)
        return shift_randomly(inputs, self._random_shift) if self._random_shift else inputs

    def _checked(self, logits: Any) -> Tensor:
        if isinstance(logits, Tensor) and logits.shape[1:] == (self._num_classes,):
            return logits
        found = f"the shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else "no tensor"
        raise ConfigError(
            f"{type(self.model).__name__} must return logits of the shape (batch, "
            f"{self._num_classes}), one for each class of the data, but it returns {found}. A "
            "constructor with the parameter `num_classes` is told their number.",
            "Classifier.model_ctor",
        )


def _scaled(leaf: Tensor) -> Tensor:
    return leaf / 255 if leaf.dtype == torch.uint8 else leaf


def _scaled_spec(spec: TensorSpec) -> TensorSpec:
    return TensorSpec(spec.shape, "float32", 0.0, 1.0) if spec.dtype == "uint8" else spec


def _require_floats(spec: Nest, num_axes: int, **switches: Any) -> None:
    if isinstance(spec, TensorSpec) and spec.dtype == "float32" and len(spec.shape) >= num_axes:
        return
    needed = "images" if num_axes > 1 else "inputs that are one array of floats or bytes"
    found = "text" if spec is None else spec if isinstance(spec, TensorSpec) else "several arrays"
    if used := [name for name, value in switches.items() if value]:
        key = f"Classifier.{used[0]}"
        raise ConfigError(f"{key} is for {needed}, and an input is {found}. Unset it.", key)


def _feature_size(model: Any) -> int:
    if missing := [n for n in ("features", "feature_size", "head") if not hasattr(model, n)]:
        raise ConfigError(
            f"Classifier.decoder_ctor needs a model whose logits are `head(features(inputs))`, "
            f"with a `feature_size`, and {type(model).__name__} has no `{missing[0]}`. Add it.",
            "Classifier.decoder_ctor",
        )
    return model.feature_size
