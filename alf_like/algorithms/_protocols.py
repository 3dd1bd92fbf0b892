"""What a trainer attaches to an algorithm, for the methods of the base classes to call."""

import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

from alf_like.core.time_step import Experience
from alf_like.data.unroll import Unroll


def _without_replay(*arguments: object) -> NoReturn:
    raise RuntimeError("only an OffPolicyAlgorithm has replay")


@dataclasses.dataclass
class Attachments:
    """Each stands for its namesake in `base.py`. `trainers/_stages/rl.py` says what it is."""

    unroll: Callable[[], Unroll]
    train_from_unroll: Callable[[Unroll | Experience], int]
    finish_iteration: Callable[[Unroll], None]
    is_in_initial_collection: Callable[[], bool]
    safe_point: Callable[[], None]  # Lets the trainer save or stop inside a long iteration.
    observe_for_replay: Callable[[Unroll], None] = _without_replay
    train_from_replay_buffer: Callable[[], int] = _without_replay
    is_offline: bool = False


class Supervision(Protocol):
    """It is in `trainers/_stages/supervised.py`."""

    def train_epoch(self, options: dict[str, Any]) -> int: ...

    def measure(self, options: dict[str, Any]) -> dict[str, float]: ...
