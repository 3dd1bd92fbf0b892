"""Converts and checks what passes between a tensor environment and the platform, in torch."""

from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor

from alf_like.core.errors import TrainingError
from alf_like.core.nest import Nest, flatten, flatten_with_names, map_structure
from alf_like.environments._spaces import Interface, Leaf


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return type(value).__name__


def _layout(state: Nest) -> str:
    return ", ".join(f"{name} {_described(x)}".strip() for name, x in flatten_with_names(state))


class _Part:
    """A leaf of the observation space."""

    def __init__(self, path: tuple[Any, ...], leaf: Leaf) -> None:
        self.path, self.shape = path, leaf.low.shape
        self._is_whole = np.dtype(leaf.dtype).kind != "f"
        self._low, self._high = (torch.tensor(b.astype(float)) for b in (leaf.low, leaf.high))
        self._start = torch.tensor(leaf.low) if leaf.kind != "Box" and leaf.low.any() else None
        self._fills_a_byte = bool((self._low <= 0).all() and (self._high >= 255).all())

    def store(self, value: Tensor, slot: Tensor) -> Tensor | None:
        """Returns whether it fits, unless its type ensures that."""
        slot.copy_(value if self._start is None else value - self._start)
        if not self._is_whole:
            return (slot.abs() < torch.inf).all()
        if value.dtype == torch.uint8 and self._fills_a_byte:
            return None
        number = value.double()
        return ((number >= self._low) & (number <= self._high) & (number == number.floor())).all()


class _Scale:
    """Takes a leaf of an action from the algorithm's scale to the space's, as a new tensor."""

    def __init__(self, leaf: Leaf) -> None:
        self._is_box, self._dtype = leaf.kind == "Box", getattr(torch, leaf.dtype)
        bounds = (*leaf.centre_and_radius, leaf.low, leaf.high) if self._is_box else (leaf.low,)
        wide = torch.promote_types(self._dtype, torch.float32) if self._is_box else torch.int64
        self._bounds = [torch.tensor(np.asarray(bound), dtype=wide) for bound in bounds]

    def __call__(self, action: Tensor) -> Tensor:
        if not self._is_box:
            return action + self._bounds[0]
        centre, radius, low, high = self._bounds
        scaled = torch.minimum(torch.maximum(action * radius + centre, low), high)
        return (scaled if self._dtype.is_floating_point else scaled.round()).to(self._dtype)


class TensorValues:
    def __init__(self, interface: Interface, size: int, name: str) -> None:
        self._size, self._name, self._reward_shape = size, name, interface.reward_shape
        self._info_keys = ("is_success", *interface.info_keys, *interface.group_returns)
        paths, leaves, _ = optree.tree_flatten_with_path(interface.observation_space)
        self._parts = list(map(_Part, paths, leaves))
        self._scales = map_structure(_Scale, interface.action_space)

    def action(self, action: Nest) -> Nest:
        return map_structure(_Scale.__call__, self._scales, action)

    def first_state(self, state: Nest, size: int) -> Nest:
        leaves = flatten(state)
        if not leaves or not all(isinstance(x, Tensor) and x.shape[:1] == (size,) for x in leaves):
            raise TrainingError(
                f"{self._name}.reset({size}) gave {_layout(state) or repr(state)}. A state is a "
                f"tensor, or a tuple or dictionary of tensors, each with {size} rows."
            )
        return state

    def check_reset_keeps_nothing(self, before: dict[str, Any], after: dict[str, Any]) -> None:
        for name, value in after.items():
            if isinstance(value, Tensor) and value is not before.get(name):
                raise TrainingError(
                    f"{self._name}.reset sets the attribute '{name}'. It runs on every step, for "
                    "the episodes that have ended, so it would change the others too. Return the "
                    "tensor as a part of the state."
                )

    def stepped(self, result: Any, like: Nest) -> tuple[Nest, Tensor, Tensor, dict[str, Tensor]]:
        """The state, and on the CPU the reward, `terminated` and what is read of the info."""
        if not isinstance(result, tuple) or len(result) not in (3, 4):
            count = f"{len(result)} values" if isinstance(result, tuple) else _described(result)
            raise TrainingError(
                f"{self._name}.step gave {count}. It must give (state, reward, terminated), and "
                "may add a dictionary of info. The platform keeps the time limit."
            )
        parts: list[Any] = [*result, {}]
        state, reward, terminated, info = parts[:4]
        is_alike = optree.tree_structure(state) == optree.tree_structure(like)
        if not is_alike or _layout(state) != _layout(like):
            raise TrainingError(
                f"{self._name}.step gave the state {optree.tree_map(_described, state)}, and reset "
                f"gave {optree.tree_map(_described, like)}. Keep its structure, shapes and types."
            )
        if not isinstance(info, dict):
            raise TrainingError(
                f"the fourth value of {self._name}.step must be a dictionary of info, not "
                f"{_described(info)}. The platform keeps the time limit: set max_episode_steps."
            )
        read = {k: self._for_each(info[k], f"info[{k!r}]") for k in self._info_keys if k in info}
        reward = self._for_each(reward, "the reward", self._reward_shape)
        reward = reward if reward.is_floating_point() else reward.float()
        return state, reward, self._for_each(terminated, "`terminated`") != 0, read

    def _for_each(self, value: Any, what: str, shape: tuple[int, ...] = ()) -> Tensor:
        """A number or a flag of Python's holds for all environments."""
        wanted = (self._size, *shape)
        if isinstance(value, int | float) and not shape:
            return torch.full(wanted, value, device="cpu")
        if not isinstance(value, Tensor) or value.shape != wanted:
            raise TrainingError(
                f"{self._name}.step gave {_described(value)} as {what}. It must be a tensor of "
                f"the shape {list(wanted)}, with a row for each environment."
            )
        return value.cpu()

    def store_observation(self, observation: Nest, slots: Nest) -> Tensor | None:
        """Returns whether its values fit the space, or None if it is no tensor of that shape."""
        fits = torch.ones((), dtype=torch.bool)
        for part, slot in zip(self._parts, flatten(slots)):
            value = observation
            try:
                for key in part.path:
                    value = value[key]
            except (LookupError, TypeError):
                return None
            if not isinstance(value, Tensor) or value.shape != slot.shape:
                return None
            if (own := part.store(value.cpu(), slot)) is not None:
                fits = fits & own
        return fits
