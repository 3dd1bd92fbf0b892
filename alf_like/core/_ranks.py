"""The processes of a data-parallel run, as each of them sees the others.

Every rank must make the same calls of `gather`, `sum_` and the like, in the same order.
"""

import contextlib
import contextvars
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from alf_like.core._streams import derive_seed
from alf_like.core._tracing import setting

_T = TypeVar("_T")


class Ranks:
    """A run with one rank. `_distributed/group.py` has that of several."""

    rank = local_rank = 0
    size = 1

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def own_seed(self, seed: int) -> int:
        return derive_seed(seed, "rank", self.rank) if self.rank else seed

    def sum_(self, tensor: Tensor) -> None:
        """Replace a contiguous tensor with the sum of all ranks' own."""

    def copy_first_(self, tensor: Tensor) -> None:
        """Replace a contiguous tensor with that of rank 0."""

    def stack(self, tensor: Tensor) -> Tensor:
        """All ranks' tensors, which have one shape, on a new first axis."""
        return tensor.unsqueeze(0)

    def gather(self, value: _T) -> list[_T]:
        return [value]

    def first(self, value: _T) -> _T:
        """Rank 0's value."""
        return self.gather(value)[0]

    def sums(self, *counts: int) -> list[int]:
        return list(counts)

    def any(self, flag: bool) -> bool:
        return self.sums(flag)[0] > 0

    def all(self, flag: bool) -> bool:
        return not self.any(not flag)

    def wait_for_all(self, while_waiting: Callable[[], object] = lambda: None) -> None:
        """Return once every rank has come here."""

    def announce(self, news: str) -> None:
        """Tell the others without waiting for them. It is no call that all must make."""

    def has_heard(self, news: str) -> bool:
        return False


_ALONE = Ranks()
_current: contextvars.ContextVar[Ranks] = contextvars.ContextVar("ranks", default=_ALONE)
_pools: contextvars.ContextVar[bool] = contextvars.ContextVar("pools", default=False)
_is_muted: contextvars.ContextVar[bool] = contextvars.ContextVar("is_muted", default=False)


def current() -> Ranks:
    return _current.get()


def using(ranks: Ranks) -> contextlib.AbstractContextManager[None]:
    return setting(_current, ranks)


def muted() -> contextlib.AbstractContextManager[None]:
    """For tracing, which each rank does when it meets a new shape: sums are only recorded."""
    return setting(_is_muted, True)


def pooling() -> contextlib.AbstractContextManager[None]:
    """In the block, all ranks work on their parts of one batch."""
    return setting(_pools, True) if current().size > 1 else contextlib.nullcontext()


def is_pooling() -> bool:
    return _pools.get()


# It counts as writing to `turn`, which keeps a graph from dropping or reordering what the other
# ranks wait for.
_LIBRARY = torch.library.Library("alf_like_ranks", "DEF")
_LIBRARY.define("sum_(Tensor(a!) tensor, Tensor(b!) turn) -> ()")
_TURN = torch.zeros(())


def _sum(tensor: Tensor, turn: Tensor) -> None:
    if not _is_muted.get():
        current().sum_(tensor)


_LIBRARY.impl("sum_", _sum, "CompositeExplicitAutograd")


def sum_(tensor: Tensor) -> Tensor:
    """`Ranks.sum_`, as an operation that a graph can hold."""
    torch.ops.alf_like_ranks.sum_(tensor, _TURN)
    return tensor


# A gradient with respect to this passes through every sum, which the other ranks may wait in,
# even if no parameter that is wanted lies behind that sum on this rank.
ANCHOR = torch.zeros((), requires_grad=True)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, anchor: Tensor | None) -> Tensor:
        context.ranks, context.is_muted = current(), _is_muted.get()
        return sum_(tensor.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # On a GPU this runs in a thread of torch's, which has none of our context.
        with using(context.ranks), setting(_is_muted, context.is_muted):
            return summed(gradient), None


def summed(tensor: Tensor) -> Tensor:
    """The sum of all ranks' tensors. Its gradient reaches each rank's own."""
    return _Sum.apply(tensor, ANCHOR if tensor.requires_grad else None)
