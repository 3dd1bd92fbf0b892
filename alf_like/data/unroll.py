"""The steps that were just collected."""

import torch

from alf_like.core._table import Rows, Table
from alf_like.core.nest import Nest, map_structure
from alf_like.core.time_step import Experience
from alf_like.data.transformers import _Chain


class Unroll:
    """The latest unroll: `length + 1` time steps of each environment.

    The next unroll overwrites it, and starts with its last time step.

    Attributes:
        rollout_info: With `unroll_with_grad`, the `info` of the `length` steps, with its graph.
    """

    def __init__(
        self, spec: Experience, length: int, batch_size: int, chain: _Chain, device: torch.device
    ) -> None:
        self.length = length
        self.rollout_info: Nest = None
        self._chain = chain
        self._device = device
        self._table = Table(spec, (chain.history + length + 1, batch_size))
        self._has_action = torch.ones(chain.history + length + 1, 1, dtype=torch.bool)
        self._has_action[-1] = False
        self._raw: Experience = self._table.tensors

    @property
    def _newest_rows(self) -> Rows:
        """A view of the last time step and of those before it that acting reads."""
        return self._table.bytes[self.length :]

    def experience(self) -> Experience:
        """A copy as the algorithm sees it, after the data transformers: `[length + 1, B, ...]`."""
        raw = self._raw._replace(valid=self._has_action & ~self._raw.time_step.is_last())
        copy = map_structure(lambda leaf: leaf.to(self._device, copy=True), raw)
        return self._chain.transform_experience(copy)
