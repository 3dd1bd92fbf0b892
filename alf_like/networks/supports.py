"""How a network's output stands for a value or a reward, and the loss that it learns by."""

import math
from typing import Annotated

import torch
from torch import Tensor, nn

from alf_like import configurable, ops
from alf_like.core.checks import Range
from alf_like.core.errors import ConfigError


class Support(nn.Module):
    """An output is `[..., size]`. With `rescale`, it stands for `ops.rescale_value` of a number."""

    def __init__(self, size: int, rescale: bool) -> None:
        super().__init__()
        self.size = size
        self._rescales = rescale
        # A buffer that is 1 or absent, so that a checkpoint cannot be read on the other scale.
        self.register_buffer("is_rescaled", torch.ones(()) if rescale else None)

    def number(self, output: Tensor) -> Tensor:
        """`[...]`, on the scale of the rewards."""
        mean = self._mean(output.float())
        return ops.unscale_value(mean) if self._rescales else mean

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return self._loss(output.float(), self._scaled(target))

    def _scaled(self, number: Tensor) -> Tensor:
        return ops.rescale_value(number) if self._rescales else number

    def _mean(self, output: Tensor) -> Tensor:
        raise NotImplementedError

    def _loss(self, output: Tensor, target: Tensor) -> Tensor:
        raise NotImplementedError


@configurable
class ScalarSupport(Support):
    """One number, with a squared loss."""

    def __init__(self, rescale: bool = False) -> None:
        super().__init__(1, rescale)

    def _mean(self, output: Tensor) -> Tensor:
        return output.squeeze(-1)

    def _loss(self, output: Tensor, target: Tensor) -> Tensor:
        return (output.squeeze(-1) - target).square()


@configurable
class CategoricalSupport(Support):
    """Logits of bins that are evenly spaced after rescaling, with a cross-entropy loss.

    `min_value` and `max_value` are on the scale of the rewards. A target outside them is clipped.
    """

    bins: Tensor

    def __init__(
        self,
        min_value: float = -1000.0,
        max_value: float = 1000.0,
        num_bins: Annotated[int, Range(2, 10_000)] = 65,
        rescale: bool = True,
    ) -> None:
        super().__init__(num_bins, rescale)
        if not -math.inf < min_value < max_value < math.inf:
            raise ConfigError(
                f"CategoricalSupport.max_value must be finite and above min_value, but they are "
                f"{max_value} and {min_value}.",
                "CategoricalSupport.max_value",
            )
        low, high = self._scaled(torch.tensor([min_value, max_value], dtype=torch.float32))
        self.register_buffer("bins", torch.linspace(low, high, num_bins))

    def _mean(self, output: Tensor) -> Tensor:
        return (output.softmax(-1) * self.bins).sum(-1)

    def _loss(self, output: Tensor, target: Tensor) -> Tensor:
        return ops.cross_entropy(output, ops.two_hot(target, self.bins))
