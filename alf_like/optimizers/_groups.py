"""Which optimizer moves which parameters, against which losses, and how often."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from alf_like.core import _ranks
from alf_like.core._tracing import is_traced
from alf_like.core.errors import ConfigError
from alf_like.optimizers._segments import Segment, by_type, sharing_memory
from alf_like.optimizers.optimizer import Optimizer


@dataclasses.dataclass(frozen=True)
class Declaration:
    """An optimizer's job. Without `members` or `losses`, it takes those that no other has."""

    name: str
    optimizer: Optimizer
    owner: nn.Module
    members: Sequence[nn.Module | nn.Parameter] | None
    losses: tuple[str, ...] | None
    period: int


class Gradient:
    """`reached` says which parameters the loss depends on, unless that is all of them."""

    def __init__(self, flat: Tensor, reached: Sequence[bool] | None) -> None:
        self.flat, self.reached = flat, None if reached is None or all(reached) else reached

    @functools.cached_property
    def norm(self) -> Tensor:
        return self.flat.dot(self.flat).sqrt()


class ParameterGroup:
    """An optimizer with its parameters and its state. Those in `pinned` keep their memory."""

    def __init__(
        self,
        declaration: Declaration,
        parameters: dict[str, nn.Parameter],
        pinned: Collection[int] = (),
    ) -> None:
        self.name = declaration.name
        self.optimizer = rule = declaration.optimizer
        self.losses = declaration.losses
        self.period = declaration.period
        self._has_peers = _ranks.current().size > 1
        rule.to(next(iter(parameters.values())).device)
        spares = not rule.decay_biases_and_norms
        self.parameters: dict[str, nn.Parameter] = {}
        self._segments: dict[str, Segment] = {}
        for number, alike in enumerate(by_type(parameters)):
            spared = {n: p for n, p in alike.items() if p.ndim < 2 and spares}
            decayed = {n: p for n, p in alike.items() if n not in spared}
            self.parameters |= decayed | spared
            flat = torch.cat([p.detach().reshape(-1) for p in (decayed | spared).values()])
            border = sum(p.numel() for p in decayed.values())
            prefix = f"{flat.dtype}/" if number else ""
            if decayed:
                self._segments[prefix] = Segment(rule, decayed, flat[:border], pinned)
            if spared:
                undecayed = _without_decay(rule)
                self._segments[f"{prefix}undecayed/"] = Segment(
                    undecayed, spared, flat[border:], pinned
                )
        self._tensors = list(self.parameters.values())
        self._sizes = [tensor.numel() for tensor in self._tensors]
        # A gradient has the widest of the types.
        self._like = torch.cat([tensor.new_empty(0) for tensor in self._tensors])
        self._turns = torch.zeros(2, dtype=torch.bool)
        self._turns_array = self._turns.numpy()

    def split(self, flat: Tensor) -> dict[str, Tensor]:
        """Views of a flat tensor, with the names and shapes of the parameters."""
        parts = zip(self.parameters.items(), flat.split(self._sizes))
        return {name: part.view_as(tensor) for (name, tensor), part in parts}

    def gradient(
        self, loss: Tensor, retain_graph: bool, onto: tuple[Gradient, Tensor] | None = None
    ) -> Gradient | None:
        """None if `loss` does not depend on any of the parameters. The next call overwrites it.

        With `onto`, an earlier gradient and a share, that one moves so far towards the new one.
        """
        trainable = [tensor for tensor in self._tensors if tensor.requires_grad]
        found: Sequence[Tensor | None] = [None] * len(trainable)
        if trainable and loss.requires_grad:
            wanted = [*trainable, _ranks.ANCHOR] if self._has_peers else trainable
            found = torch.autograd.grad(loss, wanted, retain_graph=retain_graph, allow_unused=True)
        if all(part is None for part in found):
            return None
        remaining = iter(found)
        parts = [next(remaining) if tensor.requires_grad else None for tensor in self._tensors]
        pieces = [
            self._like.new_zeros(size)
            if part is None
            else (part.to_dense() if part.is_sparse else part).reshape(-1)
            for part, size in zip(parts, self._sizes)
        ]
        reached = [part is not None for part in parts]
        if onto is None:
            if is_traced():
                return Gradient(torch.cat(pieces), reached)
            return Gradient(torch.cat(pieces, out=self._gradient_memory), reached)
        earlier, share = onto
        for old, piece in zip(earlier.flat.split(self._sizes), pieces):
            old.lerp_(piece.to(old.dtype), share)
        return Gradient(earlier.flat, earlier.reached and list(map(max, earlier.reached, reached)))

    def note_turn(self, has_gradient: bool) -> None:
        if is_traced():
            self._turns[int(has_gradient)].fill_(True)
        else:
            self._turns_array[int(has_gradient)] = True

    @property
    def has_only_idled(self) -> bool:
        """Whether it has had turns, and in none of them a gradient."""
        return self._turns.tolist() == [True, False]

    def zeros(self) -> Tensor:
        return self._like.new_zeros(sum(self._sizes))

    def reach(self, gradient: Gradient | None) -> Tensor:
        """For each parameter, 1 if the gradient's loss depends on it, and otherwise 0."""
        if gradient is None or gradient.reached is None:
            return self._like.new_full((len(self._sizes),), gradient is not None)
        return torch.stack([self._like.new_full((), flag) for flag in gradient.reached])

    def with_reach(self, flat: Tensor, reach: Sequence[float]) -> Gradient | None:
        reached = [number != 0 for number in reach]
        return Gradient(flat.to(self._like.dtype), reached) if any(reach) else None

    @functools.cached_property
    def _gradient_memory(self) -> Tensor:
        """Kept, since the system would fault a large one in afresh for every update."""
        return self.zeros()

    def apply(self, gradient: Gradient, gate: Tensor | None) -> None:
        """Take a step, in place, unless the 0-d `gate` is false. Only eager code gives none.

        It may leave the gradient clipped.
        """
        clipped = self.optimizer._clipped(gradient.flat, gradient.norm, self._sizes)
        start = first = 0
        for segment in self._segments.values():
            stop, last = start + segment.size, first + segment.num_parameters
            part = clipped if len(self._segments) == 1 else clipped[start:stop]
            segment.step(part, gradient.reached and gradient.reached[first:last], gate)
            start, first = stop, last

    def state_dict(self) -> dict[str, Any]:
        segments = self._segments.items()
        return {prefix + key: value for prefix, s in segments for key, value in s.state.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, tensor in self.state_dict().items():
            tensor.copy_(state[key])

    def history(self) -> list[dict[str, Any]]:
        """What has happened to single parameters, which the first format of checkpoints lacks."""
        return [segment.history() for segment in self._segments.values()]

    def load_history(self, history: Sequence[dict[str, Any]]) -> None:
        for segment, own in zip(self._segments.values(), history):
            segment.load_history(own)


def _without_decay(rule: Optimizer) -> Optimizer:
    """The same rule, with whatever else is set on it now or later."""

    class Undecayed(type(rule)):  # type: ignore[misc]
        weight_decay = property(lambda self: 0.0)

    twin = object.__new__(Undecayed)
    object.__setattr__(twin, "__dict__", vars(rule))
    return twin


def assign_parameters(root: nn.Module, declarations: Sequence[Declaration]) -> list[ParameterGroup]:
    """Give every trainable parameter of `root` to exactly one optimizer."""
    kind = type(root).__name__
    names = {id(p): name for name, p in root.named_parameters() if p.requires_grad}
    owners: dict[int, Declaration] = {}
    for declaration in (d for d in declarations if d.members is not None):
        for member in declaration.members or ():
            for parameter in member.parameters() if isinstance(member, nn.Module) else [member]:
                if not parameter.requires_grad:
                    continue
                if id(parameter) not in names:
                    raise ConfigError(
                        f"{kind}: optimizer '{declaration.name}' has a parameter that is not part "
                        "of the algorithm. Keep its module as an attribute."
                    )
                other = owners.setdefault(id(parameter), declaration)
                if other is not declaration:
                    raise ConfigError(
                        f"{kind}: '{names[id(parameter)]}' belongs to two optimizers, "
                        f"'{other.name}' and '{declaration.name}'. Give it to one, which can "
                        "take several losses."
                    )
    # Children come after their parents, and have the first claim on what is theirs.
    for declaration in (d for d in reversed(declarations) if d.members is None):
        for parameter in declaration.owner.parameters():
            owners.setdefault(id(parameter), declaration)
    if orphans := [name for key, name in names.items() if key not in owners]:
        raise ConfigError(
            f"{kind}: no optimizer moves '{orphans[0]}'. Call add_optimizer for it, or freeze it "
            "with requires_grad_(False)."
        )
    groups, pinned = [], sharing_memory(root)
    for declaration in declarations:
        owned = {n: p for n, p in root.named_parameters() if owners.get(id(p)) is declaration}
        if trainable := {name: p for name, p in owned.items() if p.requires_grad}:
            groups.append(ParameterGroup(declaration, trainable, pinned))
    return groups
