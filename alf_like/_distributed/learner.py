"""Makes the ranks' gradients those of one batch, with a single message for each update."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from alf_like._runtime.learner import Learner, Stepping
from alf_like._runtime.losses import Outcome, Reduction, total
from alf_like._runtime.update_checks import NonFiniteUpdate
from alf_like.core import _ranks
from alf_like.core._tracing import is_traced
from alf_like.optimizers._assignment import Declaration
from alf_like.optimizers._groups import Gradient, Gradients, ParameterGroup

# Where no rank has a valid step, they all count alike for the losses that are scalars.
_LEAST_WEIGHT = 1e-9


class DataParallelLearner(Learner):
    """The learner of each of several ranks.

    Attributes:
        flags: Two numbers that travel with the gradients, to save a message of their own. After an
            update, each is above 0 if it was on any rank.
    """

    def begin(self, declarations: list[Declaration], resting: Sequence[nn.Module]) -> None:
        super().begin(declarations, resting)
        self.flags = torch.zeros(2)
        with self.training_mode:
            self._statistics = [
                buffer
                for module in self._algorithm.modules()
                for name, buffer in module.named_buffers(recurse=False)
                if module.training and name in ("running_mean", "running_var")
            ]

    def _weighted(
        self, losses: dict[str, Tensor], share: Tensor | None, reductions: list[Reduction]
    ) -> tuple[dict[str, Tensor], Tensor | None]:
        # The weight comes before the gradient, which may cross ranks.
        weight = _weight_of(reductions[-1].count)
        weighted = {name: loss * weight for name, loss in losses.items()}
        return weighted, None if share is None else torch.full_like(share, 1 / len(reductions))

    def _differentiate(
        self, given: Iterable[Reduction], stepping: Stepping, is_complete: bool = True
    ) -> Outcome:
        outcome = super()._differentiate(given, stepping, is_complete)
        due = list(itertools.compress(self.groups, stepping))
        with torch.no_grad():
            nothing = torch.zeros((), device=self._agent.device)  # A rank may have no loss at all.
            loss = total([nothing, *outcome.in_use])
            counts = [reduction.count for reduction in outcome.reductions] or [nothing]
            weight = total(map(_weight_of, counts)) / len(counts)
            statistics = [*self._statistics, self.flags.to(weight.device)]
            gradients, loss = _pooled(due, outcome.gradients, loss, weight, statistics)
            self.flags.copy_(statistics[-1])
        return outcome._replace(gradients=gradients, in_use=[loss])

    def _non_finite(self, outcome: Outcome, batch: Any) -> NonFiniteUpdate:
        """That of the first rank whose own loss is at fault, if there is one."""
        error, ranks = super()._non_finite(outcome, batch), _ranks.current()
        are_fine = ranks.gather(all(loss.isfinite() for loss in outcome.losses.values()))
        culprit = 0 if all(are_fine) else are_fine.index(False)
        own = str(error), error.batch if ranks.rank == culprit else {}
        message, saved = ranks.gather(own)[culprit]
        return NonFiniteUpdate(f"on rank {culprit}, " * (not all(are_fine)) + message, saved)


def _weight_of(count: Tensor) -> Tensor:
    """What a rank's losses are multiplied by, for its `count` valid steps or samples."""
    return count.float().clamp(min=_LEAST_WEIGHT)


def _reach(group: ParameterGroup, gradient: Gradient | None) -> Tensor:
    """For each parameter, 1 if the gradient's loss depends on it, and otherwise 0."""
    if gradient is None or gradient.reached is None:
        return group.like.new_full((len(group.parameters),), gradient is not None)
    return torch.stack([group.like.new_full((), flag) for flag in gradient.reached])


def _pooled(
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
        pieces += [group.zeros() if gradient is None else gradient.flat, _reach(group, gradient)]
    pieces += [(value * weight).reshape(-1) for value in (*statistics, loss)]
    pieces.append(weight.reshape(1))
    message = _ranks.sum_(torch.cat([piece.to(pieces[0].device) for piece in pieces]))
    parts = iter(message.div_(message[-1].clone()).split([len(piece) for piece in pieces]))
    means = []
    for group in due:
        flat, reach = next(parts).to(group.like.dtype), next(parts)
        if is_traced():  # A graph has no branches, so every rank's reaches the same parameters.
            if group in own:
                means.append((group, Gradient(flat, own[group].reached)))
        elif any(reached := reach.bool().tolist()):
            means.append((group, Gradient(flat, reached)))
    for statistic in statistics:
        statistic.copy_(next(parts).view_as(statistic))
    return means, next(parts)[0]
