"""Which optimizer moves which parameters, against which losses, and how often."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from alf_like.core import _ranks
from alf_like.core._tracing import is_traced
from alf_like.core.errors import ConfigError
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
    """`reached` says which elements the loss depends on, unless that is all of them."""

    def __init__(self, flat: Tensor, reached: Tensor | None) -> None:
        self.flat, self.reached = flat, reached

    @functools.cached_property
    def norm(self) -> Tensor:
        return self.flat.dot(self.flat).sqrt()


class _Segment:
    """A stretch of a flat tensor that one rule steps, with its state."""

    def __init__(self, prefix: str, rule: Optimizer, flat: Tensor, span: slice) -> None:
        self.prefix, self.span = prefix, span
        self._rule, self._flat = rule, flat[span]
        self.state = rule.initial_state(self._flat)

    def step(self, gradient: Tensor, reached: Tensor | None, gate: Tensor | None) -> None:
        is_plain = gate is None and reached is None
        if is_plain and self._rule._step_in_place(self._flat, gradient, self.state):
            return
        parameters, state = self._rule.step(self._flat, gradient, self.state)
        for old, new in [(self._flat, parameters), *((self.state[k], state[k]) for k in state)]:
            if reached is not None and old.shape == self._flat.shape:
                new = torch.where(reached, new, old)
            old.copy_(new if gate is None else torch.where(gate, new, old))


class ParameterGroup:
    """An optimizer with its parameters, which become views of one flat tensor, and its state."""

    def __init__(self, declaration: Declaration, parameters: dict[str, nn.Parameter]) -> None:
        self.name = declaration.name
        self.optimizer = declaration.optimizer
        self.losses = declaration.losses
        self.period = declaration.period
        self._has_peers = _ranks.current().size > 1
        rule = self.optimizer
        spared = (
            {}
            if rule.decay_biases_and_norms
            else {n: p for n, p in parameters.items() if p.ndim < 2}
        )
        self.parameters = parameters = {
            n: p for n, p in parameters.items() if n not in spared
        } | spared
        self._tensors = list(parameters.values())
        self._sizes = [tensor.numel() for tensor in self._tensors]
        self._flat = torch.cat([tensor.detach().reshape(-1) for tensor in self._tensors])
        rule.to(self._flat.device)
        border = len(self._flat) - sum(p.numel() for p in spared.values())
        self._segments = [_Segment("", rule, self._flat, slice(border))] if border else []
        if spared:
            undecayed = copy.copy(rule)  # It shares the learning rate.
            undecayed.weight_decay = 0.0
            self._segments.append(
                _Segment("undecayed/", undecayed, self._flat, slice(border, None))
            )
        self._addresses: list[int] = []
        self.gather_parameters()

    def gather_parameters(self) -> None:
        """Point the parameters at the flat tensor, also after code has assigned to `.data`."""
        if [tensor.data_ptr() for tensor in self._tensors] == self._addresses:
            return
        for tensor, view in zip(self._tensors, self.split(self._flat).values()):
            tensor.data = view.copy_(tensor.detach())
        self._addresses = [tensor.data_ptr() for tensor in self._tensors]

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
            self._flat.new_zeros(size) if part is None else part.reshape(-1)
            for part, size in zip(parts, self._sizes)
        ]
        reached = self._elements([part is not None for part in parts])
        if onto is None:
            if is_traced():
                return Gradient(torch.cat(pieces), reached)
            return Gradient(torch.cat(pieces, out=self._gradient_memory), reached)
        earlier, share = onto
        for old, piece in zip(earlier.flat.split(self._sizes), pieces):
            old.lerp_(piece, share)
        is_whole = reached is None or earlier.reached is None
        return Gradient(earlier.flat, None if is_whole else earlier.reached | reached)  # type: ignore[operator]

    def _elements(self, is_reached: Sequence[bool]) -> Tensor | None:
        if all(is_reached):
            return None
        flags = zip(self._sizes, is_reached)
        return torch.cat([self._flat.new_full((n,), flag, dtype=torch.bool) for n, flag in flags])

    def zeros(self) -> Tensor:
        return torch.zeros_like(self._flat)

    def reach(self, gradient: Gradient | None) -> Tensor:
        """For each parameter, 1 if the gradient's loss depends on it, and otherwise 0."""
        if gradient is None or gradient.reached is None:
            return self._flat.new_full((len(self._sizes),), gradient is not None)
        return torch.stack([part.any() for part in gradient.reached.split(self._sizes)]).float()

    def with_reach(self, flat: Tensor, reach: Sequence[float]) -> Gradient | None:
        reached = self._elements([number != 0 for number in reach])
        return Gradient(flat.to(self._flat.dtype), reached) if any(reach) else None

    @functools.cached_property
    def _gradient_memory(self) -> Tensor:
        """Kept, since the system would fault a large one in afresh for every update."""
        return torch.empty_like(self._flat)

    def apply(self, gradient: Gradient, gate: Tensor | None) -> None:
        """Take a step, in place, unless the 0-d `gate` is false. Only eager code gives none.

        It may leave the gradient clipped.
        """
        clipped = self.optimizer._clipped(gradient.flat, gradient.norm, self._sizes)
        for segment in self._segments:
            is_whole = len(self._segments) == 1
            part, reached = clipped if is_whole else clipped[segment.span], gradient.reached
            segment.step(part, None if reached is None else reached[segment.span], gate)

    def state_dict(self) -> dict[str, Any]:
        return {s.prefix + key: value for s in self._segments for key, value in s.state.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, tensor in self.state_dict().items():
            tensor.copy_(state[key])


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
    groups = []
    for declaration in declarations:
        owned = {n: p for n, p in root.named_parameters() if owners.get(id(p)) is declaration}
        if trainable := {name: p for name, p in owned.items() if p.requires_grad}:
            groups.append(ParameterGroup(declaration, trainable))
    return groups
