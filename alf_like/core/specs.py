"""Descriptions of tensors. This module does not load torch, since workers use it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from alf_like.core.nest import Nest, flatten

if TYPE_CHECKING:
    from torch import Tensor


@dataclasses.dataclass(frozen=True, eq=False)
class TensorSpec:
    """The shape (without batch axes), NumPy type and inclusive bounds of a tensor.

    A discrete spec holds categories, numbered from 0 to `maximum` for each element.
    """

    shape: tuple[int, ...] = ()
    dtype: str = "float32"
    minimum: Any = -math.inf
    maximum: Any = math.inf
    is_discrete: bool = False

    @classmethod
    def discrete(cls, num_categories: Any) -> TensorSpec:
        """One choice among `num_categories`, or an array of independent choices."""
        counts = np.asarray(num_categories)
        return cls(counts.shape, "int64", 0, counts - 1, is_discrete=True)

    @classmethod
    def from_tensor(cls, tensor: Tensor, outer_rank: int = 0) -> TensorSpec:
        return cls(tuple(tensor.shape[outer_rank:]), str(tensor.dtype).removeprefix("torch."))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def num_categories(self) -> tuple[int, ...]:
        """For a discrete spec, the number of categories of each element."""
        return tuple(int(top) + 1 for top in np.broadcast_to(self.maximum, self.shape).flat)

    @property
    def is_bounded(self) -> bool:
        return bool(np.isfinite(self.minimum).all() and np.isfinite(self.maximum).all())

    def zeros(self, *outer_shape: int) -> Tensor:
        import torch

        return torch.zeros((*outer_shape, *self.shape), dtype=getattr(torch, self.dtype))

    def __str__(self) -> str:
        if self.is_discrete:
            return f"discrete, with {' x '.join(map(str, self.num_categories))} choices"
        return f"{'' if self.is_bounded else 'unbounded '}{self.dtype} of shape {self.shape}"


def outer_shape(nest: Nest, spec: Nest) -> tuple[int, ...]:
    """The batch axes of `nest`: `(B,)` when acting and `(T, B)` when training."""
    tensor, leaf_spec = flatten(nest)[0], flatten(spec)[0]
    return tuple(tensor.shape[: tensor.ndim - len(leaf_spec.shape)])


def action_mask(observation: Nest) -> Any:
    """A Dict observation's `action_mask`, which is non-zero for legal actions, or None."""
    return observation.get("action_mask") if isinstance(observation, dict) else None


def masks_by_part(action_spec: Nest, mask: Nest) -> list[Any]:
    """The part of an `action_mask` for each leaf of an action, or None where there is none.

    A Dict or Tuple of masks follows the action's. One array has its discrete parts end to end.
    """
    if isinstance(action_spec, TensorSpec):
        return [mask]
    if isinstance(mask, dict | tuple):
        own = mask if isinstance(mask, dict) else dict(enumerate(mask))
        keys = sorted(action_spec) if isinstance(action_spec, dict) else range(len(action_spec))
        return [part for key in keys for part in masks_by_part(action_spec[key], own.get(key))]
    parts, end = [], 0
    for spec in flatten(action_spec):
        size = sum(spec.num_categories) if spec.is_discrete and mask is not None else 0
        parts.append(mask[..., end : end + size] if size else None)
        end += size
    return parts


def with_parts(own: Any, **parts: Any) -> dict[str, Any]:
    """An observation with more parts. One that is no mapping goes under the key `observation`."""
    return {**(own if isinstance(own, Mapping) else {"observation": own}), **parts}


def without_global_state(observation: Nest) -> Nest:
    """An agent's own observation again. One that has no `global_state` stays as it is."""
    if not isinstance(observation, dict) or "global_state" not in observation:
        return observation
    own = {key: value for key, value in observation.items() if key != "global_state"}
    return own["observation"] if own.keys() == {"observation"} else own


def is_game(observation: Nest) -> bool:
    """Whether a Dict observation has `to_play`, which says which of two players is to move."""
    return isinstance(observation, dict) and "to_play" in observation


def is_superpixel_graph(inputs: Nest) -> bool:
    """Whether an observation or a sample is an image with a graph of its superpixels."""
    return isinstance(inputs, dict) and {"image", "superpixels", "edges"} <= inputs.keys()
