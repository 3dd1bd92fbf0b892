"""Samples that are made of other samples, without copying them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from alf_like.core.nest import Nest, map_structure
from alf_like.data.samples import Indices, Samples


class Subset(Samples):
    """The samples at `indices`, in their original order."""

    def __init__(self, samples: Samples, indices: Indices) -> None:
        self._samples, self._indices = samples, np.sort(indices)
        self.labels = None if samples.labels is None else samples.labels[self._indices]
        self.is_random = samples.is_random

    def __len__(self) -> int:
        return len(self._indices)

    def take(self, indices: Indices) -> tuple[Nest, Tensor | None]:
        return self._samples.take(self._indices[indices])

    def keys(self) -> Sequence[str]:
        keys = self._samples.keys()
        return [keys[index] for index in self._indices.tolist()]


class Unlabeled(Samples):
    """The inputs of `parts`, one after another, without their targets."""

    def __init__(self, parts: Sequence[Samples]) -> None:
        self._parts = parts
        self._starts = np.cumsum([0, *map(len, parts)])
        self.is_random = any(part.is_random for part in parts)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def take(self, indices: Indices) -> tuple[Nest, None]:
        owners = np.searchsorted(self._starts, indices, side="right") - 1
        batches = [
            self._parts[owner].take(indices[owners == owner] - self._starts[owner])[0]
            for owner in np.unique(owners)
        ]
        order = np.argsort(np.argsort(owners, kind="stable"))
        if isinstance(batches[0], list):
            texts = [text for batch in batches for text in batch]
            return [texts[index] for index in order], None
        return map_structure(lambda *pieces: torch.cat(pieces)[order], *batches), None

    def keys(self) -> Sequence[str]:
        return [key for keys in (part.keys() for part in self._parts) for key in keys]
