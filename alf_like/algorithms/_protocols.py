"""What a trainer attaches to an algorithm, as far as `train_iter` needs to know it."""

import dataclasses
from typing import Any, Protocol

from alf_like.core.time_step import Experience
from alf_like.data.unroll import Unroll


class Collector(Protocol):
    @property
    def is_in_initial_collection(self) -> bool: ...

    def unroll(self) -> Unroll: ...


class Replay(Protocol):
    def add(self, unroll: Unroll) -> None: ...


class Learner(Protocol):
    def train_from_unroll(self, unroll: Unroll | Experience) -> int: ...

    def train_from_replay_buffer(self) -> int: ...

    def finish_iteration(self, unroll: Unroll) -> None: ...


class Supervision(Protocol):
    def train_epoch(self, options: dict[str, Any]) -> int: ...

    def measure(self, options: dict[str, Any]) -> dict[str, float]: ...


class SafePoint(Protocol):
    def __call__(self) -> None:
        """Let the trainer save or stop, inside a long iteration that can be entered again."""


@dataclasses.dataclass(frozen=True)
class Attachments:
    collector: Collector
    replay: Replay | None
    learner: Learner
    safe_point: SafePoint
