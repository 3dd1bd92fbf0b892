"""What `Classifier` can add to its cross-entropy: augmentations and auxiliary losses."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from alf_like import configurable, ops
from alf_like.core.checks import Positive, PositiveCount, Range
from alf_like.core.hyperparameter import Hyperparameter, ScheduledFraction, ScheduledWeight
from alf_like.core.specs import TensorSpec
from alf_like.networks.encoder import LayerSize
from alf_like.networks.inputs import has_channels_last
from alf_like.networks.layers import mlp_head


def _side_axes(images: Tensor) -> tuple[int, int]:
    return (-3, -2) if has_channels_last(images.shape[1:]) else (-2, -1)


def _along(axis: int, lines: Tensor, images: Tensor) -> Tensor:
    """`[B, N]` values, shaped to broadcast along one axis of `images`."""
    shape = [len(images)] + [1] * (images.ndim - 1)
    shape[axis] = -1
    return lines.reshape(shape)


def shift_randomly(images: Tensor, most: int) -> Tensor:
    """Moves each image by up to `most` pixels along each side, and repeats its edges."""
    for axis in _side_axes(images):
        side = images.shape[axis]
        offset = torch.randint(-most, most + 1, (len(images), 1), device=images.device)
        source = (torch.arange(side, device=images.device) + offset).clamp(0, side - 1)
        images = images.gather(axis, _along(axis, source, images).expand_as(images))
    return images


def _beta_quantiles(alpha: float, count: int = 4096) -> Tensor:
    """Evenly spaced quantiles of Beta(alpha, alpha), integrated over the logit."""
    reach = 12 / min(alpha, math.sqrt(alpha))
    logits = torch.linspace(-reach, reach, 16 * count, dtype=torch.float64)
    mass = (alpha * (functional.logsigmoid(logits) + functional.logsigmoid(-logits))).softmax(0)
    levels = (torch.arange(count, dtype=torch.float64) + 0.5) / count
    return logits[torch.searchsorted(mass.cumsum(0), levels)].sigmoid().float()


@configurable
class CutMix(nn.Module):
    """Pastes a box from another image of the batch, and mixes the labels (Yun et al., 2019).

    Args:
        alpha: The box's share of the area, before it is clipped, follows Beta(alpha, alpha).
        probability: The chance that an image gets a box. Each has its own.
    """

    _areas: Tensor

    def __init__(self, alpha: Positive = 1.0, probability: ScheduledFraction = 0.5) -> None:
        super().__init__()
        self.probability = Hyperparameter(probability)
        # Drawing from a table compiles, and drawing from torch's Beta does not.
        self.register_buffer("_areas", _beta_quantiles(alpha), persistent=False)

    def forward(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The mixed images, and `[B, C]` labels that are mixed by the pixels really replaced."""
        size, device = len(images), images.device
        area = self._areas[torch.randint(len(self._areas), (size, 1), device=device)]
        reach = area.sqrt() / 2 * (torch.rand(size, 1, device=device) < self.probability.value)
        spans = []
        for axis in _side_axes(images):
            pixels = (torch.arange(images.shape[axis], device=device) + 0.5) / images.shape[axis]
            is_inside = (pixels - torch.rand(size, 1, device=device)).abs() < reach
            spans.append(_along(axis, is_inside, images))
        box = spans[0] & spans[1]
        share = box.flatten(1).float().mean(1, keepdim=True)
        partner = torch.randperm(size, device=device)
        mixed = torch.where(box, images[partner], images)
        return mixed, (1 - share) * labels + share * labels[partner]


@contextlib.contextmanager
def _extra_pass(model: nn.Module) -> Iterator[None]:
    """Turns dropout off. Norm layers work as they did, but move copies of their statistics."""
    changes: list[tuple[nn.Module, str, Any]] = []
    for module in model.modules():
        if hasattr(module, "track_running_stats"):  # Batch norm and instance norm.
            buffers = module.named_buffers(recurse=False)
            changes += [(module, name, buffer.clone()) for name, buffer in buffers]
        elif isinstance(module, nn.RNNBase):  # cuDNN differentiates it only in training mode.
            changes.append((module, "dropout", 0.0))
        else:
            changes.append((module, "training", False))
    originals = [(module, name, getattr(module, name)) for module, name, _ in changes]
    try:
        for change in changes:
            setattr(*change)
        yield
    finally:
        for original in originals:
            setattr(*original)


def _unit(vectors: Tensor) -> Tensor:
    """Each sample at length 1, or 0. The first division keeps tiny squares from underflowing."""
    flat = vectors.flatten(1)
    flat = flat / flat.abs().amax(1, keepdim=True).clamp(min=1e-30)
    return (flat / flat.square().sum(1, keepdim=True).sqrt().clamp(min=1e-6)).view_as(vectors)


def _divergence(log_p: Tensor, logits: Tensor) -> Tensor:
    """`[B]`: KL(p || softmax(logits))."""
    return (log_p.exp() * (log_p - logits.float().log_softmax(-1))).sum(-1)


