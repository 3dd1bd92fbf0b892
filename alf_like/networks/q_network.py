"""Action values for discrete actions, from parts that combine freely."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from alf_like import configurable
from alf_like.core.checks import NonNegative
from alf_like.core.errors import ConfigError
from alf_like.core.nest import Nest
from alf_like.core.specs import TensorSpec, action_mask
from alf_like.networks.encoder import (
    ConvLayers,
    EncoderCtor,
    EncodingNetwork,
    FcLayers,
    LayerSize,
    MemoryCtor,
    Network,
    NetworkWithEncoder,
)
from alf_like.networks.layers import Activation, mlp_head
from alf_like.ops.masking import mask_illegal


class _PerAction(nn.Module):
    """Features to `[..., A, *shape]`. With a `value` stream it duels (Wang et al., 2016)."""

    def __init__(
        self, advantage: nn.Module, value: nn.Module | None, shape: tuple[int, ...]
    ) -> None:
        super().__init__()
        self.advantage, self.value, self._shape = advantage, value, shape

    def forward(self, features: Tensor) -> Tensor:
        advantage = self.advantage(features).unflatten(-1, (-1, *self._shape))
        if self.value is None:
            return advantage
        value = self.value(features).unflatten(-1, (1, *self._shape))
        return advantage + (value - advantage.mean(features.ndim - 1, keepdim=True))


@configurable(denylist=["observation_spec", "action_spec"])
class QNetwork(NetworkWithEncoder):
    """Q(s, a) for every discrete action, `[..., A]`. An illegal action's value is -1e30.

    Args:
        head_fc_layer_params: Hidden layers of the head; of each stream, if it duels.
        dueling: Whether the head is a state value plus advantages whose mean is 0.
        noisy_std: Makes the head's layers noisy, at first by this over the root of their width.
        head_ctor: A head that gives distributions of returns, such as `QuantileQHead`. Illegal
            actions are then left for the algorithm to mask.
        latent_ctor: A bottleneck with losses of its own before the head: `VariationalLatent`.
        encoder_ctor: See `build_encoder`.

    Attributes:
        gives_plain_values: Whether a value is one number, with no noise and no loss of its own.
    """

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: TensorSpec,
        fc_layer_params: FcLayers = (128, 128),
        conv_layer_params: ConvLayers = None,
        lstm_hidden_size: LayerSize | None = None,
        activation: Activation = torch.relu,
        gru_hidden_size: LayerSize | None = None,
        head_fc_layer_params: FcLayers = None,
        dueling: bool = False,
        noisy_std: NonNegative | None = None,
        head_ctor: Callable[..., Network] | None = None,
        latent_ctor: Callable[..., nn.Module] | None = None,
        encoder_ctor: EncoderCtor = EncodingNetwork,
        memory_ctor: MemoryCtor = None,
    ) -> None:
        super().__init__(observation_spec, locals())
        self.latent: Any = latent_ctor and latent_ctor(self.encoder.output_size, observation_spec)
        last: Any = self.latent or self.encoder
        size, num_actions = last.output_size, action_spec.num_categories[0]

        def stream(width: int) -> nn.Module:
            sizes = [size, *(head_fc_layer_params or ()), width]
            return mlp_head(sizes, activation, noisy_std)

        def layers(width: int | None = None) -> nn.Module:
            advantage = stream(num_actions * (width or 1))
            if width is None and not dueling:
                return advantage
            value = stream(width or 1) if dueling else None
            return _PerAction(advantage, value, (width,) if width else ())

        self.head = head_ctor(size, layers) if head_ctor else layers()
        kind = type(self)
        is_bypassed = (
            kind.forward is not QNetwork.forward and kind.with_losses is QNetwork.with_losses
        )
        if latent_ctor and is_bypassed:
            raise ConfigError(
                f"with a latent, training calls with_losses and not {kind.__name__}.forward. "
                "Override both."
            )
        self.gives_plain_values = not (head_ctor or latent_ctor) and noisy_std is None

    def forward(
        self, observation: Nest, state: Nest = (), step_type: Tensor | None = None
    ) -> tuple[Any, Nest]:
        features, state = self.encoder(observation, state, step_type)
        if self.latent is not None:
            features = self.latent(features)
        return self._values(features, observation), state

    def with_losses(
        self, observation: Nest, state: Nest = (), step_type: Tensor | None = None
    ) -> tuple[tuple[Any, dict[str, Tensor]], Nest]:
        if self.latent is None:
            return super().with_losses(observation, state, step_type)
        features, state = self.encoder(observation, state, step_type)
        latent, losses = self.latent.with_losses(features, observation)
        return (self._values(latent, observation), losses), state

    def _values(self, features: Tensor, observation: Nest) -> Any:
        q = self.head(features)
        return mask_illegal(q, action_mask(observation)) if isinstance(q, Tensor) else q


def require_plain_values(owner: object, networks: Iterable[nn.Module]) -> None:
    """Refuses a `QNetwork` that has noise, a latent or a head for distributions."""
    if not all(getattr(network, "gives_plain_values", True) for network in networks):
        raise ConfigError(
            f"{type(owner).__name__}'s critics give plain values. Unset QNetwork's head_ctor, "
            "latent_ctor and noisy_std, or use DqnAlgorithm."
        )
