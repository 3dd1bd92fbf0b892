"""A network without parameters, which runs many sets of given weights at once."""

import itertools
import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from alf_like.core.errors import ConfigError
from alf_like.core.nest import Nest, flatten
from alf_like.networks.encoder import ConvLayers, FcLayers
from alf_like.networks.inputs import FlatInput, ImageInput, has_channels_last
from alf_like.networks.layers import Activation


class ParticleNetwork(nn.Module):
    """Convolutions, then fully connected layers, then a linear output. Bytes are scaled to [0, 1].

    A particle is a vector of each layer's weight and then its bias, laid out as
    `torch.nn.utils.parameters_to_vector` does for `Conv2d` and `Linear` layers.

    Attributes:
        num_weights: The length of a particle.
        scale: For each weight, one over the root of its layer's fan-in.
    """

    scale: Tensor

    def __init__(
        self,
        input_spec: Nest,
        output_size: int,
        fc_layer_params: FcLayers = None,
        conv_layer_params: ConvLayers = None,
        activation: Activation = torch.relu,
    ) -> None:
        super().__init__()
        specs = flatten(input_spec)
        self.inputs = nn.ModuleList(flat := list(map(FlatInput, specs)))
        self._activation = activation
        self._convolutions: list[tuple[int, int]] = []  # Strides and paddings.
        self._shapes: list[tuple[int, ...]] = []
        size = sum(module.size for module in flat)
        if conv_layer_params:
            if len(specs) > 1 or len(specs[0].shape) < 2 or specs[0].is_discrete:
                raise ConfigError(
                    f"conv_layer_params needs one image as the input, not "
                    f"{', '.join(map(str, specs))}. Unset it."
                )
            with torch.device("meta"):
                plan = ImageInput(specs[0], conv_layer_params, activation)
            self._image_shape, size = specs[0].shape, plan.size
            self._shapes = [tuple(p.shape) for p in plan.parameters() if p.ndim > 1]
            self._convolutions = [(layer[2], (*layer, 0)[3]) for layer in conv_layer_params]
        sizes = [size, *(fc_layer_params or ()), output_size]
        self._shapes += [(b, a) for a, b in itertools.pairwise(sizes)]
        self._lengths = [n for shape in self._shapes for n in (math.prod(shape), shape[0])]
        self.num_weights = sum(self._lengths)
        scales = [
            torch.full((math.prod(shape) + shape[0],), math.prod(shape[1:]) ** -0.5)
            for shape in self._shapes
        ]
        self.register_buffer("scale", torch.cat(scales), persistent=False)

    def forward(self, particles: Tensor, inputs: Nest) -> Tensor:
        """`[P, num_weights]` and `[B, ...]` to `[P, B, output_size]`."""
        parts = particles.split(self._lengths, 1)
        layers = [
            (weight.unflatten(1, shape), bias)
            for shape, weight, bias in zip(self._shapes, parts[::2], parts[1::2])
        ]
        features = torch.cat([read(leaf) for read, leaf in zip(self.inputs, flatten(inputs))], 1)
        depth = len(self._convolutions)
        if depth:
            features = self._convolved(features, layers[:depth])
        for index, (weight, bias) in enumerate(layers[depth:]):
            features = self._activation(features) if index else features
            features = features @ weight.mT + bias.unsqueeze(1)
        return features.float()

    def _convolved(self, pixels: Tensor, layers: list[tuple[Tensor, Tensor]]) -> Tensor:
        """The particles lie side by side in the channels, each a group of the convolution."""
        images = pixels.unflatten(1, self._image_shape)
        images = images.movedim(-1, -3) if has_channels_last(self._image_shape) else images
        images, groups = images.reshape(len(images), -1, *images.shape[-2:]), 1
        for (weight, bias), (stride, padding) in zip(layers, self._convolutions):
            images = functional.conv2d(
                images, weight.flatten(0, 1), bias.flatten(), stride, padding, groups=groups
            )
            images, groups = self._activation(images), len(weight)
        return images.reshape(len(images), groups, -1).transpose(0, 1)
