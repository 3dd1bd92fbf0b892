"""What an update writes to TensorBoard."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from alf_like._runtime.losses import Outcome, Reduction, total
from alf_like.core import summary
from alf_like.core.nest import flatten_with_names
from alf_like.core.time_step import Experience
from alf_like.optimizers._groups import Gradients


def mean_extra(reductions: Sequence[Reduction], name: str) -> Tensor | None:
    """A value of `LossInfo.extra`, over the batches of one update."""
    values: Any = [reduction.extra(name) for reduction in reductions]
    if len(values) == 1 or values[0] is None:
        return values[0]
    counts = [reduction.count for reduction in reductions]
    return total(map(torch.mul, values, counts)) / total(counts).clamp(min=1)


@torch.no_grad()
def summarize_outcome(outcome: Outcome, with_weights: bool) -> None:
    for name, loss in outcome.losses.items():
        summary.scalar(f"loss/{name}", loss)
    for name in outcome.reductions[0].info.extra or ():
        summary.scalar(f"values/{name}", mean_extra(outcome.reductions, name))
    for group, gradient in outcome.gradients:
        summary.scalar(f"grad_norm/{group.name}", gradient.norm)
        for name, parameter in group.parameters.items() if with_weights else ():
            summary.histogram(f"summarize_vars/{name}", parameter)


def summarize_gradients(gradients: Gradients) -> None:
    for group, gradient in gradients:
        for name, part in group.split(gradient.flat).items():
            summary.histogram(f"summarize_grads/{name}", part)


def summarize_steps(batch: Experience) -> None:
    named = {"reward": batch.reward, "action": batch.action, "rollout_info": batch.rollout_info}
    for name, leaf in flatten_with_names(named):
        summary.histogram(f"batch/{name}", leaf)
    summary.scalar("batch/valid_share", batch.valid)
