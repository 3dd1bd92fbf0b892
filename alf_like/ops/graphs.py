"""Maths on batches of padded graphs and of labelled pixels. An id of -1 is padding."""

import torch
from torch import Tensor


def _places(ids: Tensor, size: int) -> Tensor:
    """`[B, M]` ids as rows of a table that has `size` rows for each of the B, one after another."""
    return (ids + size * torch.arange(len(ids), device=ids.device).unsqueeze(1)).flatten()


def segment_sum(values: Tensor, ids: Tensor, count: int) -> Tensor:
    """For each id below `count`, the sum of its `values`: `[B, M, D]` gives `[B, count, D]`."""
    size, _, width = values.shape
    places = _places(torch.where((ids >= 0) & (ids < count), ids, count), count + 1)
    sums = values.new_zeros(size * (count + 1), width).index_add(0, places, values.flatten(0, 1))
    return sums.view(size, count + 1, width)[:, :count]


def segment_sizes(ids: Tensor, count: int) -> Tensor:
    """`[B, count, 1]`: how often each id occurs."""
    return segment_sum(torch.ones(*ids.shape, 1, device=ids.device), ids, count)


def segment_mean(values: Tensor, ids: Tensor, count: int) -> Tensor:
    """As `segment_sum`. An id without values has the mean 0."""
    return segment_sum(values, ids, count) / segment_sizes(ids, count).clamp(min=1)


def take_rows(values: Tensor, ids: Tensor) -> Tensor:
    """`values[b, ids[b, m]]`: `[B, N, D]` gives `[B, M, D]`. An id out of range takes any row."""
    count = values.shape[1]
    rows = values.flatten(0, 1).index_select(0, _places(ids.clamp(0, count - 1), count))
    return rows.view(*ids.shape, values.shape[2])


def mean_where(values: Tensor, mask: Tensor) -> Tensor:
    """The mean over the last axis, where the boolean `mask` is set; 0 if it is set nowhere."""
    return torch.where(mask, values, 0).sum(-1) / mask.sum(-1).clamp(min=1)


def smooth_norm(vectors: Tensor) -> Tensor:
    """The length along the last axis, with a finite gradient at 0."""
    return (vectors.square().sum(-1) + 1e-12).sqrt()


def discriminative_loss(
    embeddings: Tensor,
    labels: Tensor,
    count: int,
    delta_var: Tensor | float = 0.5,
    delta_dist: Tensor | float = 1.5,
) -> Tensor:
    """De Brabandere et al. (2017), for `[B, M, D]` embeddings with `[B, M]` labels. Gives `[B]`.

    It pulls each embedding to within `delta_var` of its label's mean, pushes those means
    `2 * delta_dist` apart, and keeps them near the origin. Labels from `count` on are left out.
    """
    is_present = segment_sizes(labels, count).squeeze(-1) > 0
    means = segment_mean(embeddings, labels, count)
    excess = (smooth_norm(embeddings - take_rows(means, labels)) - delta_var).relu().square()
    pull = mean_where(segment_mean(excess.unsqueeze(-1), labels, count).squeeze(-1), is_present)
    distances = smooth_norm(means.unsqueeze(1) - means.unsqueeze(2))
    order = torch.arange(count, device=labels.device)
    is_pair = is_present.unsqueeze(1) & is_present.unsqueeze(2) & (order != order.unsqueeze(1))
    push = mean_where((2 * delta_dist - distances).relu().square().flatten(1), is_pair.flatten(1))
    return pull + push + 0.001 * mean_where(smooth_norm(means), is_present)


def dice_loss(probabilities: Tensor, truth: Tensor, mask: Tensor) -> Tensor:
    """`1 - (2 sum(p t) + 1) / (sum(p ** 2) + sum(t ** 2) + 1)` over the last axis, in `mask`."""
    p, t = torch.where(mask, probabilities, 0), torch.where(mask, truth, 0)
    return 1 - (2 * (p * t).sum(-1) + 1) / ((p.square() + t.square()).sum(-1) + 1)
