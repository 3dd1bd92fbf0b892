"""Learns features for superpixels from labelled images, before or without reinforcement."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Annotated, Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from alf_like import configurable, ops
from alf_like.algorithms.supervised import SupervisedAlgorithm
from alf_like.core.batch import Batch, Prediction
from alf_like.core.checks import Positive, Range
from alf_like.core.errors import ConfigError
from alf_like.core.hyperparameter import Hyperparameter, ScheduledWeight
from alf_like.core.nest import Nest
from alf_like.core.specs import TensorSpec, is_superpixel_graph
from alf_like.core.time_step import LossInfo
from alf_like.networks import EdgeNetwork, UNet
from alf_like.optimizers import Adam, Optimizer

_BLOCK_SIDE = 512


def _blocks(side: int, reach: int) -> Iterator[tuple[slice, slice, slice]]:
    """Along one axis: each block, all that it depends on, and its place within that."""
    size = reach * max(4, _BLOCK_SIDE // reach)  # Blocks start where the U-Net's strides do.
    for start in range(0, side, size):
        first, end = max(0, start - reach), start + size
        yield slice(start, end), slice(first, end + reach), slice(start - first, end - first)


@configurable(denylist=["input_spec", "target_spec"])
class FeatureExtractor(SupervisedAlgorithm):
    """A U-Net embeds pixels, and a superpixel's features are their mean embedding and colour.

    It trains on `image_tiles`. A loss with a weight of None is left out.

    Args:
        delta_var: How near its object's mean the contrastive loss pulls an embedding.
        delta_dist: Half of how far it pushes the means of two objects apart.
        max_objects: Those past this many in a tile have no contrastive loss.
        dice_weight: For a dice loss on the edges to cut, as the features' distances give them.
        side_weight: For the cross-entropy of a graph network that classifies the edges.
        l2_weight: For the sum of the squares of the U-Net's parameters.
    """

    needs_a_phase = True
    defaults = {"TrainerConfig.mini_batch_size": 8, "Adam.lr": 2e-3}

    def __init__(
        self,
        input_spec: Nest,
        target_spec: TensorSpec,
        unet_ctor: Callable[..., nn.Module] = UNet,
        optimizer: Optimizer | None = None,
        delta_var: Positive = 0.5,
        delta_dist: Positive = 1.5,
        max_objects: Annotated[int, Range(2, 1000)] = 32,
        dice_weight: ScheduledWeight | None = None,
        side_weight: ScheduledWeight | None = None,
        l2_weight: ScheduledWeight | None = None,
    ) -> None:
        super().__init__(input_spec, target_spec)
        if not is_superpixel_graph(input_spec):
            raise ConfigError(
                "FeatureExtractor learns from labelled images. Set TrainerConfig.data_ctor to "
                "@segmentation_folder or @discs.",
                "TrainerConfig.data_ctor",
            )
        channels = input_spec["image"].shape[0]
        self.unet: Any = unet_ctor(channels)
        self.feature_size = self.unet.embedding_size + channels
        self.side = None if side_weight is None else EdgeNetwork(self.feature_size, 0, 1)
        self._deltas, self._max_objects = (delta_var, delta_dist), max_objects
        weights = {"dice": dice_weight, "side": side_weight, "l2": l2_weight}
        self.loss_weights: Any = nn.ModuleDict(
            {f"{name}_weight": Hyperparameter(w) for name, w in weights.items() if w is not None}
        )
        self.add_optimizer(optimizer or Adam())

    def _pixel_features(self, image: Tensor, superpixels: Tensor) -> Tensor:
        """`[B, H, W, F]`."""
        return torch.cat([self.unet(image, superpixels >= 0), image], 1).movedim(1, -1)

    def features(self, graph: dict[str, Tensor]) -> Tensor:
        """`[B, N, F]`. A large image goes through in blocks, which gives the same result."""
        image, ids, count = graph["image"], graph["superpixels"], graph["node_mask"].shape[1]
        rows, columns = (list(_blocks(side, self.unet.reach)) for side in ids.shape[1:])
        pixels = image.new_empty(*ids.shape, self.feature_size)
        for (down, seen_down, own_down), (right, seen_right, own_right) in product(rows, columns):
            seen = (..., seen_down, seen_right)
            block = self._pixel_features(image[seen], ids[seen])
            pixels[:, down, right] = block[:, own_down, own_right]
        return ops.segment_mean(pixels.flatten(1, 2), ids.flatten(1), count)

    def _distance_logits(self, graph: dict[str, Tensor]) -> Tensor:
        """An edge is to be cut where its ends lie over `delta_dist` apart."""
        embeddings = graph["nodes"][..., : self.unet.embedding_size]
        one, other = (ops.take_rows(embeddings, end) for end in graph["edges"].unbind(-1))
        return (ops.smooth_norm(one - other) - self._deltas[1]) / self._deltas[0]

    def _logits(self, graph: dict[str, Tensor]) -> Tensor:
        return self._distance_logits(graph) if self.side is None else self.side(graph).squeeze(-1)

    def predict(self, inputs: Nest) -> Prediction:
        """The weight of each edge, by the side network or else by distance."""
        return Prediction(self._logits(inputs | {"nodes": self.features(inputs)}).sigmoid())

    def train_step(self, batch: Batch) -> LossInfo:  # type: ignore[override]
        graph, (labels, own_labels) = batch.inputs, batch.targets.flatten(2).unbind(1)
        ids, count = graph["superpixels"].flatten(1), graph["node_mask"].shape[1]
        pixels = self._pixel_features(graph["image"], graph["superpixels"]).flatten(1, 2)
        graph, mask = graph | {"nodes": ops.segment_mean(pixels, ids, count)}, graph["edge_mask"]
        node_labels = ops.segment_mean(own_labels.unsqueeze(-1), ids, count).round()
        one, other = (ops.take_rows(node_labels, end) for end in graph["edges"].unbind(-1))
        truth, logits = (one != other).squeeze(-1).float(), self._logits(graph)

        embeddings, weights = pixels[..., : self.unet.embedding_size], self.loss_weights
        limits = (self._max_objects, *self._deltas)
        losses = {"contrastive": ops.discriminative_loss(embeddings, labels.long(), *limits)}
        if "dice_weight" in weights:
            dice = ops.dice_loss(self._distance_logits(graph).sigmoid(), truth, mask)
            losses["dice"] = weights.dice_weight.value * dice
        if "side_weight" in weights:
            entropy = functional.softplus(logits) - truth * logits
            losses["side"] = weights.side_weight.value * ops.mean_where(entropy, mask)
        if "l2_weight" in weights:
            squares = torch.stack([p.square().sum() for p in self.unet.parameters()])
            losses["l2"] = weights.l2_weight.value * squares.sum()
        accuracy = 1 - ops.mean_where(((logits > 0) != (truth > 0)).float(), mask)
        return LossInfo(losses, extra={"accuracy": accuracy})

    def evaluate_batch(self, batch: Batch) -> dict[str, Tensor]:
        info: Any = self.train_step(batch)
        return {"acc": 100 * info.extra["accuracy"], "loss": sum(info.loss.values())}
