"""Policies. `EncodingNetwork` describes the layers, and `build_encoder` the `encoder_ctor`."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from alf_like import configurable
from alf_like.core.nest import Nest
from alf_like.core.specs import TensorSpec, action_mask
from alf_like.networks.distributions import Distribution
from alf_like.networks.encoder import (
    ConvLayers,
    EncoderCtor,
    EncodingNetwork,
    FcLayers,
    LayerSize,
    MemoryCtor,
    NetworkWithEncoder,
)
from alf_like.networks.layers import Activation, linear_head
from alf_like.networks.projections import NormalProjectionNetwork, build_projection


@configurable(denylist=["observation_spec", "action_spec"])
class ActorDistributionNetwork(NetworkWithEncoder):
    """A distribution over actions. An observation's `action_mask` rules illegal ones out."""

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        fc_layer_params: FcLayers = (64, 64),
        conv_layer_params: ConvLayers = None,
        lstm_hidden_size: LayerSize | None = None,
        activation: Activation = torch.tanh,
        orthogonal_init: bool = True,
        continuous_projection_net_ctor: Callable[..., nn.Module] = NormalProjectionNetwork,
        gru_hidden_size: LayerSize | None = None,
        encoder_ctor: EncoderCtor = EncodingNetwork,
        memory_ctor: MemoryCtor = None,
    ) -> None:
        super().__init__(observation_spec, locals())
        self._takes_mask = not isinstance(action_spec, TensorSpec) or action_spec.is_discrete
        size = self.encoder.output_size
        self.projection = build_projection(size, action_spec, continuous_projection_net_ctor)

    def forward(
        self, observation: Nest, state: Nest = (), step_type: Tensor | None = None
    ) -> tuple[Distribution, Nest]:
        features, state = self.encoder(observation, state, step_type)
        if self._takes_mask:
            return self.projection(features, action_mask(observation)), state
        return self.projection(features), state


@configurable(denylist=["observation_spec", "action_spec"])
class ActorNetwork(NetworkWithEncoder):
    """A deterministic continuous action in [-1, 1]."""

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: TensorSpec,
        fc_layer_params: FcLayers = (256, 256),
        conv_layer_params: ConvLayers = None,
        lstm_hidden_size: LayerSize | None = None,
        activation: Activation = torch.relu,
        gru_hidden_size: LayerSize | None = None,
        encoder_ctor: EncoderCtor = EncodingNetwork,
        memory_ctor: MemoryCtor = None,
    ) -> None:
        super().__init__(observation_spec, locals())
        self.head = linear_head(self.encoder.output_size, action_spec.numel)
        self._shape = action_spec.shape

    def forward(
        self, observation: Nest, state: Nest = (), step_type: Tensor | None = None
    ) -> tuple[Tensor, Nest]:
        features, state = self.encoder(observation, state, step_type)
        return self.head(features).tanh().reshape(features.shape[:-1] + self._shape), state
