"""Unreduced losses: one number for each element of a batch."""

import torch
from torch import Tensor
from torch.nn import functional

from alf_like.core._configurable import named_function


@named_function
def element_wise_squared_loss(target: Tensor, prediction: Tensor) -> Tensor:
    """`(target - prediction) ** 2`."""
    return (target - prediction).square()


@named_function
def element_wise_huber_loss(target: Tensor, prediction: Tensor) -> Tensor:
    """Half the squared error up to an error of 1, and linear beyond."""
    return functional.huber_loss(prediction, target, reduction="none")


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """For `labels` that are probabilities, in float32: `[..., C]` twice gives `[...]`."""
    return -(labels * logits.float().log_softmax(-1)).sum(-1)


def clipped_surrogate_loss(ratio: Tensor, advantage: Tensor, epsilon: Tensor | float) -> Tensor:
    """PPO's objective (Schulman et al., 2017, equation 7), negated."""
    clipped = ratio.clamp(1 - epsilon, 1 + epsilon)  # type: ignore[arg-type]
    return -torch.minimum(ratio * advantage, clipped * advantage)


def standard_normal_divergence(mean: Tensor, log_std: Tensor) -> Tensor:
    """The KL divergence of a normal distribution from the standard one."""
    return 0.5 * (mean.square() + (2 * log_std).exp() - 1) - log_std


def scale_gradient(value: Tensor, scale: float) -> Tensor:
    """`value`, through which `scale` times the gradient flows back."""
    return value.detach() + scale * (value - value.detach())
