"""Networks over the edges of padded graphs.

A graph is a dictionary with `nodes` `[..., N, F]`, `edges` `[..., E, 2]` and `edge_mask`
`[..., E]`. An actor also reads `weights` and `round`, and a critic `groups`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from alf_like import configurable, ops
from alf_like.core.checks import Count
from alf_like.core.nest import Nest
from alf_like.core.specs import TensorSpec
from alf_like.networks.distributions import SquashedNormal
from alf_like.networks.encoder import LayerSize, Network
from alf_like.networks.layers import linear_head

_EDGES_AT_A_TIME = 2**15


@configurable(denylist=["node_size", "edge_size", "output_size"])
class EdgeNetwork(Network):
    """Graph convolutions in which each edge hears of the others at its two ends.

    It treats both ends alike, so the numbering of the nodes changes nothing.

    Args:
        node_size: The features of a node.
        edge_size: The further inputs of an edge.
    """

    def __init__(
        self,
        node_size: int,
        edge_size: int,
        output_size: int,
        hidden_size: LayerSize = 32,
        num_layers: Count = 2,
    ) -> None:
        super().__init__()
        self.first = nn.Linear(2 * node_size + 1 + edge_size, hidden_size)
        self.to_nodes, self.to_edges = (
            nn.ModuleList(nn.Linear(hidden_size, hidden_size) for _ in range(num_layers))
            for _ in range(2)
        )
        self.head = linear_head(hidden_size, output_size, 0.1)

    def forward(self, graph: dict[str, Tensor], *inputs: Tensor) -> Tensor:
        """`[..., E, output_size]`, with zeros for padding. Each of `inputs` is `[..., E]`."""
        mask = graph["edge_mask"].flatten(0, -2).unsqueeze(-1)
        nodes = graph["nodes"].flatten(0, -3)
        count = nodes.shape[1]
        ends = torch.where(mask, graph["edges"].flatten(0, -3), -1).unbind(-1)
        hidden = _in_parts(partial(self._start, nodes), *ends, *(x.flatten(0, -2) for x in inputs))
        degrees = (ops.segment_sizes(ends[0], count) + ops.segment_sizes(ends[1], count)).clamp(1)
        for to_nodes, to_edges in zip(self.to_nodes, self.to_edges):
            sums = ops.segment_sum(hidden, ends[0], count) + ops.segment_sum(hidden, ends[1], count)
            hidden = _in_parts(partial(_updated, to_edges, to_nodes(sums / degrees)), hidden, *ends)
        return torch.where(mask, self.head(hidden), 0).view(*graph["edge_mask"].shape, -1)

    def _start(self, nodes: Tensor, end: Tensor, other_end: Tensor, *inputs: Tensor) -> Tensor:
        one, other = ops.take_rows(nodes, end), ops.take_rows(nodes, other_end)
        more = torch.stack([ops.smooth_norm(one - other), *inputs], -1)
        return torch.relu(self.first(torch.cat([(one - other).abs(), one + other, more], -1)))


def _updated(layer: nn.Module, messages: Tensor, hidden: Tensor, *ends: Tensor) -> Tensor:
    heard = ops.take_rows(messages, ends[0]) + ops.take_rows(messages, ends[1])
    return hidden + torch.relu(layer(hidden) + heard)


def _in_parts(function: Callable[..., Tensor], *edge_values: Tensor) -> Tensor:
    """The same as one call, but with temporaries that fit the cache however large a graph is."""
    if edge_values[0].shape[1] <= _EDGES_AT_A_TIME:
        return function(*edge_values)
    return torch.cat(list(map(function, *(x.split(_EDGES_AT_A_TIME, 1) for x in edge_values))), 1)


class _OverRounds(Network):
    def __init__(self, graph_spec: Nest, num_inputs: int, output_size: int) -> None:
        super().__init__()
        self._num_rounds = int(graph_spec["round"].maximum)
        self.network = EdgeNetwork(graph_spec["nodes"].shape[-1], 2 + num_inputs, output_size)

    def _outputs(self, graph: dict[str, Tensor], *inputs: Tensor) -> Tensor:
        weights = 2 * graph["weights"] - 1
        share = (graph["round"] / self._num_rounds).unsqueeze(-1).expand_as(weights)
        return self.network(graph, weights, share, *inputs)


@configurable(denylist=["observation_spec", "action_spec"])
class GraphActorNetwork(_OverRounds):
    """A squashed Gaussian for each edge. Its log-probabilities are for each edge too."""

    def __init__(self, observation_spec: Nest, action_spec: TensorSpec) -> None:
        super().__init__(observation_spec, 0, 2)

    def forward(self, graph: Nest, state: Nest = (), step_type: Any = None) -> tuple[Any, Nest]:
        mean, log_std = self._outputs(graph).unbind(-1)
        return SquashedNormal(mean, log_std.clamp(-10, 2).exp(), action_rank=0), state


@configurable(denylist=["observation_spec", "action_spec"])
class GraphCriticNetwork(_OverRounds):
    """A value for each edge, averaged over its reward group as the rewards are.

    So the values of single edges are learned from their mean (Sunehag et al., 2017).
    """

    def __init__(self, observation_spec: Nest, action_spec: TensorSpec) -> None:
        super().__init__(observation_spec, 1, 1)

    def forward(self, inputs: Nest, state: Nest = (), step_type: Any = None) -> tuple[Any, Nest]:
        graph, action = inputs
        values, groups = self._outputs(graph, action).flatten(0, -3), graph["groups"].flatten(0, -2)
        means = ops.take_rows(ops.segment_mean(values, groups, groups.shape[1]), groups)
        return torch.where(graph["edge_mask"], means.view_as(action), 0), state
