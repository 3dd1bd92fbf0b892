"""Steps many parameters as one flat tensor."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from alf_like.core import _rules
from alf_like.core.errors import ConfigError
from alf_like.optimizers.optimizer import Optimizer


class Segment:
    """Parameters of one type that one rule steps, with its state.

    They become views of `flat`, but for those in `pinned`. While any is not such a view, as after
    code has assigned to its `.data`, their values are gathered for each step and written back.
    """

    def __init__(
        self,
        rule: Optimizer,
        parameters: dict[str, nn.Parameter],
        flat: Tensor,
        pinned: Collection[int],
    ) -> None:
        self._rule, self._parameters, self._flat = rule, parameters, flat
        self._tensors = list(parameters.values())
        self._sizes = [tensor.numel() for tensor in self._tensors]
        self.size, self.num_parameters = len(flat), len(parameters)
        self._addresses = []
        for tensor, part in zip(self._tensors, flat.split(self._sizes)):
            self._addresses.append(part.data_ptr())
            if id(tensor) not in pinned:
                tensor.data = part.view_as(tensor)
        self.state = rule.initial_state(flat)
        # As in torch.optim, a parameter counts only the steps in which it had a gradient.
        self._counts_apart = rule._takes_many_counts and _rules.version() >= 2
        self._missed = flat.new_zeros(len(self._sizes), dtype=torch.int64)
        self._behind: set[int] = set()

    def step(self, gradient: Tensor, reached: Sequence[bool] | None, gate: Tensor | None) -> None:
        """Only the parameters that are `reached` move, and only if the 0-d `gate` is true."""
        strays = self._strays()
        flat = before = self._gathered(strays) if strays else self._flat
        if strays:
            flat = flat.clone()
        self._step(flat, gradient.to(flat.dtype), reached, gate)
        if strays:
            for tensor, old, new in zip(
                self._tensors, *(x.split(self._sizes) for x in (before, flat))
            ):
                # Of two that share their memory, the second keeps what the first has moved.
                tensor.data.copy_(new.view_as(tensor) + (tensor.data - old.view_as(tensor)))

    def _step(
        self, flat: Tensor, gradient: Tensor, reached: Sequence[bool] | None, gate: Tensor | None
    ) -> None:
        state = self.state
        counts_differ = any(reached is None or reached[number] for number in self._behind)
        is_plain = gate is None and reached is None and not counts_differ
        if is_plain and self._rule._step_in_place(flat, gradient, state):
            return
        if counts_differ:
            counts = (state["count"] - self._missed).unbind()
            state = state | {"count": self._spread(counts)}
        parameters, state = self._rule.step(flat, gradient, state)
        if counts_differ:
            state["count"] = self.state["count"] + 1
        mask = None
        if reached is not None:
            mask = self._spread([flat.new_full((), flag, dtype=torch.bool) for flag in reached])
            for number in (n for n, flag in enumerate(reached) if self._counts_apart and not flag):
                self._behind.add(number)
                self._missed[number].add_(1)
        for old, new in [(flat, parameters), *((self.state[k], state[k]) for k in state)]:
            if mask is not None and old.shape == flat.shape:
                new = torch.where(mask, new, old)
            old.copy_(new if gate is None else torch.where(gate, new, old))

    def _spread(self, values: Sequence[Tensor]) -> Tensor:
        return torch.cat([value.expand(size) for value, size in zip(values, self._sizes)])

    def _strays(self) -> list[str]:
        with torch._C.DisableTorchFunction():  # A graph is dropped when one of these changes.
            addresses = list(map(Tensor.data_ptr, self._tensors))
        if addresses == self._addresses:
            return []
        return [n for n, a, b in zip(self._parameters, addresses, self._addresses) if a != b]

    def _gathered(self, strays: Sequence[str]) -> Tensor:
        for (name, tensor), size in zip(self._parameters.items(), self._sizes):
            if name in strays and (tensor.numel(), tensor.dtype) != (size, self._flat.dtype):
                raise ConfigError(
                    f"'{name}' had {size} numbers of {self._flat.dtype} when its optimizer was "
                    f"made, and now has {tensor.numel()} of {tensor.dtype}. Give it its final "
                    "shape and type in the constructor."
                )
        return torch.cat([tensor.detach().reshape(-1) for tensor in self._tensors])

    def history(self) -> dict[str, Any]:
        return {"strays": self._strays(), "missed": self._missed}

    def load_history(self, history: dict[str, Any]) -> None:
        # The rounding of a matrix product can depend on where its factors lie.
        for name in set(history["strays"]).difference(self._strays()) & self._parameters.keys():
            self._parameters[name].data = self._parameters[name].detach().clone()
        self._missed.copy_(history["missed"])
        self._behind = set(self._missed.nonzero().flatten().tolist())


def by_type(parameters: dict[str, nn.Parameter]) -> list[dict[str, nn.Parameter]]:
    """Under the first rules, they were all given the widest of their types."""
    if _rules.version() < 2:
        widest = functools.reduce(torch.promote_types, (p.dtype for p in parameters.values()))
        for parameter in parameters.values():
            parameter.data = parameter.data.to(widest)
    kinds = dict.fromkeys(parameter.dtype for parameter in parameters.values())
    return [{n: p for n, p in parameters.items() if p.dtype == kind} for kind in kinds]


def sharing_memory(root: nn.Module) -> set[int]:
    """The `id` of each tensor of the modules that overlaps with another, and so must stay put."""
    if _rules.version() < 2:
        return set()
    held = (v for m in root.modules() for v in vars(m).values() if isinstance(v, Tensor))
    tensors = {id(t): t for t in (*root.parameters(), *root.buffers(), *held)}
    spans = sorted(
        (t.data_ptr(), t.element_size() * (1 + sum((n - 1) * s for n, s in _axes(t))), key)
        for key, t in tensors.items()
        if torch._C._has_storage(t) and t.numel() and t.grad_fn is None
    )
    found: set[int] = set()
    end, last = 0, 0
    for start, size, key in spans:
        if start < end:
            found |= {key, last}
        if start + size > end:
            end, last = start + size, key
    return found


def _axes(tensor: Tensor) -> Any:
    return zip(tensor.shape, tensor.stride())
