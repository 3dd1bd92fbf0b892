"""Turns one leaf of an observation into a vector: flattened, or through convolutions."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from alf_like.core import _rules
from alf_like.core.errors import ConfigError
from alf_like.core.specs import TensorSpec
from alf_like.networks.layers import Activation

_Layers = Sequence[Sequence[int]]

# By the least length of an image's shorter side. The first is that of Mnih et al. (2015), and the
# last that of MinAtar (Young and Tian, 2019).
_DEFAULT_CONVOLUTIONS: dict[int, _Layers] = {
    36: ((32, 8, 4), (64, 4, 2), (64, 3, 1)),
    18: ((16, 4, 2), (32, 3, 2)),
    8: ((16, 3, 1),),
}


def _largest_byte(spec: TensorSpec) -> Tensor | None:
    """What to divide bytes by, unless that is 255. It is saved, since weights are fitted to it."""
    if spec.dtype != "uint8" or _rules.version() < 2:
        return None
    largest = np.clip(spec.maximum, 1, 255)
    # A data transformer may have changed the shape, and left the bounds as they were.
    if largest.min() == largest.max() or largest.shape != spec.shape[-largest.ndim :]:
        largest = largest.max()
    return None if largest.min() == 255 else torch.tensor(largest, dtype=torch.float32)


class FlatInput(nn.Module):
    """A leaf as `[..., size]` floats. Categories are one-hot, and bytes are scaled to [0, 1]."""

    largest_byte: Tensor | None
    categories: Tensor
    elements: Tensor

    def __init__(self, spec: TensorSpec) -> None:
        super().__init__()
        self._spec = spec
        self.size = sum(spec.num_categories) if spec.is_discrete else spec.numel
        self.register_buffer("largest_byte", _largest_byte(spec))
        if spec.is_discrete:
            counts = torch.tensor(spec.num_categories)
            categories = torch.cat([torch.arange(count) for count in spec.num_categories])
            self.register_buffer("categories", categories, persistent=False)
            self.register_buffer("elements", torch.repeat_interleave(counts), persistent=False)

    def forward(self, leaf: Tensor) -> Tensor:
        spec = self._spec
        if spec.dtype == "uint8":
            leaf = leaf / (255 if self.largest_byte is None else self.largest_byte)
        if len(spec.shape) != 1:
            leaf = leaf.reshape(*leaf.shape[: leaf.ndim - len(spec.shape)], spec.numel)
        if spec.is_discrete:
            return (leaf.index_select(-1, self.elements) == self.categories).float()
        return leaf.float()


def has_channels_last(shape: Sequence[int]) -> bool:
    """Whether an image is `[..., H, W, C]` rather than `[..., C, H, W]`.

    Two equal neighbours are the sides of a square. Failing that, channels are the fewest.
    """
    if len(shape) < 3:
        return False
    first, middle, last = shape[-3:]
    return middle != last and (first == middle or last < first)


def image_sides(shape: Sequence[int]) -> Sequence[int]:
    """`(H, W)`, wherever the channels are."""
    return shape[-3:-1] if has_channels_last(shape) else shape[-2:]


class ImageInput(nn.Module):
    """Convolutions over `[..., H, W]` or `[..., H, W, C]`. Leading axes become channels."""

    largest_byte: Tensor | None

    def __init__(self, spec: TensorSpec, layers: _Layers, activation: Activation) -> None:
        super().__init__()
        shape = spec.shape
        self._rank = len(shape)
        self.register_buffer("largest_byte", largest := _largest_byte(spec))
        self._scale = 1 / 255 if spec.dtype == "uint8" and largest is None else 1.0
        self._channels_last = has_channels_last(shape)
        height, width = image_sides(shape)
        channels = spec.numel // (height * width)
        self._shape = (channels, height, width)
        self._activation = activation
        self.layers = nn.ModuleList()
        for layer in layers:
            if len(layer) not in (3, 4) or 0 in layer[:3]:
                raise ConfigError(
                    "each of conv_layer_params is (filters, kernel_size, stride), all positive, "
                    f"and an optional padding, not {layer}."
                )
            filters, kernel, stride, padding = (*layer, 0)[:4]
            height, width = ((n + 2 * padding - kernel) // stride + 1 for n in (height, width))
            if min(height, width) < 1:
                raise ConfigError(
                    f"conv_layer_params shrink an image of shape {shape} to nothing at {layer}. "
                    "Use smaller kernels or strides."
                )
            self.layers.append(nn.Conv2d(channels, filters, kernel, stride, padding))
            channels = filters
        self.size = channels * height * width

    def forward(self, leaf: Tensor) -> Tensor:
        outer = leaf.shape[: leaf.ndim - self._rank]
        leaf = leaf if self.largest_byte is None else leaf / self.largest_byte
        images = leaf.movedim(-1, -3) if self._channels_last else leaf
        images = images.reshape(-1, *self._shape).float() * self._scale
        for layer in self.layers:
            images = self._activation(layer(images))
        return images.reshape(*outer, self.size)


def _default_input(spec: TensorSpec) -> FlatInput | ImageInput:
    """A plane without channels may be a table or a stack of vectors, so it has to be large."""
    rank, has_categories = len(spec.shape), spec.is_discrete and np.max(spec.maximum) > 1
    side = min(image_sides(spec.shape)) if rank >= 2 and not has_categories else 0
    for least, layers in _DEFAULT_CONVOLUTIONS.items():
        if side >= least and (rank >= 3 or least == max(_DEFAULT_CONVOLUTIONS)):
            return ImageInput(spec, layers, torch.relu)
    return FlatInput(spec)


def input_modules(
    specs: Sequence[TensorSpec], layers: _Layers | None, activation: Activation
) -> list[FlatInput | ImageInput]:
    """A module for each leaf. `layers` is the `conv_layer_params` of `EncodingNetwork`."""
    if layers is None:
        return list(map(_default_input, specs))
    image_rank = min(3, max(len(spec.shape) for spec in specs))
    if layers and image_rank < 2:
        raise ConfigError("conv_layer_params is set, but no observation is an image. Unset it.")
    return [
        ImageInput(spec, layers, activation)
        if layers and len(spec.shape) >= image_rank
        else FlatInput(spec)
        for spec in specs
    ]
