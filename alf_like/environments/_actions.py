"""From a batch of an algorithm's actions to the environment's."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import optree

from alf_like.core.nest import Nest, flatten, map_structure

if TYPE_CHECKING:
    from alf_like.environments._spaces import Leaf

# Up to this many, Python's arithmetic takes less time than the calls to NumPy's.
_FEW_NUMBERS = 8


def converter(space: Nest) -> Callable[[Nest], Any]:
    """It gives a sequence, with an action for each environment."""
    leaves, structure = optree.tree_flatten(space)
    converters = list(map(_converter, leaves))
    if structure.is_leaf():
        return converters[0]

    def convert(actions: Nest) -> list[Nest]:
        columns = [each(part) for each, part in zip(converters, flatten(actions))]
        return [structure.unflatten(parts) for parts in zip(*columns)]

    return convert


def batch_converter(space: Nest) -> Callable[[Nest], Nest]:
    """It gives new arrays, with a row for each environment."""
    converters = map_structure(_batch_converter, space)
    if callable(converters):
        return converters
    return lambda actions: map_structure(lambda each, part: each(part), converters, actions)


def _converter(leaf: Leaf) -> Callable[[np.ndarray], Any]:
    convert = _batch_converter(leaf)
    if leaf.kind == "Discrete":
        start = int(leaf.low)
        return lambda actions: (actions + start).tolist() if start else actions.tolist()
    if leaf.kind != "Box" or leaf.low.ndim != 1 or leaf.dtype not in ("float32", "float64"):
        return convert
    dtype = np.dtype(leaf.dtype)
    axes = np.stack([*leaf.centre_and_radius, leaf.low, leaf.high], 1).tolist()

    def convert_few(actions: np.ndarray) -> Any:
        if actions.size > _FEW_NUMBERS:
            return convert(actions)
        converted = []
        for action in actions.tolist():
            for axis, (centre, radius, low, high) in enumerate(axes):
                value = action[axis] * radius + centre
                action[axis] = low if value < low else high if value > high else value
            converted.append(np.array(action, dtype))
        return converted

    return convert_few


def _batch_converter(leaf: Leaf) -> Callable[[np.ndarray], np.ndarray]:
    low, high, dtype = leaf.low, leaf.high, np.dtype(leaf.dtype)
    if leaf.kind != "Box":
        if low.any():
            return lambda actions: (actions + low).astype(dtype)
        return lambda actions: actions.astype(dtype)
    centre, radius = leaf.centre_and_radius
    low, high, is_whole = low.astype(float), high.astype(float), dtype.kind != "f"

    def convert(actions: np.ndarray) -> np.ndarray:
        scaled = np.minimum(np.maximum(actions * radius + centre, low), high)
        return (np.rint(scaled) if is_whole else scaled).astype(dtype)

    return convert
