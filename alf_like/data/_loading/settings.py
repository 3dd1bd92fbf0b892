"""The settings of supervised data."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any

from alf_like.core.checks import Positive, Range


@dataclasses.dataclass(kw_only=True)
class DataSettings:
    data_ctor: Callable[[], Any] | None = None
    gradient_accumulation_steps: Annotated[int, Range(1, 10_000)] = 1
    unlabeled_batch_size: Annotated[int, Range(1, 10_000_000)] | None = None
    num_loader_workers: Annotated[int, Range(0, 1024)] = 0
    loader_timeout: Positive = 300.0
