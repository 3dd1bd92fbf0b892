"""A target for a policy's entropy, from the chance that is left to explore with."""

import math
from collections.abc import Callable
from typing import Annotated

import numpy as np
from torch import Tensor

from alf_like import configurable
from alf_like.core.checks import Range
from alf_like.core.errors import ConfigError
from alf_like.core.hyperparameter import Hyperparameter
from alf_like.core.nest import Nest
from alf_like.core.schedulers import Scheduler
from alf_like.core.specs import TensorSpec, action_mask

TargetEntropy = float | Scheduler | Callable[[TensorSpec], float]
_OFF_THE_MODE = 0.1  # The default target entropy leaves this chance to all but the best action.


@configurable(denylist=["spec"])
def calc_default_target_entropy(
    spec: TensorSpec, min_prob: Annotated[float, Range(0, 1, include_low=False)] = 0.1
) -> float:
    """ALF's target entropy, for `SacAlgorithm.target_entropy`. It is summed over the elements.

    A continuous element is taken to be uniform over the share `min_prob` of its range. A discrete
    one has a best choice, and leaves the chance `min_prob` to the others in equal parts.
    """
    if not spec.is_discrete:
        widths = np.broadcast_to(np.subtract(spec.maximum, spec.minimum), spec.shape)
        return sum(math.log(min_prob * float(width)) for width in widths.flat)
    best = (min_prob - 1) * math.log(1 - min_prob) if min_prob < 1 else 0.0
    return sum(best + min_prob * math.log((n - 1) / min_prob) for n in spec.num_categories if n > 1)


def entropy_for(target: TargetEntropy | None, spec: TensorSpec) -> float | Scheduler | None:
    """`target`, or if that is a function, what it gives for actions of `spec`."""
    if isinstance(target, type):
        raise ConfigError(f"target_entropy is a class. Build it: @{target.__name__}().")
    return float(target(spec)) if callable(target) and not isinstance(target, Scheduler) else target


def discrete_target(given: Hyperparameter, spec: TensorSpec, observation: Nest) -> Tensor:
    """`given`, or while that is unset, a target that suits each step's number of legal actions."""
    mask = action_mask(observation)
    num_legal = given.value.new_full((), spec.num_categories[0])
    others = (num_legal if mask is None else (mask != 0).sum(-1)) - 1.0
    off, on = _OFF_THE_MODE, 1 - _OFF_THE_MODE
    entropy = off * (others.clamp(min=1) / off).log() - on * math.log(on)
    return given.or_else(entropy) * (others > 0)
