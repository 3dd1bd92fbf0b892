"""An optimizer at work: it takes the gradient of its parameters, clips it, and steps them."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from alf_like.core import _ranks, _rules
from alf_like.core._tracing import is_traced
from alf_like.core.errors import ConfigError
from alf_like.ops import _torch_private
from alf_like.optimizers._torch_segment import TorchSegment
from alf_like.optimizers.optimizer import Optimizer
from alf_like.optimizers.split import SplitOptimizer


class Gradient:
    """`reached` says which parameters the loss depends on, unless that is all of them."""

    def __init__(self, flat: Tensor, reached: Sequence[bool] | None) -> None:
        self.flat, self.reached = flat, None if reached is None or all(reached) else reached

    @functools.cached_property
    def norm(self) -> Tensor:
        return self.flat.dot(self.flat).sqrt()


class Segment:
    """Parameters of one type that a rule steps as one flat tensor, with the rule's state.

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
        self.rule, self.parameters, self.flat = rule, parameters, flat
        self._tensors = list(parameters.values())
        self.sizes = [tensor.numel() for tensor in self._tensors]
        self._addresses = []
        for tensor, part in zip(self._tensors, flat.split(self.sizes)):
            self._addresses.append(part.data_ptr())
            if id(tensor) not in pinned:
                tensor.data = part.view_as(tensor)
        self.state = rule.initial_state(flat)
        # As in torch.optim, a parameter counts only the steps in which it had a gradient.
        self._counts_apart = rule._takes_many_counts and _rules.version() >= 2
        self._missed = flat.new_zeros(len(self.sizes), dtype=torch.int64)
        self._behind: set[int] = set()

    def step(self, gradient: Tensor, reached: Sequence[bool] | None, gate: Tensor | None) -> None:
        """Only the parameters that are `reached` move, and only if the 0-d `gate` is true."""
        if not self._strays():
            return self._step(self.flat, gradient, reached, gate)
        before = self._gathered()
        self._step(after := before.clone(), gradient, reached, gate)
        for tensor, old, new in zip(self._tensors, *(x.split(self.sizes) for x in (before, after))):
            # Of two that share their memory, the second keeps what the first has moved.
            tensor.data.copy_(new.view_as(tensor) + (tensor.data - old.view_as(tensor)))

    def _step(
        self, flat: Tensor, gradient: Tensor, reached: Sequence[bool] | None, gate: Tensor | None
    ) -> None:
        state, gradient = self.state, gradient.to(flat.dtype)
        counts_differ = any(reached is None or reached[number] for number in self._behind)
        is_plain = gate is None and reached is None and not counts_differ
        if is_plain and self.rule._step_in_place(flat, gradient, state):
            return
        if counts_differ:
            counts = (state["count"] - self._missed).unbind()
            state = state | {"count": self._spread(counts)}
        parameters, state = self.rule.step(flat, gradient, state)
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
        return torch.cat([value.expand(size) for value, size in zip(values, self.sizes)])

    def _strays(self) -> list[str]:
        """The parameters that are no views of `flat`."""
        with _torch_private.without_function_modes():  # A graph is dropped when one changes.
            addresses = list(map(Tensor.data_ptr, self._tensors))
        if addresses == self._addresses:
            return []
        return [n for n, a, b in zip(self.parameters, addresses, self._addresses) if a != b]

    def _gathered(self) -> Tensor:
        for (name, tensor), size in zip(self.parameters.items(), self.sizes):
            if (tensor.numel(), tensor.dtype) != (size, self.flat.dtype):
                raise ConfigError(
                    f"'{name}' had {size} numbers of {self.flat.dtype} when its optimizer was "
                    f"made, and now has {tensor.numel()} of {tensor.dtype}. Give it its final "
                    "shape and type in the constructor."
                )
        return torch.cat([tensor.detach().reshape(-1) for tensor in self._tensors])

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, tensor in self.state.items():
            tensor.copy_(state[key])

    def history(self) -> dict[str, Any]:
        """What has happened to single parameters."""
        return {"strays": self._strays(), "missed": self._missed}

    def load_history(self, history: dict[str, Any]) -> None:
        # The rounding of a matrix product can depend on where its factors lie.
        for name in set(history["strays"]).difference(self._strays()) & self.parameters.keys():
            self.parameters[name].data = self.parameters[name].detach().clone()
        self._missed.copy_(history["missed"])
        self._behind = set(self._missed.nonzero().flatten().tolist())


