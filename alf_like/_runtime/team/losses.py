"""From each group's losses, with a column for each agent, to the team's."""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor

from alf_like._runtime.losses import WindowReduction, total
from alf_like._runtime.team.steps import Group
from alf_like.core.time_step import Experience, LossInfo


class TeamLoss(LossInfo):
    """Its `stops` has what each group's `should_stop_updates` says."""

    stops: list[Tensor | None]


def joined(
    infos: Mapping[Group, tuple[LossInfo, Tensor]], batch: Experience, first: int, count: int
) -> TeamLoss:
    """A loss for each environment's step, whose mean is the sum of the groups' own means.

    Groups share no weights, so each optimizer gets the gradient of its own group's loss.

    Args:
        infos: Each group's, with the `valid` of its batch.
        first: With `count`, the steps that are trained on.
    """
    losses: dict[str, list[Tensor]] = {}
    extra: dict[str, Tensor] = {}
    priorities = []
    for group, (info, valid) in infos.items():
        reduction = WindowReduction(info, valid, first, count)
        weight = batch.valid.sum() / reduction.count.clamp(min=1)
        for name, loss in reduction.unreduced.items():
            if loss.ndim:
                loss = group.by_agent(reduction.masked(f"loss '{name}'", loss), 1).sum(2) * weight
            losses.setdefault(name, []).append(loss)
        with torch.no_grad():
            values = {name: reduction.extra(name) for name in info.extra or ()}
            if len(infos) > 1:
                values |= {f"{name}_loss": loss for name, loss in reduction.losses().items()}
                values = {f"{name}_{group.name}": value for name, value in values.items()}
        extra |= {name: value for name, value in values.items() if value is not None}
        if info.priority is not None:
            priorities.append(
                group.by_agent(reduction.masked("priority", info.priority), 1).amax(2)
            )
    priority = functools.reduce(torch.maximum, priorities) if priorities else None
    return TeamLoss({name: total(each) for name, each in losses.items()}, None, extra, priority)
