"""How the windows of a batch are chosen from replay. docs/extending/sampler.md has examples."""

from typing import Any

import torch
from torch import Tensor, nn

from alf_like.core.nest import Nest
from alf_like.core.time_step import Experience
from alf_like.data.replay_buffer import ReplayBuffer


class Sampler(nn.Module):
    """Draws uniformly. Override what is to differ. Checkpoints hold its buffers.

    `starts` are `[B]` positions in `buffer`, one for the first trained step of each window.

    Attributes:
        compiles: If not, `draw`, `weights` and `relabel` run as plain Python, and so may use NumPy.
            The rest of the update stays compiled.
    """

    compiles = True

    def meet_task(self, observation_spec: Nest, environment: Any) -> None:
        """Runs before `start`, with the raw observation's spec and an environment to ask.

        That is a `gymnasium.Env` with its wrappers, or a `TensorEnvironment`, and nothing steps it.
        It is None where the run has no environment, or only a vector of them.
        """

    def start(self, buffer: ReplayBuffer, batch_size: int) -> None:
        """Runs once, before a checkpoint is loaded. Register state whose size depends on these."""

    def prepare(self, buffer: ReplayBuffer) -> None:
        """Runs before each update. It is never compiled."""

    def draw(self, buffer: ReplayBuffer, batch_size: int) -> Tensor:
        """The `starts` of the next batch."""
        return buffer.starts_at(torch.rand(batch_size, dtype=torch.float64))

    def weights(self, buffer: ReplayBuffer, starts: Tensor) -> Tensor:
        """`[B]` factors for the losses of the windows, such as importance weights."""
        return torch.ones(len(starts))

    def relabel(self, buffer: ReplayBuffer, starts: Tensor, batch: Experience) -> Experience:
        """Change a copy of the raw windows, before the data transformers see it."""
        return batch

    def update(self, buffer: ReplayBuffer, starts: Tensor, priority: Tensor, valid: Tensor) -> None:
        """Learn from each window's `LossInfo.priority`. `valid` says if it had a valid step."""