@configurable
class VirtualAdversarialLoss(nn.Module):
    """How far the worst small change of an input moves its prediction (Miyato et al., 2018).

    Args:
        epsilon: The Euclidean length of that change. Bytes count from 0 to 1.
        xi: The length of the probe that finds its direction. The paper's 1e-6 would be lost to
            rounding in float32.
        num_power_iterations: How many probes there are.
    """

    def __init__(
        self,
        epsilon: ScheduledWeight = 1.0,
        weight: ScheduledWeight = 1.0,
        xi: Annotated[float, Range(1e-4)] = 1e-2,
        num_power_iterations: PositiveCount = 1,
    ) -> None:
        super().__init__()
        self.epsilon = Hyperparameter(epsilon)
        self.weight = Hyperparameter(weight)
        self._xi = xi
        self._num_power_iterations = num_power_iterations

    def forward(self, model: nn.Module, inputs: Tensor) -> Tensor:
        """The weighted mean over `inputs`."""
        with _extra_pass(model):
            # Dropout, bfloat16 or TF32 would each move the logits by more than the probe does.
            with ops.full_precision(inputs.device):
                with torch.no_grad():
                    log_p = model(inputs).log_softmax(-1)
                direction = _unit(torch.randn(inputs.shape, device=inputs.device))
                for _ in range(self._num_power_iterations):
                    probe = (inputs + self._xi * direction).requires_grad_()
                    distance = _divergence(log_p, model(probe)).sum()
                    direction = _unit(torch.autograd.grad(distance, probe)[0])
            logits = model(inputs + self.epsilon.value * direction)
        return self.weight.value * _divergence(log_p, logits).mean()


class _ImageDecoder(nn.Module):
    """From vectors to images, by doubling the sides of a plane of at most 8 x 8."""

    def __init__(self, sizes: Sequence[int], shape: Sequence[int], width: int = 16) -> None:
        super().__init__()
        self._channel_axis = -1 if has_channels_last(shape) else -3
        self._sides = list(shape)
        channels = self._sides.pop(self._channel_axis)
        doublings = max(0, math.ceil(math.log2(max(self._sides) / 8)))
        plane = (width, *(math.ceil(side / 2**doublings) for side in self._sides))
        layers = [mlp_head([*sizes, math.prod(plane)], torch.relu), nn.Unflatten(1, plane)]
        for _ in range(doublings):
            layers += [nn.ReLU(), nn.ConvTranspose2d(width, width, 4, 2, 1)]
        self.layers = nn.Sequential(*layers, nn.ReLU(), nn.Conv2d(width, channels, 3, 1, 1))

    def forward(self, codes: Tensor) -> Tensor:
        height, width = self._sides
        return self.layers(codes)[..., :height, :width].movedim(-3, self._channel_axis)


@configurable(denylist=["input_spec", "feature_size", "num_classes"])
class ConditionalDecoder(nn.Module):
    """Rebuilds an input from its label and a latent, which is to hold all but the class.

    Args:
        latent_size: The latent is a normalised projection of the model's features.
        fc_layer_params: The decoder's hidden layers. For images, convolutions follow them.
        reconstruction_weight: For the L1 distance between an input and its reconstruction.
        class_weight: For the cross-entropy of what is decoded under a random label, to that label.
        latent_weight: For the L1 distance of its latent from the one that it was decoded from.
    """

    def __init__(
        self,
        input_spec: TensorSpec,
        feature_size: int,
        num_classes: int,
        latent_size: Annotated[int, Range(2, 1_000_000)] = 16,
        fc_layer_params: Sequence[LayerSize] = (128,),
        reconstruction_weight: ScheduledWeight = 1.0,
        class_weight: ScheduledWeight = 0.1,
        latent_weight: ScheduledWeight = 0.1,
    ) -> None:
        super().__init__()
        self.reconstruction_weight = Hyperparameter(reconstruction_weight)
        self.class_weight = Hyperparameter(class_weight)
        self.latent_weight = Hyperparameter(latent_weight)
        self._shape = input_spec.shape
        # Without the norm, shrinking every latent would satisfy their loss.
        self.to_latent = nn.Sequential(
            nn.Linear(feature_size, latent_size),
            nn.LayerNorm(latent_size, elementwise_affine=False),
        )
        sizes = [latent_size + num_classes, *fc_layer_params]
        self.network = (
            _ImageDecoder(sizes, self._shape)
            if len(self._shape) == 3
            else mlp_head([*sizes, input_spec.numel], torch.relu)
        )

    def decode(self, latent: Tensor, labels: Tensor) -> Tensor:
        """Inputs, from `[B, latent_size]` latents and `[B, C]` one-hot or mixed labels."""
        return self.network(torch.cat([latent, labels], -1)).reshape(-1, *self._shape).float()

    def forward(
        self, model: Any, inputs: Tensor, features: Tensor, labels: Tensor
    ) -> dict[str, Tensor]:
        """The weighted losses, each `[B]`. `features` are the model's, of `inputs`."""
        latent = self.to_latent(features).float()
        error = (self.decode(latent, labels) - inputs).abs().reshape(len(inputs), -1).mean(1)
        size, num_classes = labels.shape
        others = torch.randint(num_classes, (size,), device=labels.device)
        other_labels, latent = functional.one_hot(others, num_classes).float(), latent.detach()
        with _extra_pass(model):
            seen = model.features(self.decode(latent, other_labels))
            mismatch = ops.cross_entropy(model.head(seen), other_labels)
        drift = (self.to_latent(seen) - latent).abs().mean(1)
        return {
            "reconstruction": self.reconstruction_weight.value * error,
            "decoded_class": self.class_weight.value * mismatch,
            "decoded_latent": self.latent_weight.value * drift,
        }
