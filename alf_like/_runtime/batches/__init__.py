"""Where the learner's batches come from: an unroll, replay or samples."""

from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from alf_like._runtime.losses import Outcome, Reduction
from alf_like.core.time_step import LossInfo


class Batches(NamedTuple):
    """For `times` updates in a row. More than one must each find their own batch in `read`."""

    given: Any  # Tensors for `read`, or None.
    num_samples: int
    times: int = 1


class BatchSource:
    """All but `batches` is compiled."""

    batches: Callable[..., Generator[Batches]]
    is_unroll: bool | None = None  # None for supervised samples.

    def read(self, given: Any, again: bool = False) -> Any:
        """A batch, or a list of batches whose gradients accumulate. `again` asks for the same."""
        return given

    def reduction(self, info: LossInfo, batch: Any) -> Reduction:
        raise NotImplementedError

    def note(self, batch: Any, outcome: Outcome, summarize_batch: bool) -> None:
        """The last part of an update."""
