"""Heads for a `QNetwork` that give each action a distribution of returns in place of their mean.

A head is built as `head_ctor(input_size, layers)`, where `layers(K)` builds the module that takes
features to `[..., A, K]`, dueling or noisy as the network is.
"""

import math
from collections.abc import Callable
from typing import Annotated

import torch
from torch import Tensor, nn

from alf_like import configurable
from alf_like.core.checks import Range
from alf_like.core.errors import ConfigError
from alf_like.networks.distributions import CategoricalReturns, QuantileReturns
from alf_like.networks.encoder import LayerSize, Network
from alf_like.networks.layers import draws_noise, linear

_Layers = Callable[[int], nn.Module]
_NumPoints = Annotated[int, Range(1, 10_000)]
_GIVEN = ["input_size", "layers"]


def _midpoints(count: int) -> Tensor:
    return (torch.arange(count) + 0.5) / count


@configurable(denylist=_GIVEN)
class CategoricalQHead(Network):
    """C51 (Bellemare et al., 2017). Returns outside `min_value` to `max_value` are clipped."""

    support: Tensor

    def __init__(
        self,
        input_size: int,
        layers: _Layers,
        num_atoms: Annotated[int, Range(2, 10_000)] = 51,
        min_value: float = -10.0,
        max_value: float = 10.0,
    ) -> None:
        super().__init__()
        if not -math.inf < min_value < max_value < math.inf:
            raise ConfigError(
                f"CategoricalQHead.max_value must be finite and above min_value, but they are "
                f"{max_value} and {min_value}.",
                "CategoricalQHead.max_value",
            )
        support = torch.linspace(min_value, max_value, num_atoms)
        self.register_buffer("support", support, persistent=False)
        self.layers = layers(num_atoms)

    def forward(self, features: Tensor) -> CategoricalReturns:
        support = self.support.expand(*features.shape[:-1], -1)
        return CategoricalReturns(self.layers(features), support)


@configurable(denylist=_GIVEN)
class QuantileQHead(Network):
    """QR-DQN (Dabney et al., 2018, arXiv:1710.10044): quantiles at evenly spaced levels."""

    levels: Tensor

    def __init__(self, input_size: int, layers: _Layers, num_quantiles: _NumPoints = 32) -> None:
        super().__init__()
        self.register_buffer("levels", _midpoints(num_quantiles), persistent=False)
        self.layers = layers(num_quantiles)

    def forward(self, features: Tensor) -> QuantileReturns:
        return QuantileReturns(self.layers(features), self.levels.expand(*features.shape[:-1], -1))


@configurable(denylist=_GIVEN)
class ImplicitQuantileQHead(Network):
    """IQN (Dabney et al., 2018, arXiv:1806.06923): the quantile at any level that it is given.

    Args:
        num_samples: How many levels training and exploration draw.
        num_greedy_levels: How many evenly spaced ones the greedy policy averages over.
        embedding_size: The number of cosines that describe a level.
    """

    greedy_levels: Tensor
    frequencies: Tensor

    def __init__(
        self,
        input_size: int,
        layers: _Layers,
        num_samples: _NumPoints = 8,
        num_greedy_levels: _NumPoints = 32,
        embedding_size: LayerSize = 64,
    ) -> None:
        super().__init__()
        self._num_samples = num_samples
        self.register_buffer("greedy_levels", _midpoints(num_greedy_levels), persistent=False)
        frequencies = math.pi * torch.arange(embedding_size)
        self.register_buffer("frequencies", frequencies, persistent=False)
        self.embedding = linear(embedding_size, input_size)
        self.layers = layers(1)

    def forward(self, features: Tensor) -> QuantileReturns:
        outer, levels = features.shape[:-1], self.greedy_levels
        if draws_noise():
            # One draw from each of N equal intervals: as uniform as the paper's, with less noise.
            offset = torch.rand(*outer, self._num_samples, device=features.device)
            interval = torch.arange(self._num_samples, device=features.device)
            levels = (interval + offset) / self._num_samples
        embedded = self.embedding((levels.unsqueeze(-1) * self.frequencies).cos()).relu()
        quantiles = self.layers(features.unsqueeze(-2) * embedded).squeeze(-1)  # [..., N, A]
        return QuantileReturns(quantiles.transpose(-1, -2), levels.expand(*outer, -1))