class ParameterGroup:
    """The parameters of one optimizer, which follow `losses` on every `period`-th update.

    Args:
        segments: By the prefix of their state.
        parts: For a `SplitOptimizer`, the parameters of each part by its description.
    """

    def __init__(
        self,
        name: str,
        optimizer: Optimizer,
        losses: tuple[str, ...] | None,
        period: int,
        segments: dict[str, Segment | TorchSegment],
        parts: dict[str, dict[str, nn.Parameter]],
    ) -> None:
        self.name, self.optimizer, self.losses, self.period = name, optimizer, losses, period
        self.segments, self.parts = segments, parts
        self._main = optimizer.rest if isinstance(optimizer, SplitOptimizer) else optimizer
        self.parameters = {n: p for s in segments.values() for n, p in s.parameters.items()}
        self._tensors = list(self.parameters.values())
        self._sizes = [tensor.numel() for tensor in self._tensors]
        self._has_peers = _ranks.current().size > 1
        # An empty tensor of the widest of their types, which is that of a gradient.
        self.like = torch.cat([tensor.new_empty(0) for tensor in self._tensors])

    def split(self, flat: Tensor) -> dict[str, Tensor]:
        """Views of a flat tensor, with the names and shapes of the parameters."""
        parts = zip(self.parameters.items(), flat.split(self._sizes))
        return {name: part.view_as(tensor) for (name, tensor), part in parts}

    def zeros(self) -> Tensor:
        return self.like.new_zeros(sum(self._sizes))

    @functools.cached_property
    def _gradient_memory(self) -> Tensor:
        """Kept in eager code, since the system would fault a large one in for every update."""
        return self.zeros()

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
            self.like.new_zeros(size)
            if part is None
            else (part.to_dense() if part.is_sparse else part).reshape(-1)
            for part, size in zip(parts, self._sizes)
        ]
        reached = [part is not None for part in parts]
        if onto is None:
            memory = None if is_traced() else self._gradient_memory
            return Gradient(torch.cat(pieces, out=memory), reached)
        earlier, share = onto
        for old, piece in zip(earlier.flat.split(self._sizes), pieces):
            old.lerp_(piece.to(old.dtype), share)
        return Gradient(earlier.flat, earlier.reached and list(map(max, earlier.reached, reached)))

    def apply(self, gradient: Gradient, gate: Tensor | None) -> None:
        """Take a step, in place, unless the 0-d `gate` is false. It may clip `gradient` too."""
        start = first = 0
        for segment in self.segments.values():
            stop, last = start + sum(segment.sizes), first + len(segment.sizes)
            part = gradient.flat if len(self.segments) == 1 else gradient.flat[start:stop]
            reached = gradient.reached and gradient.reached[first:last]
            segment.step(self._clipped(part, segment, gradient.norm), reached, gate)
            start, first = stop, last

    def _clipped(self, flat: Tensor, segment: Segment | TorchSegment, norm: Tensor) -> Tensor:
        """`flat` is the segment's share of a gradient, and `norm` is that of the whole."""
        rule = segment.rule if segment.rule._has_own_clipping else self._main
        limit = rule.gradient_clipping
        if limit is None or (not is_traced() and norm.item() <= limit):
            return flat
        if rule.clip_by_global_norm:
            factor = limit / norm.clamp(min=limit)
            return flat * factor if is_traced() else flat.mul_(factor)
        parts = flat.split(segment.sizes)
        return torch.cat([part * (limit / part.norm().clamp(min=limit)) for part in parts])

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {}
        for prefix, segment in self.segments.items():
            state |= {prefix + key: value for key, value in segment.state_dict().items()}
            if self.parts:  # So that no checkpoint fits other parts.
                state[f"{prefix}parameter names"] = dict.fromkeys(segment.parameters, self.like)
        return state

    def load_state_dict(self, state: dict[str, Any], history: Sequence[Any] = ()) -> None:
        """`history` has that of each segment. The first format of checkpoints lacks it."""
        for prefix, segment in self.segments.items():
            own = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
            segment.load_state_dict(own)
        for segment, past in zip(self.segments.values(), history):
            segment.load_history(past)


Gradients = list[tuple[ParameterGroup, Gradient]]
