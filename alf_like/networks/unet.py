"""A small U-Net (Ronneberger et al., 2015) that embeds each pixel."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from alf_like import configurable
from alf_like.core.errors import ConfigError
from alf_like.networks.encoder import LayerSize, Network

_MOST_LEVELS = 6


def _convolution(in_size: int, out_size: int, kernel: int = 3) -> nn.Conv2d:
    layer = nn.Conv2d(in_size, out_size, kernel, padding=kernel // 2)
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    return layer


@configurable(denylist=["in_channels"])
class UNet(Network):
    """It has no normalisation layers, so a pixel's embedding depends only on those within `reach`.

    Args:
        channels: The width of each level. Each has half the resolution of the one before.
    """

    def __init__(
        self,
        in_channels: int,
        channels: Sequence[LayerSize] = (12, 24, 48),
        embedding_size: LayerSize = 12,
    ) -> None:
        super().__init__()
        if not 1 <= len(channels) <= _MOST_LEVELS:
            name = "UNet.channels"
            raise ConfigError(f"{name} needs 1 to {_MOST_LEVELS} widths, not {channels}.", name)
        self.embedding_size = embedding_size
        self._stride = 2 ** (len(channels) - 1)
        self.reach = 8 * self._stride
        self.down = nn.ModuleList(
            nn.ModuleList([_convolution(before, width), _convolution(width, width)])
            for before, width in itertools.pairwise([in_channels, *channels])
        )
        self.up = nn.ModuleList(
            nn.ModuleList([_convolution(before, width, 1), _convolution(width, width)])
            for before, width in itertools.pairwise(channels[::-1])
        )
        self.head = nn.Conv2d(channels[0], embedding_size, 1)

    def forward(self, images: Tensor, is_real: Tensor) -> Tensor:
        """`[B, C, H, W]` gives `[B, D, H, W]`. Only pixels of `is_real`, `[B, H, W]`, count."""
        height, width = images.shape[2:]
        margins = (0, -width % self._stride, 0, -height % self._stride)
        mask = functional.pad(is_real.unsqueeze(1).float(), margins)
        features = functional.pad(images, margins) * mask
        levels: list[tuple[Tensor, Tensor]] = []
        for layers in self.down:
            if levels:
                features, mask = (functional.max_pool2d(x, 2) for x in levels[-1])
            for layer in layers.children():
                features = torch.relu(layer(features)) * mask
            levels.append((features, mask))
        for layers, (skipped, mask) in zip(self.up, levels[-2::-1]):
            narrow, merge = layers.children()
            features = (functional.interpolate(narrow(features), scale_factor=2) + skipped) * mask
            features = torch.relu(merge(features)) * mask
        return self.head(features)[..., :height, :width]
