"""Makes the ranks' gradients those of one batch, with a single message for each update."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from alf_like._runtime.update_checks import Gradients
from alf_like.core import _ranks
from alf_like.core._tracing import is_traced
from alf_like.optimizers._groups import Gradient, ParameterGroup

# Where no rank has a valid step, they all count alike for the losses that are scalars.
_LEAST_WEIGHT = 1e-9


def weight_of(count: Tensor) -> Tensor:
    """What a rank's losses are multiplied by, for its `count` valid steps or samples."""
    return count.float().clamp(min=_LEAST_WEIGHT)


def running_statistics(root: nn.Module) -> list[tuple[nn.Module, Tensor]]:
    return [
        (module, buffer)
        for module in root.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name in ("running_mean", "running_var")
    ]


def pooled(
    due: Sequence[ParameterGroup],
    gradients: Gradients,
    loss: Tensor,
    weight: Tensor,
    statistics: Sequence[Tensor],
) -> tuple[Gradients, Tensor]:
    """The weighted means over ranks of the gradients and of `loss`, and in place of `statistics`.

    The gradients are already those of losses times `weight`. The message has the same layout on
    every rank, whichever parameters its own losses have reached.
    """
    own, pieces = dict(gradients), []
    for group in due:
        gradient = own.get(group)
        pieces += [group.zeros() if gradient is None else gradient.flat, group.reach(gradient)]
    pieces += [(value * weight).reshape(-1) for value in (*statistics, loss)]
    pieces.append(weight.reshape(1))
    message = _ranks.sum_(torch.cat([piece.to(pieces[0].device) for piece in pieces]))
    parts = iter(message.div_(message[-1].clone()).split([len(piece) for piece in pieces]))
    means = []
    for group in due:
        flat, reach, gradient = next(parts), next(parts), own.get(group)
        if is_traced():  # A graph has no branches, so every rank's reaches the same parameters.
            mean = gradient and Gradient(flat.to(gradient.flat.dtype), gradient.reached)
        else:
            mean = group.with_reach(flat, reach.tolist())
        if mean is not None:
            means.append((group, mean))
    for statistic in statistics:
        statistic.copy_(next(parts).view_as(statistic))
    return means, next(parts)[0]
