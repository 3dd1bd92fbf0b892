"""Turns any nest of observations into one feature vector."""

import functools
import inspect
import itertools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from alf_like import configurable, ops
from alf_like.core.checks import Count, Fraction, Range
from alf_like.core.errors import ConfigError
from alf_like.core.nest import Nest, flatten
from alf_like.core.time_step import StepType
from alf_like.networks.inputs import ImageInput, Trunk, input_modules
from alf_like.networks.layers import Activation, Norm, ResidualLayers, hidden_layer

_log = logging.getLogger(__name__)

LayerSize = Annotated[int, Range(1, 1_000_000)]
FcLayers = Sequence[LayerSize] | None
ConvLayers = Sequence[Sequence[Count]] | None
EncoderCtor = Callable[..., nn.Module]
MemoryCtor = Callable[[int], nn.Module] | None

# What a network hands on to its encoder.
_SHAPE = ("fc_layer_params", "conv_layer_params", "lstm_hidden_size", "gru_hidden_size")
_STYLE = ("activation", "orthogonal_init")
_MEMORIES = ("lstm_hidden_size", "gru_hidden_size", "memory_ctor")
_TRUNK = "EncodingNetwork.trunk_ctor"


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


@configurable(denylist=["input_spec"])
class EncodingNetwork(Network):
    """Convolutions for images, then fully connected layers over all leaves, then a memory.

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
        norm: Comes before the activation of every convolution and fully connected layer.
        dropout: The share of each fully connected layer that an update drops, before its norm.
        residual: Makes each of `fc_layer_params` a block of two layers with a shortcut. A plain
            layer comes first, and wherever the width changes.
        trunk_ctor: Builds a module of your own, which reads the whole input in place of the
            convolutions. `Trunk` says what it gets.
        layers_ctor: Builds a module in place of the fully connected layers, such as `SimbaLayers`,
            from the input's size, `fc_layer_params` and `activation`. It maps `[N, size]` to
            `[N, last width]`.
        memory_ctor: Builds a `Network` in place of the LSTM, such as `AttentionMemory`, from the
            size of its input. It has an `output_size`, and forgets at each FIRST step.

    Attributes:
        idle_settings: Those of `norm`, `dropout` and `residual` that are set, and reach no layer.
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
        norm: Norm = None,
        dropout: Fraction = 0.0,
        residual: bool = False,
        trunk_ctor: EncoderCtor | None = None,
        layers_ctor: Callable[..., nn.Module] | None = None,
        memory_ctor: MemoryCtor = None,
    ) -> None:
        super().__init__()
        given = locals()
        if len(memories := [name for name in _MEMORIES if given[name]]) > 1:
            raise ConfigError(f"{memories[0]} and {memories[1]} are both set. Unset one.")
        self.trunk = None
        if trunk_ctor is None:
            inputs = input_modules(flatten(input_spec), conv_layer_params, activation, norm)
            self.inputs, size = nn.ModuleList(inputs), sum(module.size for module in inputs)
        else:
            self.trunk = _trunk(input_spec, trunk_ctor, conv_layer_params)
            size = self.trunk.size
        gain = math.sqrt(2) if orthogonal_init else None
        layer = functools.partial(hidden_layer, gain=gain, norm=norm, dropout=dropout)
        sizes = [size, *(fc_layer_params or ())]
        self.layers = nn.ModuleList()
        self.own_layers = None
        if layers_ctor and fc_layer_params:
            self.own_layers = layers_ctor(size, fc_layer_params, activation)
        for before, width in () if layers_ctor else itertools.pairwise(sizes):
            if not (residual and self.layers and before == width):
                self.layers.append(layer(before, width))
            if residual:
                pair = layer(width, width), layer(width, width)
                self.layers.append(ResidualLayers(*pair, activation))
        convolves = trunk_ctor is None and any(isinstance(each, ImageInput) for each in inputs)
        asked = {"norm": norm and not convolves, "dropout": dropout, "residual": residual}
        self.idle_settings = () if self.layers else tuple(name for name in asked if asked[name])
        self.lstm = nn.LSTMCell(sizes[-1], lstm_hidden_size) if lstm_hidden_size else None
        self.gru = nn.GRUCell(sizes[-1], gru_hidden_size) if gru_hidden_size else None
        self.memory_network: Any = memory_ctor and _memory(memory_ctor, sizes[-1])
        size = getattr(self.memory_network, "output_size", sizes[-1])
        self.output_size: int = lstm_hidden_size or gru_hidden_size or size
        self._num_state_parts = 2 if lstm_hidden_size else 1 if gru_hidden_size else 0
        self._trunk_remembers = bool(self.trunk and flatten(self.trunk.initial_state(1)))
        self._activation = activation

    def initial_state(self, batch_size: int) -> Nest:
        cell: Any = self.lstm or self.gru
        shape = (batch_size, self.output_size)
        own = tuple(cell.weight_hh.new_zeros(shape) for _ in range(self._num_state_parts))
        own = own if self.memory_network is None else self.memory_network.initial_state(batch_size)
        if self.trunk is None or not self._trunk_remembers:
            return own
        return self.trunk.initial_state(batch_size), own

    def forward(
        self, observation: Nest, state: Nest = (), step_type: Tensor | None = None
    ) -> tuple[Tensor, Nest]:
        if self.trunk is None:
            parts = [module(leaf) for module, leaf in zip(self.inputs, flatten(observation))]
            features = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
            return self._encode(features, state, step_type)
        trunk_state, state = state if self._trunk_remembers else ((), state)
        features, trunk_state = self.trunk(observation, trunk_state, step_type)
        features, state = self._encode(features, state, step_type)
        return features, (trunk_state, state) if self._trunk_remembers else state

    def _encode(
        self, features: Tensor, state: Nest, step_type: Tensor | None
    ) -> tuple[Tensor, Nest]:
        outer = features.shape[:-1]
        if len(outer) > 1:
            features = features.flatten(0, -2)
        if self.own_layers is not None:
            features = self.own_layers(features)
        for layer in self.layers:
            features = layer(features)
            features = features if type(layer) is ResidualLayers else self._activation(features)
        if len(outer) > 1:
            features = features.unflatten(0, outer)
        if self.memory_network is not None:
            return self.memory_network(features, state, step_type)
        if not self._num_state_parts:
            return features, state
        goes_on = None if step_type is None else (step_type != StepType.FIRST).unsqueeze(-1)
        if len(outer) == 1:
            return self._remember((features, goes_on), state)
        return ops.scan(self._remember, state, (features, goes_on))

    def _remember(self, inputs: tuple[Tensor, Tensor | None], state: Nest) -> tuple[Tensor, Nest]:
        features, goes_on = inputs
        if goes_on is not None:
            state = tuple(part * goes_on for part in state)
        if self.gru is not None:
            state = (self.gru(features, state[0]),)
        else:
            assert self.lstm is not None
            state = self.lstm(features, state)
        return state[0], state


def _memory(ctor: Any, input_size: int) -> nn.Module:
    memory = None if isinstance(ctor, nn.Module) else ctor(input_size)
    if not (isinstance(memory, Network) and hasattr(memory, "output_size")):
        raise ConfigError(
            "memory_ctor must build an alf_like.networks.Network that has an `output_size`, when "
            "it is called with its input's size. In gin, write its @Name without parentheses."
        )
    return memory


def _trunk(input_spec: Nest, ctor: EncoderCtor, conv_layer_params: ConvLayers) -> Trunk:
    if conv_layer_params:
        problem = "builds a trunk, which takes the place of the convolutions"
        raise ConfigError(f"{_TRUNK} {problem}. Unset conv_layer_params.", _TRUNK)
    trunk = Trunk(input_spec, ctor, _TRUNK)
    if isinstance(trunk.module, EncodingNetwork) and not list(trunk.parameters()):
        raise ConfigError(
            f"{_TRUNK} builds an EncodingNetwork without layers, since a function is given only "
            "the spec. Write it as in `functools.partial(EncodingNetwork, norm='layer')`.",
            _TRUNK,
        )
    return trunk


def _is_encoding_network(ctor: Any) -> bool:
    """Or a partial of it, or a subclass or a user's copy that takes the same arguments."""
    while isinstance(ctor, functools.partial):
        ctor = ctor.func
    if not any(base.__name__ == "EncodingNetwork" for base in getattr(ctor, "__mro__", ())):
        return False
    try:
        inspect.signature(ctor).bind_partial(**dict.fromkeys((*_SHAPE, *_STYLE, "trunk_ctor")))
    except TypeError:
        return False
    return True


