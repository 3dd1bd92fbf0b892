"""Value functions. `EncodingNetwork` describes the layers, and `build_encoder` the rest."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from alf_like import configurable
from alf_like.core.errors import ConfigError
from alf_like.core.nest import Nest, flatten, map_structure
from alf_like.core.specs import TensorSpec
from alf_like.networks.encoder import (
    ConvLayers,
    EncoderCtor,
    EncodingNetwork,
    FcLayers,
    LayerSize,
    MemoryCtor,
    Network,
    NetworkWithEncoder,
    build_encoder,
    build_layers,
    warn_of_idle_settings,
)
from alf_like.networks.layers import Activation, linear_head


@configurable(denylist=["observation_spec"])
class ValueNetwork(NetworkWithEncoder):
    """V(s)."""

    def __init__(
        self,
        observation_spec: Nest,
        fc_layer_params: FcLayers = (64, 64),
        conv_layer_params: ConvLayers = None,
        lstm_hidden_size: LayerSize | None = None,
        activation: Activation = torch.tanh,
        orthogonal_init: bool = True,
        gru_hidden_size: LayerSize | None = None,
        encoder_ctor: EncoderCtor = EncodingNetwork,
        memory_ctor: MemoryCtor = None,
    ) -> None:
        super().__init__(observation_spec, locals())
        self.head = linear_head(self.encoder.output_size, 1, 1.0 if orthogonal_init else None)

    def forward(
        self, observation: Nest, state: Nest = (), step_type: Tensor | None = None
    ) -> tuple[Tensor, Nest]:
        features, state = self.encoder(observation, state, step_type)
        return self.head(features).squeeze(-1), state


@configurable(denylist=["observation_spec", "action_spec", "num_outputs"])
class CriticNetwork(Network):
    """Q(s, a) for a continuous action. It is called with the pair `(observation, action)`.

    The action joins for `joint_fc_layer_params`. All other layers, and a trunk, see the
    observation alone, so the recurrent state is the same whichever action is asked about. An
    algorithm that gives it `num_outputs` gets that many values on a last axis, such as quantiles.
    """

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: TensorSpec,
        joint_fc_layer_params: FcLayers = (256, 256),
        activation: Activation = torch.relu,
        observation_fc_layer_params: FcLayers = None,
        conv_layer_params: ConvLayers = None,
        lstm_hidden_size: LayerSize | None = None,
        gru_hidden_size: LayerSize | None = None,
        encoder_ctor: EncoderCtor = EncodingNetwork,
        num_outputs: int | None = None,
        memory_ctor: MemoryCtor = None,
    ) -> None:
        super().__init__()
        arguments = locals() | {"fc_layer_params": observation_fc_layer_params}
        self.observation_encoder = build_encoder(observation_spec, arguments)
        features = TensorSpec((self.observation_encoder.output_size,))
        self.encoder = build_layers((features, action_spec), joint_fc_layer_params, arguments)
        warn_of_idle_settings(self, self.observation_encoder, self.encoder)
        self.head = linear_head(self.encoder.output_size, num_outputs or 1)
        self._has_axis = num_outputs is not None

    def initial_state(self, batch_size: int) -> Nest:
        return self.observation_encoder.initial_state(batch_size)

    def forward(
        self, inputs: tuple[Nest, Tensor], state: Nest = (), step_type: Tensor | None = None
    ) -> tuple[Tensor, Nest]:
        observation, action = inputs
        features, state = self.observation_encoder(observation, state, step_type)
        values = self.head(self.encoder((features, action))[0])
        return values if self._has_axis else values.squeeze(-1), state


@configurable(denylist=["networks"])
class Ensemble(nn.ModuleList):
    """Networks that are called as one, such as twin critics. It gives a list of their outputs.

    Args:
        batched: Whether each layer of all members is one batched product. The first member's code
            then runs with the weights of all, so they must differ in nothing else.
    """

    def __init__(self, networks: Iterable[Network], batched: bool = False) -> None:
        super().__init__(networks)
        self._is_batched = batched
        if not batched:
            return
        problem = None
        if flatten(self.initial_state(1)) or list(self.buffers()):
            problem = "a memory, batch norm or other buffers"
        elif len({repr(network) for network in self}) > 1:
            problem = "different layers"
        if problem:
            key = "Ensemble.batched"
            raise ConfigError(f"{key} cannot join networks that have {problem}. Unset it.", key)

    def initial_state(self, batch_size: int) -> Nest:
        return tuple(network.initial_state(batch_size) for network in self)  # type: ignore[operator]

    def forward(
        self, inputs: Nest, state: Nest = (), step_type: Tensor | None = None
    ) -> tuple[list[Tensor], Nest]:
        states = state or ((),) * len(self)
        if self._is_batched:
            return list(self._stacked(inputs, states[0], step_type).unbind()), states
        outputs, states = zip(
            *(network(inputs, own, step_type) for network, own in zip(self, states))
        )
        return list(outputs), states

    def _stacked(self, *arguments: Any) -> Tensor:
        def member(weights: dict[str, Tensor]) -> Tensor:
            return torch.func.functional_call(self[0], weights, arguments)[0]

        weights = (dict(network.named_parameters()) for network in self)
        stacked = map_structure(lambda *each: torch.stack(each), *weights)
        return torch.vmap(member, randomness="different")(stacked)
