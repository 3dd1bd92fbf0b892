"""MuZero's representation, dynamics and prediction networks (Schrittwieser et al., 2020)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from alf_like import configurable
from alf_like.core.checks import Count
from alf_like.core.errors import ConfigError
from alf_like.core.nest import Nest, flatten
from alf_like.core.specs import TensorSpec
from alf_like.networks.encoder import (
    ConvLayers,
    EncoderCtor,
    EncodingNetwork,
    LayerSize,
    build_encoder,
    build_layers,
)
from alf_like.networks.inputs import FlatInput, has_channels_last, image_sides
from alf_like.networks.layers import Activation, ResidualBlock, linear_head, normalized_convolution

_GIVEN = ["observation_spec", "sizes"]
_LARGEST_SIDE = 20  # Of a hidden state. A Go board fits.


class OutputSizes(NamedTuple):
    num_actions: int
    value: int
    reward: int


class Inference(NamedTuple):
    """A hidden state and its predictions. `value` and `reward` are for a `Support` to read."""

    state: Nest
    logits: Tensor
    value: Tensor
    reward: Tensor | None = None


def _normalized(state: Tensor) -> Tensor:
    """Each state with a mean square of 1, so that it keeps its scale however deep a search goes."""
    axes = tuple(range(1, state.ndim))
    return state * (state.square().mean(axes, keepdim=True) + 1e-6).rsqrt()


class _Model(nn.Module):
    """A subclass has the modules `representation` and `prediction`, and `_dynamics`."""

    representation: nn.Module
    prediction: nn.Module

    def _add_heads(self, feature_size: int, sizes: OutputSizes) -> None:
        self._num_actions = sizes.num_actions
        self.policy_head, self.value_head, self.reward_head = (
            linear_head(feature_size, size, gain=0.1) for size in sizes
        )

    def _dynamics(self, state: Tensor, action: Tensor) -> Tensor:
        raise NotImplementedError

    def initial_inference(self, observation: Nest) -> Inference:
        """For observations `[B, ...]`."""
        state = _normalized(self.representation(observation))
        features = self.prediction(state)
        return Inference(state, self.policy_head(features), self.value_head(features))

    def recurrent_inference(self, state: Tensor, action: Tensor) -> Inference:
        """What follows the actions `[B]`, and their rewards."""
        one_hot = functional.one_hot(action, self._num_actions).to(state.dtype)
        state = _normalized(self._dynamics(state, one_hot))
        features = self.prediction(state)
        heads = (self.policy_head, self.value_head, self.reward_head)
        return Inference(state, *(layer(features) for layer in heads))


class _Layers(nn.Module):
    """Fully connected layers over a nest, and an optional last one without an activation."""

    def __init__(self, encoder: EncodingNetwork, output_size: int | None = None) -> None:
        super().__init__()
        self.encoder = encoder
        self.output = nn.Linear(encoder.output_size, output_size) if output_size else None

    def forward(self, inputs: Nest) -> Tensor:
        features = self.encoder(inputs)[0]
        return features if self.output is None else self.output(features)


@configurable(denylist=_GIVEN)
class MlpModel(_Model):
    """The hidden state is a vector, to which the dynamics add.

    Args:
        representation_layers: The widths of the layers between an observation and its state.
        dynamics_layers: Those between a state, with an action, and the next.
        prediction_layers: Those between a state and the heads for policy, value and reward.
        conv_layer_params: For images among the observations, as for `EncodingNetwork`.
        encoder_ctor: See `build_encoder`. A trunk is part of the representation.
    """

    def __init__(
        self,
        observation_spec: Nest,
        sizes: OutputSizes,
        state_size: LayerSize = 32,
        representation_layers: Sequence[LayerSize] = (64,),
        dynamics_layers: Sequence[LayerSize] = (64,),
        prediction_layers: Sequence[LayerSize] = (64,),
        conv_layer_params: ConvLayers = None,
        activation: Activation = torch.relu,
        encoder_ctor: EncoderCtor = EncodingNetwork,
    ) -> None:
        super().__init__()
        arguments = locals() | {"fc_layer_params": representation_layers}
        state, action = TensorSpec((state_size,)), TensorSpec((sizes.num_actions,))
        encoder = build_encoder(observation_spec, arguments)
        if flatten(encoder.initial_state(1)):
            raise ConfigError(
                "MlpModel.encoder_ctor builds an encoder with a recurrent state, which a search "
                "cannot carry. Use one without, and @FrameStacker for a memory.",
                "MlpModel.encoder_ctor",
            )
        self.representation = _Layers(encoder, state_size)
        encoder = build_layers((state, action), dynamics_layers, arguments)
        self.dynamics = _Layers(encoder, state_size)
        encoder = build_layers(state, prediction_layers, arguments)
        self.prediction = _Layers(encoder)
        self._add_heads(encoder.output_size, sizes)

    def _dynamics(self, state: Tensor, action: Tensor) -> Tensor:
        # Each number of a state has about the size 1. So the action weighs as much as all of them.
        return state + self.dynamics((state, action * math.sqrt(state.shape[-1])))


class _Planes(nn.Module):
    """A nest as `[B, C, H, W]`. Each number of a leaf without two sides fills a plane."""

    def __init__(self, spec: Nest) -> None:
        super().__init__()
        self._specs = flatten(spec)
        boards = [leaf for leaf in self._specs if len(leaf.shape) > 1]
        found = {tuple(image_sides(leaf.shape)) for leaf in boards}
        if len(found) != 1:
            shapes = ", ".join(str(leaf.shape) for leaf in self._specs)
            raise ConfigError(
                f"ResidualModel needs boards or images of one size, and the observation has the "
                f"shapes {shapes}. Use @MlpModel.",
                "MuzeroAlgorithm.model_ctor",
            )
        self.sides = found.pop()
        self.inputs = nn.ModuleList(inputs := [FlatInput(leaf) for leaf in self._specs])
        self.channels = sum(
            module.size // (math.prod(self.sides) if len(leaf.shape) > 1 else 1)
            for module, leaf in zip(inputs, self._specs)
        )
        if any(leaf.is_discrete and len(set(leaf.num_categories)) > 1 for leaf in boards):
            raise ConfigError(
                "ResidualModel needs the cells of a discrete board to have the same number of "
                "categories. Use @MlpModel.",
                "MuzeroAlgorithm.model_ctor",
            )

    def forward(self, observation: Nest) -> Tensor:
        planes = []
        for module, spec, leaf in zip(self.inputs, self._specs, flatten(observation)):
            numbers = module(leaf)
            if len(spec.shape) < 2:
                planes.append(numbers[..., None, None].expand(-1, -1, *self.sides))
                continue
            # A last axis holds the channels, if they come last, and the categories of each.
            last = module.size // spec.numel * (spec.shape[-1] ** has_channels_last(spec.shape))
            images = numbers.reshape(len(numbers), -1, *self.sides, last)
            planes.append(images.movedim(-1, 1).flatten(1, 2))
        return torch.cat(planes, 1)


@configurable(denylist=_GIVEN)
class ResidualModel(_Model):
    """The hidden state is a stack of planes, for boards and images.

    Strided convolutions first bring the longer side to at most 20. Each action has learned planes
    of its own, so it can stand for a cell, a column or nothing spatial.

    Args:
        channels: The planes of the hidden state.
        num_blocks: The residual blocks of the representation, and of the dynamics.
        head_size: The width of the layer before the heads for policy, value and reward.
    """

    def __init__(
        self,
        observation_spec: Nest,
        sizes: OutputSizes,
        channels: LayerSize = 16,
        num_blocks: Count = 1,
        head_size: LayerSize = 64,
    ) -> None:
        super().__init__()
        planes = _Planes(observation_spec)
        self.representation = layers = nn.Sequential(planes)
        sides, width = planes.sides, planes.channels
        while len(layers) == 1 or max(sides) > _LARGEST_SIDE:
            stride = 2 if max(sides) > _LARGEST_SIDE else 1
            layers.extend([normalized_convolution(width, channels, 3, stride), nn.ReLU()])
            sides, width = tuple(math.ceil(side / stride) for side in sides), channels
        layers.extend(ResidualBlock(channels, channels, 1) for _ in range(num_blocks))
        self.action_planes = nn.Parameter(torch.randn(sizes.num_actions, 2 * math.prod(sides)))
        self.dynamics = nn.Sequential(normalized_convolution(channels + 2, channels, 3, 1))
        self.dynamics.extend(ResidualBlock(channels, channels, 1) for _ in range(num_blocks))
        self.prediction = nn.Sequential(
            nn.Flatten(), nn.Linear(channels * math.prod(sides), head_size), nn.ReLU()
        )
        self._add_heads(head_size, sizes)

    def _dynamics(self, state: Tensor, action: Tensor) -> Tensor:
        planes = (action @ self.action_planes).unflatten(1, (2, *state.shape[2:]))
        return state + self.dynamics(torch.cat([state, planes], 1))