def _settings(arguments: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """An `EncodingNetwork` class, and what a network's `arguments` give it."""
    ctor = arguments.get("encoder_ctor") or EncodingNetwork
    settings = dict.fromkeys(_SHAPE) | {n: arguments[n] for n in _SHAPE + _STYLE if n in arguments}
    memory = {"memory_ctor": arguments.get("memory_ctor")}
    if not _is_encoding_network(ctor):
        return EncodingNetwork, settings | memory | {"trunk_ctor": ctor}
    if memory["memory_ctor"] or "memory_ctor" in inspect.signature(ctor).parameters:
        settings |= memory  # A user's copy may be older than this parameter.
    return ctor, settings | getattr(ctor, "keywords", {})


def build_encoder(input_spec: Nest, arguments: Mapping[str, Any]) -> EncodingNetwork:
    """The encoder of a network, from those of the network's `arguments` that are an encoder's.

    A constructor passes its `locals()`. They may have `encoder_ctor`, and the parameters of
    `EncodingNetwork` from `fc_layer_params` to `gru_hidden_size`, and `memory_ctor`.

    An `encoder_ctor` that is `EncodingNetwork`, or a partial of it, gets those that it does not set
    itself. Any other builds a `Trunk`, which the fully connected and recurrent layers follow.
    """
    ctor, settings = _settings(arguments)
    try:
        return ctor(input_spec, **settings)
    except ConfigError as error:
        if error.parameter != _TRUNK or ctor is not EncodingNetwork or "trunk_ctor" not in settings:
            raise
        owner = f"{type(arguments['self']).__name__}." if "self" in arguments else ""
        name = f"{owner}encoder_ctor"
        raise ConfigError(error.message.replace(_TRUNK, name), name) from error.__cause__


def build_layers(
    input_spec: Nest, fc_layer_params: FcLayers, arguments: Mapping[str, Any]
) -> EncodingNetwork:
    """Only fully connected layers, with the activation, norm and so on of the network's encoder."""
    ctor, settings = _settings(arguments)
    shape = dict.fromkeys((*_SHAPE, "trunk_ctor", *settings.keys() & _MEMORIES))
    shape |= {"fc_layer_params": fc_layer_params, "conv_layer_params": ()}
    return ctor(input_spec, **settings | shape)


def warn_of_idle_settings(network: nn.Module, *encoders: nn.Module) -> None:
    """It is no error, since the binding may be meant for the run's other networks."""
    first, *others = (getattr(encoder, "idle_settings", ()) for encoder in encoders)
    if idle := [name for name in first if all(name in names for names in others)]:
        _log.warning(
            "%s has no layer for EncodingNetwork.%s to act on. Heads, trunks, recurrent layers and "
            "those of layers_ctor are left as they are, so give its encoder plain, fully connected "
            "layers.",
            *(type(network).__name__, " or ".join(idle)),
        )


class NetworkWithEncoder(Network):
    """Its `encoder` comes from `build_encoder`, and has all of its recurrent state."""

    def __init__(self, input_spec: Nest, arguments: Mapping[str, Any]) -> None:
        super().__init__()
        self.encoder = build_encoder(input_spec, arguments)
        warn_of_idle_settings(self, self.encoder)

    def initial_state(self, batch_size: int) -> Nest:
        return self.encoder.initial_state(batch_size)
