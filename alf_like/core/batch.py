"""What flows between supervised data, algorithms and the learner."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from alf_like.core.nest import Nest

if TYPE_CHECKING:
    from torch import Tensor


class Batch(NamedTuple):
    """Samples to train on. Every leaf is `[B, ...]`, and an epoch's last batch may be shorter.

    Attributes:
        targets: The numbers of the classes, or what to regress on.
        unlabeled: Inputs without targets, if the data has some and the algorithm uses them.
    """

    inputs: Nest
    targets: Tensor
    unlabeled: Nest = None


class Prediction(NamedTuple):
    """An algorithm's answer to a batch of inputs.

    Attributes:
        output: `[B, C]` logits of the classes, or the regressed values.
        uncertainty: `[B]`, larger where the algorithm knows less.
        choice: `[B]` classes, if they are not those with the highest logits.
    """

    output: Tensor
    uncertainty: Tensor | None = None
    choice: Tensor | None = None

    def classes(self) -> Tensor:
        return self.output.argmax(-1) if self.choice is None else self.choice
