"""Takes raw inputs to a supervised algorithm, for training, evaluation and loaded models alike."""

from typing import Any

import torch
from torch import Tensor

from alf_like.algorithms.supervised import SupervisedAlgorithm
from alf_like.core.batch import Batch, Prediction
from alf_like.core.errors import ConfigError
from alf_like.core.nest import Nest, flatten, map_structure


def prepared(algorithm: SupervisedAlgorithm, inputs: Any, device: torch.device) -> Nest:
    if inputs is None:
        return None
    tensors = algorithm.prepare_inputs(inputs)
    if others := [leaf for leaf in flatten(tensors) if not isinstance(leaf, Tensor)]:
        raise ConfigError(
            f"{type(algorithm).__name__} needs tensors, and its inputs hold a "
            f"{type(others[0]).__name__}. For text, use a model that has `tokenize`, such as "
            "TransformerClassifier, or define prepare_inputs."
        )
    if device.type == "cpu":
        return tensors
    return map_structure(lambda leaf: leaf.to(device, non_blocking=True), tensors)


def predicted(
    algorithm: SupervisedAlgorithm, inputs: Any, device: torch.device, seed: int, **options: Any
) -> Prediction:
    """On the CPU. It seeds torch's stream, so that every batch meets one and the same ensemble."""
    torch.manual_seed(seed)
    with torch.no_grad():
        prediction = algorithm.predict(prepared(algorithm, inputs, device), **options)
    spec = algorithm.target_spec
    shape = spec.num_categories if spec.is_discrete else spec.shape
    if not isinstance(prediction, Prediction) or prediction.output.shape[1:] != shape:
        raise ConfigError(
            f"{type(algorithm).__name__}.predict must return a Prediction whose output has the "
            f"shape {shape} for each sample."
        )
    return map_structure(Tensor.cpu, prediction)


def prepared_batch(algorithm: SupervisedAlgorithm, raw: Batch, device: torch.device) -> Batch:
    inputs, unlabeled = (prepared(algorithm, x, device) for x in (raw.inputs, raw.unlabeled))
    return Batch(inputs, raw.targets.to(device, non_blocking=True), unlabeled)
