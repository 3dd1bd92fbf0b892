"""Networks from a batch of inputs to logits or regressed values, as `head(features(inputs))`."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from alf_like import configurable
from alf_like.core.checks import Fraction, PositiveCount
from alf_like.core.errors import ConfigError
from alf_like.core.nest import Nest, flatten
from alf_like.core.specs import TensorSpec
from alf_like.networks.encoder import LayerSize
from alf_like.networks.inputs import FlatInput, build_module, has_channels_last
from alf_like.networks.layers import Activation, ResidualBlock, linear_head, normalized_convolution
from alf_like.networks.text import TransformerClassifier


@configurable(denylist=["input_spec", "num_classes"])
class MLP(nn.Module):
    """Fully connected layers over all the numbers of an input.

    Args:
        fc_layer_params: The width of each hidden layer.
        dropout: The share of each hidden layer that is dropped in training.
    """

    def __init__(
        self,
        input_spec: Nest,
        num_classes: PositiveCount,
        fc_layer_params: Sequence[LayerSize] = (256, 256),
        activation: Activation = torch.relu,
        dropout: Fraction = 0.0,
    ) -> None:
        super().__init__()
        if input_spec is None:
            raise ConfigError(
                "MLP reads numbers, and the data is text. Use @TransformerClassifier."
            )
        self.inputs = nn.ModuleList(inputs := [FlatInput(spec) for spec in flatten(input_spec)])
        sizes = [sum(module.size for module in inputs), *fc_layer_params]
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in itertools.pairwise(sizes))
        self.dropout = nn.Dropout(dropout)
        self._activation = activation
        self.feature_size = sizes[-1]
        self.head = linear_head(self.feature_size, num_classes)

    def features(self, inputs: Nest) -> Tensor:
        """`[B, feature_size]`."""
        parts = [module(leaf) for module, leaf in zip(self.inputs, flatten(inputs))]
        hidden = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
        for layer in self.layers:
            hidden = self.dropout(self._activation(layer(hidden)))
        return hidden

    def forward(self, inputs: Nest) -> Tensor:
        return self.head(self.features(inputs))


@configurable(denylist=["input_spec", "num_classes"])
class ResNet(nn.Module):
    """A small residual network (He et al., 2016) for `[C, H, W]` or `[H, W, C]` images.

    Args:
        channels: The width of each stage. Each after the first halves the sides, down to 2.
        blocks_per_stage: A block has two convolutions.
        stem_stride: By how much the first convolution shrinks the sides. Unset, by what brings
            the shorter one to at most 32, up to 4.
    """

    def __init__(
        self,
        input_spec: Nest,
        num_classes: PositiveCount,
        channels: Sequence[LayerSize] = (16, 32, 64),
        blocks_per_stage: PositiveCount = 1,
        stem_stride: PositiveCount | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(input_spec, TensorSpec) or len(input_spec.shape) != 3:
            raise ConfigError(
                f"ResNet reads images with three axes, and an input is {input_spec or 'text'}. "
                "Unset model_ctor, or give the images an axis for their channels."
            )
        if not channels:
            raise ConfigError("ResNet.channels is empty. Give a stage's width.", "ResNet.channels")
        self._channel_axis = -1 if has_channels_last(input_spec.shape) else -3
        sides = list(input_spec.shape)
        width = sides.pop(self._channel_axis)
        stride = stem_stride or min(4, math.ceil(min(sides) / 32))
        self.stem = normalized_convolution(width, channels[0], 2 * stride + 1, stride)
        self.blocks = nn.Sequential()
        width, side = channels[0], math.ceil(max(sides) / stride)
        for stage, block in itertools.product(range(len(channels)), range(blocks_per_stage)):
            # Batch norm needs more than one number, also from a last batch of one image.
            stride = 2 if stage and not block and side > 2 else 1
            self.blocks.append(ResidualBlock(width, channels[stage], stride))
            width, side = channels[stage], math.ceil(side / stride)
        self.feature_size = width
        self.head = linear_head(width, num_classes)

    def features(self, images: Tensor) -> Tensor:
        """`[B, feature_size]`: the mean of each of the last channels."""
        images = images.movedim(self._channel_axis, -3).float()
        # Convolutions are faster in this layout, and pass it on.
        hidden = torch.relu(self.stem(images)).contiguous(memory_format=torch.channels_last)
        return self.blocks(hidden).mean((-2, -1))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))


def build_model(
    ctor: Callable[..., nn.Module] | None, input_spec: Nest, num_outputs: int, parameter: str
) -> nn.Module:
    """The model of a supervised algorithm. Without `ctor`, the built-in one that suits the inputs.

    `build_module` says how `ctor` is called. It may also ask for `num_outputs`, or its synonym
    `num_classes`. Errors call it `parameter`.
    """
    if ctor is None:
        is_image = isinstance(input_spec, TensorSpec) and len(input_spec.shape) == 3
        ctor = TransformerClassifier if input_spec is None else ResNet if is_image else MLP
    sizes = {"num_classes": num_outputs, "num_outputs": num_outputs}
    try:
        return build_module(ctor, input_spec, parameter, **sizes)
    except ConfigError as error:
        error.parameter = error.parameter or parameter
        raise
