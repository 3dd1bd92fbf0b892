"""Maths over valid steps and legal actions."""

import torch
from torch import Tensor

from alf_like.core import _ranks

# What `mask_illegal` gives. Finite, so that a probability of 0 times its logarithm is not NaN.
ILLEGAL_SCORE = -1e30


def align(leading: Tensor, like: Tensor) -> Tensor:
    """`leading`, which has the first axes of `like`, with axes of size 1 for the others."""
    return leading.reshape(leading.shape + (1,) * (like.ndim - leading.ndim))


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of `values` where the boolean `mask` is set; 0 if it is set nowhere.

    In `train_step` and `preprocess_experience` it is over the batches of all ranks.
    """
    total, count = torch.where(mask, values, 0).sum(), mask.sum()
    if _ranks.is_pooling():
        total, count = _ranks.summed(torch.stack([total.float(), count.float()]))
    return total / count.clamp(min=1)


def masked_normalize(values: Tensor, mask: Tensor) -> Tensor:
    """`values`, shifted and scaled to mean 0 and variance 1 where `mask` is set."""
    centred = values - masked_mean(values, mask)
    return centred / (masked_mean(centred.square(), mask).sqrt() + 1e-8)


def explained_variance(target: Tensor, prediction: Tensor, mask: Tensor) -> Tensor:
    """Of this rank's steps: 1 for a perfect prediction, and 0 for a constant one or target."""

    def spread(values: Tensor) -> Tensor:
        mean = torch.where(mask, values, 0).sum() / mask.sum().clamp(min=1)
        return torch.where(mask, values - mean, 0).square().sum()

    whole = spread(target)
    return torch.where(whole > 0, 1 - spread(target - prediction) / whole, 0)


def select(values: Tensor, index: Tensor) -> Tensor:
    """`values[..., index]` for each batch element: `[..., A]` and `[...]` give `[...]`."""
    return values.gather(-1, index.unsqueeze(-1)).squeeze(-1)


def mask_illegal(scores: Tensor, action_mask: Tensor | None) -> Tensor:
    """Logits or Q values in which illegal actions can never win.

    A row without any legal action, as at the end of a game, is left as it is.
    """
    if action_mask is None:
        return scores
    legal = action_mask != 0
    return torch.where(legal | ~legal.any(-1, keepdim=True), scores, ILLEGAL_SCORE)


def random_legal_action(like: Tensor, action_mask: Tensor | None) -> Tensor:
    """A uniform choice among the legal actions, for each row of `like`, which is `[..., A]`."""
    return mask_illegal(torch.rand(like.shape, device=like.device), action_mask).argmax(-1)


def epsilon_greedy(q: Tensor, epsilon: Tensor | float, action_mask: Tensor | None) -> Tensor:
    """For each row of `[B, A]`, the best legal action, or by the chance `epsilon` any of them."""
    explores = torch.rand(len(q), device=q.device) < epsilon
    best = mask_illegal(q, action_mask).argmax(-1)
    return torch.where(explores, random_legal_action(q, action_mask), best)


def _where_rows(condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    """`torch.where` with one condition for each row."""
    return torch.where(align(condition, other), chosen, other)
