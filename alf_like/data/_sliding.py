"""Between a recurrent state and its stored form, which has one entry of each `SlidingState`."""

from collections.abc import Callable
from typing import Any

import optree
from torch import Tensor

from alf_like.core.errors import ConfigError
from alf_like.core.nest import Nest
from alf_like.core.time_step import SlidingState, StepType, _SlidingRows


def _slides(node: Any) -> bool:
    return isinstance(node, SlidingState)


def _mapped(function: Callable[..., Any], state: Nest, *others: Nest) -> Nest:
    return optree.tree_map(function, state, *others, is_leaf=_slides)


def layout_of(state: Nest) -> Nest:
    """The state with, for each tensor, the number of stored steps that it is rebuilt from."""

    def length(part: Any) -> Any:
        if _slides(part) and (part.entries.ndim < 3 or part.entries.any()):
            raise ConfigError(
                "a SlidingState must start as zeros of the shape [batch, steps, size]."
            )
        return SlidingState(part.entries.shape[-2]) if _slides(part) else 1

    return _mapped(length, state)


def stored(state: Nest) -> Nest:
    return _mapped(lambda part: part.entries[..., -1, :] if _slides(part) else part, state)


def rebuilt(states: Nest, step_type: Tensor, layout: Nest, history: int) -> Nest:
    """From `[history + T, B, ...]` stored states to those of the last T steps, with no copy."""
    is_first = (step_type == StepType.FIRST).long()
    episode = is_first.cumsum(0)
    made_in = episode - is_first  # A row has the entry that the step before it made.

    def whole(length: Any, part: Tensor) -> Any:
        if not _slides(length):
            return part[history:]
        count = length.entries
        rows, own = (each[history + 1 - count :].unfold(0, count, 1) for each in (part, made_in))
        return _SlidingRows(rows.mT, own == episode[history:].unsqueeze(-1))

    return _mapped(whole, layout, states)
