"""What a traced step did: a list of torch calls on views of memory."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from alf_like.core.nest import Nest, flatten, map_structure
from alf_like.ops._precision import convolving_in


@dataclasses.dataclass(eq=False)
class Buffer:
    """A piece of memory. With a `storage` it outlives the step; without, it is a temporary."""

    size: int
    device: torch.device
    storage: torch.UntypedStorage | None = None
    passes: int = 1  # How many passes of a loop each need a copy of their own.


@dataclasses.dataclass(frozen=True)
class View:
    """Stands for a tensor. `offset` and `strides` count elements."""

    buffer: Buffer
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def temporary(cls, shape: tuple[int, ...], dtype: torch.dtype) -> View:
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(
            Buffer(math.prod(shape) * dtype.itemsize, torch.device("cpu")), dtype, shape, strides
        )

    @classmethod
    def lasting(cls, tensor: Tensor) -> View:
        """Of a new tensor, which it keeps alive."""
        storage = tensor.untyped_storage()
        buffer = Buffer(storage.nbytes(), storage.device, storage)
        return cls(buffer, tensor.dtype, tuple(tensor.shape), tensor.stride())

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def with_axes(self, axes: list[tuple[int, int]]) -> View:
        """The same start, with these sizes and strides."""
        shape, strides = (tuple(axis[part] for axis in axes) for part in range(2))
        return View(self.buffer, self.dtype, shape, strides, self.offset)

    @property
    def axes(self) -> list[tuple[int, int]]:
        return list(zip(self.shape, self.strides))

    def expand(self, shape: tuple[int, ...]) -> View:
        padded = [(1, 0)] * (len(shape) - self.ndim) + self.axes
        axes = zip(shape, padded, strict=True)
        return self.with_axes([(size, stride * (own > 1)) for size, (own, stride) in axes])

    def slice(self, axis: int, start: int, length: int, step: int = 1) -> View:
        axes = self.axes
        axes[axis] = (length, step * self.strides[axis])
        offset = self.offset + start * self.strides[axis]
        return dataclasses.replace(self.with_axes(axes), offset=offset)

    def select(self, axis: int, index: int) -> View:
        part = self.slice(axis, index, 1)
        axes = part.axes
        del axes[axis]
        return part.with_axes(axes)

    def may_overlap(self, other: View) -> bool:
        if self.buffer is not other.buffer or self.dtype != other.dtype:
            return self.buffer is other.buffer
        distance = other.offset - self.offset
        if self.ndim > 1 and self.axes == other.axes:  # Such as the gates of a recurrent cell.
            period, run = math.gcd(*self.strides[:-1]), _span(self.axes[-1:])
            if period and run <= distance % period <= period - run:
                return False
        return -_span(other.axes) < distance < _span(self.axes)

    def tensor(self, storage: torch.UntypedStorage, start: int = 0) -> Tensor:
        """The tensor that it stands for, if its buffer is at byte `start` of `storage`."""
        offset = start // self.dtype.itemsize + self.offset
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, offset, self.shape, self.strides)


def _span(axes: list[tuple[int, int]]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in axes)


def views_in(nest: Nest) -> list[View]:
    return [leaf for leaf in flatten(nest) if isinstance(leaf, View)]


def with_tensors(nest: Nest, tensor_of: Callable[[View], Tensor]) -> Nest:
    return map_structure(lambda leaf: tensor_of(leaf) if isinstance(leaf, View) else leaf, nest)


def named_arguments(operation: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    schema = operation._schema.arguments
    defaults = {a.name: a.default_value for a in schema if a.has_default_value()}
    return defaults | {a.name: value for a, value in zip(schema, args)} | kwargs


def written_arguments(operation: Any, given: dict[str, Any]) -> Iterator[Any]:
    for argument in operation._schema.arguments:
        # Batch norm's schema does not admit that it writes its running statistics.
        is_statistic = argument.name.startswith("running_")
        if is_statistic or (argument.alias_info and argument.alias_info.is_write):
            yield from flatten(given.get(argument.name))


@dataclasses.dataclass(frozen=True)
class Call:
    """One torch operation. A `View` stands for each tensor in its arguments and its result."""

    operation: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Nest
    has_grad_mode: bool = False  # Some operations return what their backward pass needs only then.
    precision: str | None = None  # Of a convolution.

    def make(self, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        """Call the operation on tensors, and return the leaves of its result."""
        with torch.set_grad_enabled(self.has_grad_mode):
            if self.precision is None:
                return flatten(self.operation(*args, **kwargs))
            with convolving_in(self.precision):
                return flatten(self.operation(*args, **kwargs))

    @property
    def given(self) -> dict[str, Any]:
        return named_arguments(self.operation, self.args, self.kwargs)

    @property
    def reads(self) -> list[View]:
        return views_in((self.args, self.kwargs))

    @property
    def writes(self) -> list[View]:
        return views_in([self.result, list(written_arguments(self.operation, self.given))])

    @property
    def views(self) -> list[View]:
        return self.reads + self.writes

    def new_results(self) -> list[tuple[int, View]]:
        """The results that are no argument's memory, each with its place among the leaves."""
        known = {view.buffer for view in self.reads}
        leaves = enumerate(flatten(self.result))
        return [(n, v) for n, v in leaves if isinstance(v, View) and v.buffer not in known]


@dataclasses.dataclass(frozen=True)
class Draw:
    """Calling it fills `noise` from torch's generator, by the method `kind` of a tensor."""

    kind: str
    noise: Tensor
    arguments: tuple[Any, ...]

    def __call__(self) -> Tensor:
        if self.kind == "randperm":
            return torch.randperm(*self.arguments, out=self.noise)
        return getattr(self.noise, f"{self.kind}_")(*self.arguments)


@dataclasses.dataclass
class Trace:
    """A step's calls, without those that only make views.

    Attributes:
        inputs: A tensor on each storage that existed before the step.
        draws: Each fills an input with noise.
        log: Every call as Python made it, views and draws included, to compare another run with.
    """

    calls: list[Call]
    outputs: list[View]
    inputs: list[Tensor]
    draws: list[Draw]
    log: list[Call]

    def backup(self) -> Callable[[], None]:
        """A function that takes back what the calls have written since."""
        views = {view for call in self.calls for view in call.writes}
        tensors = [v.tensor(v.buffer.storage) for v in views if v.buffer.storage is not None]
        copies = [tensor.clone() for tensor in tensors]

        def restore() -> None:
            for tensor, copy in zip(tensors, copies):
                tensor.copy_(copy)

        return restore


def interpreter(
    calls: Sequence[Call], homes: Mapping[Buffer, torch.UntypedStorage]
) -> Callable[[], None]:
    """A function that makes the calls one by one. Temporaries with a home are kept there."""
    last_use = {view.buffer: call for call in calls for view in call.views}
    plan = [
        (c, c.new_results(), {v.buffer for v in c.views if last_use[v.buffer] is c}) for c in calls
    ]

    def run() -> None:
        alive = dict(homes)

        def tensor_of(view: View) -> Tensor:
            storage = view.buffer.storage
            return view.tensor(alive[view.buffer] if storage is None else storage)

        for call, new_results, spent in plan:
            args, kwargs = with_tensors((call.args, call.kwargs), tensor_of)
            results = call.make(args, kwargs)
            for place, view in new_results:
                if view.buffer in homes:
                    tensor_of(view).copy_(results[place])
                else:
                    alive[view.buffer] = results[place].untyped_storage()
            for buffer in spent:
                alive.pop(buffer, None)

    return run
