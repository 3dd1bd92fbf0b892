"""Turns any nest of observations into one feature vector."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Annotated

import torch
from torch import Tensor, nn

from alf_like.core._checks import Count, Range
from alf_like.core.errors import ConfigError
from alf_like.core.nest import Nest, flatten
from alf_like.core.specs import TensorSpec
from alf_like.core.time_step import StepType

Activation = Callable[[Tensor], Tensor]
LayerSize = Annotated[int, Range(1, 1_000_000)]
FcLayers = Sequence[LayerSize] | None
ConvLayers = Sequence[Sequence[Count]] | None


class _Head(nn.Linear):
    """Stays in float32 under `enable_amp`. bfloat16 would round a value of 300 to the nearest 2."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.is_autocast_enabled(input.device.type):
            return nn.functional.linear(input, self.weight, self.bias)
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input.float())

    def _get_name(self) -> str:
        return "Linear"


def linear(in_size: int, out_size: int, gain: float | None = None) -> nn.Linear:
    """A linear layer: orthogonal with this gain and a zero bias, or with torch's default."""
    return _initialized(nn.Linear(in_size, out_size), gain)


def _head(in_size: int, out_size: int, gain: float | None = None) -> nn.Linear:
    """A `linear` layer for a network's output."""
    return _initialized(_Head(in_size, out_size), gain)


def _initialized(layer: nn.Linear, gain: float | None) -> nn.Linear:
    if gain is not None:
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return layer


class Network(nn.Module):
    """The base class of networks. A recurrent one overrides `initial_state`."""

    def initial_state(self, batch_size: int) -> Nest:
        return ()


class _Input(nn.Module):
    """One leaf as a float vector: categories one-hot, and bytes scaled to [0, 1]."""

    categories: Tensor
    elements: Tensor

    def __init__(self, spec: TensorSpec) -> None:
        super().__init__()
        self._spec = spec
        self.size = sum(spec.num_categories) if spec.is_discrete else spec.numel
        if spec.is_discrete:
            counts = torch.tensor(spec.num_categories)
            categories = torch.cat([torch.arange(count) for count in spec.num_categories])
            self.register_buffer("categories", categories, persistent=False)
            self.register_buffer("elements", torch.repeat_interleave(counts), persistent=False)

    def forward(self, leaf: Tensor) -> Tensor:
        spec = self._spec
        if len(spec.shape) != 1:
            leaf = leaf.reshape(*leaf.shape[: leaf.ndim - len(spec.shape)], spec.numel)
        if spec.is_discrete:
            return (leaf.index_select(-1, self.elements) == self.categories).float()
        return leaf / 255 if spec.dtype == "uint8" else leaf.float()


def _has_channels_last(shape: Sequence[int]) -> bool:
    """Two equal neighbours are the sides of a square. Failing that, channels are the fewest."""
    if len(shape) < 3:
        return False
    first, middle, last = shape[-3:]
    return middle != last and (first == middle or last < first)


class _ImageInput(nn.Module):
    """Convolutions over `[..., H, W]` or `[..., H, W, C]`. Leading axes become channels."""

    def __init__(
        self, spec: TensorSpec, layers: Sequence[Sequence[int]], activation: Activation
    ) -> None:
        super().__init__()
        shape = spec.shape
        self._rank = len(shape)
        self._scale = 1 / 255 if spec.dtype == "uint8" else 1.0
        self._channels_last = _has_channels_last(shape)
        height, width = shape[-3:-1] if self._channels_last else shape[-2:]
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
        images = leaf.movedim(-1, -3) if self._channels_last else leaf
        images = images.reshape(-1, *self._shape).float() * self._scale
        for layer in self.layers:
            images = self._activation(layer(images))
        return images.reshape(*outer, self.size)


def _reset_at_first(state: Nest, step_type: Tensor | None) -> Nest:
    if step_type is None:
        return state
    goes_on = (step_type != StepType.FIRST).unsqueeze(-1)
    return tuple(part * goes_on for part in state)


class EncodingNetwork(Network):
    """Convolutions for images, then fully connected layers over all leaves, then an LSTM.

    Args:
        input_spec: A nest of specs.
        fc_layer_params: The width of each fully connected layer.
        conv_layer_params: `(filters, kernel_size, stride[, padding])` for each convolution. Images
            are the leaves with three axes or more or, if there are none, those with two.
        lstm_hidden_size: The width of the LSTM, if there is to be one.
        activation: Follows every convolution and fully connected layer.
        orthogonal_init: Whether fully connected layers start orthogonal.
    """

    def __init__(
        self,
        input_spec: Nest,
        fc_layer_params: FcLayers = None,
        conv_layer_params: ConvLayers = None,
        lstm_hidden_size: int | None = None,
        activation: Activation = torch.relu,
        orthogonal_init: bool = False,
    ) -> None:
        super().__init__()
        specs = flatten(input_spec)
        image_rank = min(3, max(len(spec.shape) for spec in specs))
        if conv_layer_params and image_rank < 2:
            raise ConfigError("conv_layer_params is set, but no observation is an image. Unset it.")
        self.inputs = nn.ModuleList(
            _ImageInput(spec, conv_layer_params, activation)
            if conv_layer_params and len(spec.shape) >= image_rank
            else _Input(spec)
            for spec in specs
        )
        sizes = [sum(module.size for module in self.inputs), *(fc_layer_params or ())]  # type: ignore[misc]
        gain = math.sqrt(2) if orthogonal_init else None
        self.layers = nn.ModuleList(linear(a, b, gain) for a, b in itertools.pairwise(sizes))
        self.lstm = nn.LSTMCell(sizes[-1], lstm_hidden_size) if lstm_hidden_size else None
        self.output_size: int = lstm_hidden_size or sizes[-1]
        self._activation = activation

    def initial_state(self, batch_size: int) -> Nest:
        if self.lstm is None:
            return ()
        return tuple(self.lstm.weight_hh.new_zeros(batch_size, self.output_size) for _ in range(2))

    def forward(
        self, observation: Nest, state: Nest = (), step_type: Tensor | None = None
    ) -> tuple[Tensor, Nest]:
        # Calling `forward` skips the hook machinery, which costs as much as these small steps.
        parts = [module.forward(leaf) for module, leaf in zip(self.inputs, flatten(observation))]
        features = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
        outer = features.shape[:-1]
        if len(outer) > 1:
            features = features.flatten(0, -2)
        for layer in self.layers:
            features = self._activation(layer(features))
        if len(outer) > 1:
            features = features.unflatten(0, outer)
        if self.lstm is None:
            return features, state
        if len(outer) == 1:
            state = self.lstm(features, _reset_at_first(state, step_type))
            return state[0], state
        outputs = []
        for t, step_features in enumerate(features):
            state = _reset_at_first(state, None if step_type is None else step_type[t])
            state = self.lstm(step_features, state)
            outputs.append(state[0])
        return torch.stack(outputs), state


class _Encoded(Network):
    """A head on an encoder."""

    encoder: EncodingNetwork

    def initial_state(self, batch_size: int) -> Nest:
        return self.encoder.initial_state(batch_size)
