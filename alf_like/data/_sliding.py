"""Between a recurrent state and its stored form, which has one entry of each `SlidingState`."""

from collections.abc import Callable
from typing import Any

import optree

from alf_like.core.nest import Nest
from alf_like.core.time_step import SlidingState


def _slides(node: Any) -> bool:
    return isinstance(node, SlidingState)


def _mapped(function: Callable[..., Any], state: Nest, *others: Nest) -> Nest:
    return optree.tree_map(function, state, *others, is_leaf=_slides)


def layout_of(state: Nest) -> Nest:
    """The state with, for each tensor, the number of stored steps that it is rebuilt from."""
    return _mapped(lambda part: SlidingState(part.entries.shape[-2]) if _slides(part) else 1, state)


def stored(state: Nest) -> Nest:
    return _mapped(lambda part: part.entries[..., -1, :] if _slides(part) else part, state)


def rebuilt(steps: Nest, layout: Nest, history: int) -> Nest:
    """From `[history + T, B, ...]` stored states to `[T, B, ...]` whole ones, which are views.

    Args:
        layout: What `layout_of` gives.
    """

    def whole(length: Any, part: Any) -> Any:
        if not _slides(length):
            return part[history:]
        return SlidingState(part[history + 1 - length.entries :].unfold(0, length.entries, 1).mT)

    return _mapped(whole, layout, steps)
