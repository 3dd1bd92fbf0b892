"""Maths on distributions of returns. Leading axes broadcast."""

import torch
from torch import Tensor
from torch.nn import functional


def two_hot(value: Tensor, bins: Tensor) -> Tensor:
    """Weights on the two of the rising `bins` around each value, whose mean is the value.

    `[...]` and `[..., K]` give `[..., K]`. A value outside the bins counts as the nearest one.
    """
    value = value.unsqueeze(-1).clamp(bins[..., :1], bins[..., -1:])
    gaps = bins[..., 1:] - bins[..., :-1]
    below, above = torch.cat([gaps[..., :1], gaps], -1), torch.cat([gaps, gaps[..., -1:]], -1)
    distance = value - bins
    return (1 - distance.abs() / torch.where(distance < 0, below, above)).clamp(min=0)


def categorical_projection(atoms: Tensor, probs: Tensor, support: Tensor) -> Tensor:
    """Moves the mass `probs` on `atoms` to `support` (Bellemare et al., 2017, equation 7).

    `[..., N]`, `[..., N]` and `[..., K]` give `[..., K]`.
    """
    return (probs.unsqueeze(-1) * two_hot(atoms, support.unsqueeze(-2))).sum(-2)


def quantile_huber_loss(
    targets: Tensor, quantiles: Tensor, levels: Tensor, kappa: float = 1.0
) -> Tensor:
    """The quantile regression loss (Dabney et al., 2018, equation 10), not divided by `kappa`.

    It sums over `quantiles` at `levels`, both `[..., N]`, and averages over the equally likely
    `targets`, `[..., M]`. With a `kappa` of 0 it is the plain pinball loss.
    """
    target, quantile = torch.broadcast_tensors(targets.unsqueeze(-1), quantiles.unsqueeze(-2))
    if kappa:
        size = functional.huber_loss(quantile, target, reduction="none", delta=kappa)
    else:
        size = (target - quantile).abs()
    level = levels.unsqueeze(-2)
    weight = torch.where(target < quantile, 1 - level, level)
    return (weight * size).sum((-2, -1)) / targets.shape[-1]
