"""Turns any nest of observations into one feature vector."""

import inspect
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from alf_like.core.checks import Count, Range
from alf_like.core.errors import ConfigError
from alf_like.core.nest import Nest, flatten
from alf_like.core.time_step import StepType
from alf_like.networks.inputs import input_modules
from alf_like.networks.layers import Activation, linear

LayerSize = Annotated[int, Range(1, 1_000_000)]
FcLayers = Sequence[LayerSize] | None
ConvLayers = Sequence[Sequence[Count]] | None


class Network(nn.Module):
    """The base class of networks. A recurrent one overrides `initial_state`."""

    def initial_state(self, batch_size: int) -> Nest:
        return ()

    def with_losses(
        self, observation: Nest, state: Nest = (), step_type: Tensor | None = None
    ) -> tuple[tuple[Any, dict[str, Tensor]], Nest]:
        """As a call, with the network's own named losses beside its output. DQN trains on them."""
        output, state = self(observation, state, step_type)
        return (output, {}), state


class EncodingNetwork(Network):
    """Convolutions for images, then fully connected layers over all leaves, then an LSTM or GRU.

    Args:
        input_spec: A nest of specs.
        fc_layer_params: The width of each fully connected layer.
        conv_layer_params: `(filters, kernel_size, stride[, padding])` for each convolution, on the
            leaves with three axes or more or, if there are none, those with two. Unset, ReLU
            convolutions that suit its size go on each leaf with channels and sides of at least 8,
            or with two axes of at least 36. `()` flattens images.
        lstm_hidden_size: The width of the LSTM, if there is to be one.
        activation: Follows every fully connected layer, and those of `conv_layer_params`.
        orthogonal_init: Whether fully connected layers start orthogonal.
        gru_hidden_size: The width of a GRU in place of the LSTM.
    """

    def __init__(
        self,
        input_spec: Nest,
        fc_layer_params: FcLayers = None,
        conv_layer_params: ConvLayers = None,
        lstm_hidden_size: int | None = None,
        activation: Activation = torch.relu,
        orthogonal_init: bool = False,
        gru_hidden_size: int | None = None,
    ) -> None:
        super().__init__()
        if lstm_hidden_size and gru_hidden_size:
            raise ConfigError("lstm_hidden_size and gru_hidden_size are both set. Unset one.")
        inputs = input_modules(flatten(input_spec), conv_layer_params, activation)
        self.inputs = nn.ModuleList(inputs)
        sizes = [sum(module.size for module in inputs), *(fc_layer_params or ())]
        gain = math.sqrt(2) if orthogonal_init else None
        self.layers = nn.ModuleList(linear(a, b, gain) for a, b in itertools.pairwise(sizes))
        self.lstm = nn.LSTMCell(sizes[-1], lstm_hidden_size) if lstm_hidden_size else None
        self.gru = nn.GRUCell(sizes[-1], gru_hidden_size) if gru_hidden_size else None
        self.output_size: int = lstm_hidden_size or gru_hidden_size or sizes[-1]
        self._num_state_parts = 2 if lstm_hidden_size else 1 if gru_hidden_size else 0
        self._activation = activation

    def initial_state(self, batch_size: int) -> Nest:
        cell: Any = self.lstm or self.gru
        shape = (batch_size, self.output_size)
        return tuple(cell.weight_hh.new_zeros(shape) for _ in range(self._num_state_parts))

    def forward(
        self, observation: Nest, state: Nest = (), step_type: Tensor | None = None
    ) -> tuple[Tensor, Nest]:
        parts = [module(leaf) for module, leaf in zip(self.inputs, flatten(observation))]
        features = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
        outer = features.shape[:-1]
        if len(outer) > 1:
            features = features.flatten(0, -2)
        for layer in self.layers:
            features = self._activation(layer(features))
        if len(outer) > 1:
            features = features.unflatten(0, outer)
        if not self._num_state_parts:
            return features, state
        goes_on = None if step_type is None else (step_type != StepType.FIRST).unsqueeze(-1)
        if len(outer) == 1:
            state = self._remember(features, state, goes_on)
            return state[0], state
        outputs = []
        for t, step_features in enumerate(features):
            state = self._remember(step_features, state, None if goes_on is None else goes_on[t])
            outputs.append(state[0])
        return torch.stack(outputs), state

    def _remember(self, features: Tensor, state: Nest, goes_on: Tensor | None) -> Nest:
        if goes_on is not None:
            state = tuple(part * goes_on for part in state)
        if self.gru is not None:
            return (self.gru(features, state[0]),)
        assert self.lstm is not None
        return self.lstm(features, state)


def build_encoder(input_spec: Nest, arguments: Mapping[str, Any]) -> EncodingNetwork:
    """The encoder of a network, from those of the network's `arguments` that are an encoder's.

    A constructor passes its `locals()`, so each of its parameters that is named like one of
    `EncodingNetwork` reaches the encoder.
    """
    _, *names = inspect.signature(EncodingNetwork).parameters
    return EncodingNetwork(input_spec, **{n: arguments[n] for n in names if n in arguments})


class NetworkWithEncoder(Network):
    """Its `encoder` comes from `build_encoder`, and has all of its recurrent state."""

    def __init__(self, input_spec: Nest, arguments: Mapping[str, Any]) -> None:
        super().__init__()
        self.encoder = build_encoder(input_spec, arguments)

    def initial_state(self, batch_size: int) -> Nest:
        return self.encoder.initial_state(batch_size)
