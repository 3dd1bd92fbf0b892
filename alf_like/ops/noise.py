"""Random numbers on the CPU, made from uniform and normal ones so that they compile."""

from collections.abc import Sequence

import torch
from torch import Tensor

_TRIES = 4  # Each is accepted 95 times in 100 or more.


def _log_uniform(shape: Sequence[int]) -> Tensor:
    return torch.rand(*shape).clamp(min=1e-20).log()


def gumbel_noise(shape: Sequence[int]) -> Tensor:
    """Added to logits, it makes their `argmax` a sample."""
    return -(-_log_uniform(shape)).log()


def dirichlet_noise(alpha: float, mask: Tensor) -> Tensor:
    """A draw from the symmetric Dirichlet distribution over the set entries of each row of `mask`.

    Gamma(alpha) is Gamma(alpha + 1) times `U ** (1 / alpha)`, and the former is drawn by rejection
    (Marsaglia and Tsang, 2000). Logarithms keep a small alpha from underflowing.
    """
    d, shape = alpha + 2 / 3, (_TRIES, *mask.shape)
    normal = torch.randn(shape)
    cube = (1 + normal / (9 * d) ** 0.5).clamp(min=1e-10) ** 3
    log_cube = cube.log()
    is_accepted = _log_uniform(shape) < normal.square() / 2 + d * (1 - cube + log_cube)
    log_gamma = torch.zeros(mask.shape)
    for accepted, proposal in zip(is_accepted, log_cube):
        log_gamma = torch.where(accepted, proposal, log_gamma)
    log_gamma = log_gamma + _log_uniform(mask.shape) / alpha
    return torch.where(mask, log_gamma, -torch.inf).softmax(-1)
