"""Particle variational inference: the directions that move samples towards a density p.

Each method turns `[P, D]` particles into a `Flow`. Called on their scores, the gradients of log p,
it gives the direction of each particle.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Flow(NamedTuple):
    """
    Attributes:
        smoothing: `[P, P]`, how much each particle (row) follows the score of each (column).
        repulsion: `[P, D]`, the part of the direction that raises the particles' entropy.
    """

    smoothing: Tensor
    repulsion: Tensor

    def __call__(self, score: Tensor, entropy_weight: Tensor | float = 1.0) -> Tensor:
        return self.smoothing @ score + entropy_weight * self.repulsion


def rbf_kernel(particles: Tensor, width: float = 1.0) -> tuple[Tensor, Tensor]:
    """k(x, y) = exp(-|x - y|^2 / h), where h is `width` times the median squared distance.

    Returns:
        The `[P, P]` matrix, and `[P, D]`: for each x, the sum over y of the gradient of k in y.
    """
    count = len(particles)
    centred = particles - particles.mean(0)  # A far-off mean would cancel every digit below.
    products = centred @ centred.T
    norms = products.diagonal()
    distances = (norms.unsqueeze(1) + norms - 2 * products).clamp(min=0)
    # The diagonal's zeros come first, and then each pair twice.
    median = distances.flatten().kthvalue(count * (count + 1) // 2).values
    bandwidth = (width * median).clamp(min=1e-12)
    kernel = (-distances / bandwidth).exp()
    return kernel, 2 / bandwidth * (kernel.sum(1, keepdim=True) * centred - kernel @ centred)


def svgd_flow(particles: Tensor) -> Flow:
    """Stein variational gradient descent (Liu and Wang, 2016), for independent draws.

    A particle's own score is left out of its direction. No repulsion balances that term, so it
    would narrow the distribution. The rows of `smoothing` sum to 1 on average.
    """
    count = len(particles)
    kernel, gradient = rbf_kernel(particles, 1 / math.log(count + 1))
    others = kernel * (1 - torch.eye(count, device=kernel.device))
    mass = others.sum() / count
    return Flow(others / mass, gradient / mass)


def gfsf_flow(particles: Tensor, ridge: float = 0.01) -> Flow:
    """Gradient flow with smoothed test functions (Liu et al., 2019).

    The repulsion estimates minus the score of the distribution that the particles come from.
    """
    kernel, gradient = rbf_kernel(particles)
    identity = torch.eye(len(particles), dtype=kernel.dtype, device=kernel.device)
    return Flow(identity, torch.linalg.solve_ex(kernel + ridge * identity, gradient).result)
