"""A transformer over the last steps of an episode, as a network's memory."""

from typing import Annotated, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from alf_like import configurable
from alf_like.core.checks import PositiveCount, Range
from alf_like.core.errors import ConfigError
from alf_like.core.nest import Nest
from alf_like.core.time_step import SlidingState, StepType
from alf_like.networks.encoder import LayerSize, Network
from alf_like.networks.layers import linear
from alf_like.ops.masking import ILLEGAL_SCORE

# Adam moves a weight by about its rate, and it takes a logit of 5 or more to single out one step.
_DISTANCE_GAIN = 16.0


class AttentionState(NamedTuple):
    """Each layer's keys and values of the last steps, and how many of those are this episode's."""

    caches: tuple[SlidingState, ...]
    num_cached: Tensor


class _Span(NamedTuple):
    """Queries come in blocks, and each block meets only its own keys and the `length` before them.

    So time and memory grow with the number of steps, and not with its square.
    """

    length: int
    num_steps: int

    @property
    def block(self) -> int:
        return min(self.length, self.num_steps)

    def _padded(self, steps: Tensor) -> Tensor:
        extra = -self.num_steps % self.block
        return functional.pad(steps, (0, 0, 0, extra)) if extra else steps

    def queries(self, steps: Tensor) -> Tensor:
        """`[B, T, F]` as `[blocks, block, F]`."""
        return self._padded(steps).reshape(-1, self.block, steps.shape[-1])

    def keys(self, steps: Tensor) -> Tensor:
        """`[B, length + T, F]` as `[blocks, length + block, F]`."""
        if self.num_steps <= self.length:
            return steps
        blocks = self._padded(steps).unflatten(1, (-1, self.length))
        return torch.cat([blocks[:, :-1], blocks[:, 1:]], 2).flatten(0, 1)

    def distances(self, device: torch.device) -> Tensor:
        """How many steps each key of a block lies before each query."""
        places = torch.arange(self.length + self.block, device=device)
        return places[self.length :, None] - places


class _Layer(nn.Module):
    """Attention and a feed-forward block, each behind a layer norm and with a shortcut."""

    def __init__(self, size: int, num_heads: int, length: int, expansion: int) -> None:
        super().__init__()
        self._heads = (num_heads, size // num_heads)
        self.norm, self.query = nn.LayerNorm(size), nn.Linear(size, size)
        self.key_and_value = nn.Linear(size, 2 * size, bias=False)  # A bias would add nothing.
        self.output = nn.Linear(size, size)
        self.distance_bias = nn.Parameter(torch.zeros(num_heads, length + 1))
        inner = expansion * size
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(size), nn.Linear(size, inner), nn.ReLU(), nn.Linear(inner, size)
        )

    def _by_head(self, values: Tensor) -> Tensor:
        return values.unflatten(-1, self._heads).transpose(1, 2)

    def forward(
        self, steps: Tensor, cache: Tensor, span: _Span, is_seen: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The new `[B, T, size]` steps, and the new cache."""
        normed = self.norm(steps)
        entries = torch.cat([cache, self.key_and_value(normed)], 1)
        query = self._by_head(span.queries(self.query(normed) * self._heads[1] ** -0.5))
        key, value = map(self._by_head, span.keys(entries).chunk(2, -1))
        distances = span.distances(steps.device).clamp(0, span.length)
        bias = _DISTANCE_GAIN * self.distance_bias.index_select(1, distances.flatten())
        scores = query @ key.transpose(2, 3) + bias.unflatten(1, distances.shape)
        weights = torch.where(is_seen, scores, ILLEGAL_SCORE).softmax(-1)
        read = (weights @ value).transpose(1, 2).reshape(steps.shape[0], -1, steps.shape[2])
        steps = steps + self.output(read[:, : span.num_steps])
        return steps + self.feed_forward(steps), entries[:, span.num_steps :]


@configurable(denylist=["input_size"])
class AttentionMemory(Network):
    """For a network's `memory_ctor`. It maps `[B, input_size]`, or `[T, B, ...]`, to `size`.

    As in Transformer-XL (Dai et al., 2019), earlier steps are read from a cache, which gets no
    gradient. Each head learns a bias for each distance (Raffel et al., 2020).

    Args:
        memory_length: How many earlier steps of its episode a step attends to, in each layer.
        size: The width of the layers.
        expansion: How many times wider a feed-forward block is within.
    """

    def __init__(
        self,
        input_size: int,
        memory_length: Annotated[int, Range(1, 4096)] = 64,
        size: LayerSize = 64,
        num_heads: PositiveCount = 4,
        num_layers: Annotated[int, Range(1, 100)] = 1,
        expansion: PositiveCount = 2,
    ) -> None:
        super().__init__()
        if size % num_heads:
            raise ConfigError(
                f"AttentionMemory.size is {size}. Make it a multiple of num_heads, {num_heads}.",
                "AttentionMemory.size",
            )
        self.output_size, self._length = size, memory_length
        self.embedding, self.norm = linear(input_size, size, 1.0), nn.LayerNorm(size)
        self.layers = nn.ModuleList(
            _Layer(size, num_heads, memory_length, expansion) for _ in range(num_layers)
        )

    def initial_state(self, batch_size: int) -> Nest:
        like, shape = self.embedding.weight, (batch_size, self._length, 2 * self.output_size)
        caches = tuple(SlidingState(like.new_zeros(shape)) for _ in self.layers)
        return AttentionState(caches, like.new_zeros(batch_size, dtype=torch.int64))

    def _episodes(self, count: Tensor, step_type: Tensor | None, num_steps: int) -> Tensor:
        """A number for the episode of each cached and each new step: `[B, length + T, 1]`."""
        ages = torch.arange(self._length, 0, -1, device=count.device)
        cached = torch.where(ages <= count.unsqueeze(1), 0, -1)
        new = count.new_zeros(count.shape[0], num_steps)
        if step_type is not None:
            new = (step_type == StepType.FIRST).reshape(num_steps, -1).T.cumsum(1)
        return torch.cat([cached, new], 1).unsqueeze(2)

    def forward(
        self, features: Tensor, state: Nest, step_type: Tensor | None = None
    ) -> tuple[Tensor, Nest]:
        is_one_step = features.ndim == 2
        steps = self.embedding(features.unsqueeze(1) if is_one_step else features.transpose(0, 1))
        span = _Span(self._length, steps.shape[1])
        episodes = self._episodes(state.num_cached, step_type, span.num_steps)
        distances = span.distances(steps.device)
        is_together = span.queries(episodes[:, span.length :]) == span.keys(episodes).mT
        is_seen = (is_together & (distances >= 0) & (distances <= span.length)).unsqueeze(1)
        caches = []
        for layer, cache in zip(self.layers, state.caches):
            steps, entries = layer(steps, cache.entries, span, is_seen)
            caches.append(SlidingState(entries))
        count = (episodes[:, span.num_steps :] == episodes[:, -1:]).sum((1, 2))
        steps = self.norm(steps)
        output = steps[:, 0] if is_one_step else steps.transpose(0, 1)
        return output, AttentionState(tuple(caches), count)
