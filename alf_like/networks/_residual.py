"""The parts of residual networks (He et al., 2016)."""

import torch
from torch import Tensor, nn


def normalized_convolution(in_size: int, out_size: int, kernel: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(in_size, out_size, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_size))


class Block(nn.Module):
    def __init__(self, in_size: int, out_size: int, stride: int) -> None:
        super().__init__()
        self.first = normalized_convolution(in_size, out_size, 3, stride)
        self.second = normalized_convolution(out_size, out_size, 3, 1)
        keeps_shape = in_size == out_size and stride == 1
        self.shortcut = (
            nn.Identity() if keeps_shape else normalized_convolution(in_size, out_size, 1, stride)
        )

    def forward(self, images: Tensor) -> Tensor:
        return torch.relu(self.second(torch.relu(self.first(images))) + self.shortcut(images))
