"""Value functions. `EncodingNetwork` describes the layer parameters."""

import torch
from torch import Tensor

from alf_like.core._configurable import configurable
from alf_like.core.nest import Nest
from alf_like.core.specs import TensorSpec, action_mask
from alf_like.networks.encoder import (
    Activation,
    ConvLayers,
    EncodingNetwork,
    FcLayers,
    LayerSize,
    Network,
    _Encoded,
    _head,
)
from alf_like.ops.masking import mask_illegal


@configurable(denylist=["observation_spec"])
class ValueNetwork(_Encoded):
    """V(s)."""

    def __init__(
        self,
        observation_spec: Nest,
        fc_layer_params: FcLayers = (64, 64),
        conv_layer_params: ConvLayers = None,
        lstm_hidden_size: LayerSize | None = None,
        activation: Activation = torch.tanh,
        orthogonal_init: bool = True,
    ) -> None:
        super().__init__()
        self.encoder = EncodingNetwork(
            observation_spec,
            fc_layer_params,
            conv_layer_params,
            lstm_hidden_size,
            activation,
            orthogonal_init,
        )
        self.head = _head(self.encoder.output_size, 1, 1.0 if orthogonal_init else None)

    def forward(
        self, observation: Nest, state: Nest = (), step_type: Tensor | None = None
    ) -> tuple[Tensor, Nest]:
        features, state = self.encoder(observation, state, step_type)
        return self.head(features).squeeze(-1), state


@configurable(denylist=["observation_spec", "action_spec"])
class QNetwork(_Encoded):
    """Q(s, a) for every discrete action, `[..., A]`. An illegal action's value is -1e30."""

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: TensorSpec,
        fc_layer_params: FcLayers = (128, 128),
        conv_layer_params: ConvLayers = None,
        lstm_hidden_size: LayerSize | None = None,
        activation: Activation = torch.relu,
    ) -> None:
        super().__init__()
        self.encoder = EncodingNetwork(
            observation_spec, fc_layer_params, conv_layer_params, lstm_hidden_size, activation
        )
        self.head = _head(self.encoder.output_size, action_spec.num_categories[0])

    def forward(
        self, observation: Nest, state: Nest = (), step_type: Tensor | None = None
    ) -> tuple[Tensor, Nest]:
        features, state = self.encoder(observation, state, step_type)
        return mask_illegal(self.head(features), action_mask(observation)), state


@configurable(denylist=["observation_spec", "action_spec"])
class CriticNetwork(Network):
    """Q(s, a) for a continuous action. It is called with the pair `(observation, action)`."""

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: TensorSpec,
        joint_fc_layer_params: FcLayers = (256, 256),
        activation: Activation = torch.relu,
    ) -> None:
        super().__init__()
        self.encoder = EncodingNetwork(
            (observation_spec, action_spec), joint_fc_layer_params, activation=activation
        )
        self.head = _head(self.encoder.output_size, 1)

    def forward(
        self, inputs: tuple[Nest, Tensor], state: Nest = (), step_type: Tensor | None = None
    ) -> tuple[Tensor, Nest]:
        return self.head(self.encoder(inputs)[0]).squeeze(-1), state
