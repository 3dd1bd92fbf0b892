"""Nests: tuples, named tuples, lists and dictionaries whose leaves are tensors or specs.

Dictionaries are visited in sorted key order. `()` and `None` are nests without leaves.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import optree

Nest: TypeAlias = Any


def flatten(nest: Nest) -> list[Any]:
    return optree.tree_leaves(nest)


def map_structure(function: Callable[..., Any], nest: Nest, *others: Nest) -> Nest:
    """Apply `function` to the corresponding leaves of nests that have one structure."""
    return optree.tree_map(function, nest, *others)


def flatten_with_names(nest: Nest) -> list[tuple[str, Any]]:
    """The leaves, each with its path, such as `observation/goal`."""
    accessors, leaves, _ = optree.tree_flatten_with_accessor(nest)
    names = (
        "/".join(str(getattr(entry, "field", entry.entry)) for entry in accessor)
        for accessor in accessors
    )
    return list(zip(names, leaves))
