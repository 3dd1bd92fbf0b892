"""Reads batches of samples, in order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from torch import Tensor

from alf_like.core._streams import isolated_streams
from alf_like.core.nest import Nest
from alf_like.data.samples import Indices, Samples


class Job(NamedTuple):
    """A batch to read. `seed` decides whatever random draws reading it makes."""

    source: str
    indices: Indices
    seed: int


class Fetcher:
    """A batch depends on its job alone, so it is the same with any number of workers."""

    def __init__(self, sources: Mapping[str, Samples], num_workers: int = 0) -> None:
        self._sources = sources

    def fetch(self, jobs: Iterable[Job]) -> Iterator[tuple[Nest, Tensor | None]]:
        """The caller may abandon it at any point."""
        for job in jobs:
            samples = self._sources[job.source]
            if not samples.is_random:
                yield samples.take(job.indices)
                continue
            with isolated_streams(job.seed):
                batch = samples.take(job.indices)
            yield batch

    def close(self) -> None:
        pass
