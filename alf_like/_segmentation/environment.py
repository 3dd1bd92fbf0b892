"""`alf_like/Segmentation-v0`: decide which edges of a graph of superpixels to cut."""

import collections
from collections.abc import Callable
from typing import Annotated, Any, Literal

import gymnasium
import numpy as np
from gymnasium import spaces

from alf_like._segmentation.discs import discs
from alf_like._segmentation.pictures import segmentation_pictures
from alf_like._segmentation.superpixels import Graph, segmentation_errors
from alf_like.core import summary
from alf_like.core._configurable import configurable
from alf_like.core._streams import isolated_streams
from alf_like.core.checks import Fraction, PositiveCount, Range
from alf_like.core.errors import ConfigError
from alf_like.core.specs import is_superpixel_graph
from alf_like.data.samples import Data
from alf_like.data.splits import split_data

_UNDECIDED = 0.5


def _first_observation(graph: dict[str, np.ndarray]) -> dict[str, Any]:
    """With each edge in a reward group of its own."""
    mask = graph["edge_mask"]
    groups = np.where(mask, np.arange(len(mask), dtype=np.int32), np.int32(-1))
    return graph | {"groups": groups, "weights": np.float32(_UNDECIDED) * mask, "round": 0}


@configurable(denylist=["render_mode"])
class SegmentationEnv(gymnasium.Env[Any, Any]):
    """An episode refines the weights of one tile's edges. An action is the next weights.

    An edge earns minus the square of its weight's error, averaged over its reward group. The
    episode ends after `num_rounds`, or once the mean absolute error is below `stop_quality`.

    Args:
        data_ctor: Gives `image_tiles`.
        split: The part of the data that it draws from.
        reward: What a reward group is: one `'edge'`, a connected `'subgraph'` of up to
            `subgraph_size` edges, or with `'global'` the whole graph.
        win_quality: An episode that ends with an error below this is a win, or `is_success`.

    Attributes:
        stop_quality: 0, so that episodes run to the limit, until `TrainerConfig.env_attributes`
            sets it. That never reaches evaluation.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 1}

    def __init__(
        self,
        data_ctor: Callable[[], Data] = discs,
        split: Literal["train", "validation", "test"] = "train",
        num_rounds: Annotated[int, Range(1, 100)] = 3,
        reward: Literal["edge", "subgraph", "global"] = "edge",
        subgraph_size: PositiveCount = 8,
        win_quality: Fraction = 0.1,
        render_mode: str | None = None,
    ) -> None:
        if render_mode not in (None, "rgb_array"):
            raise ConfigError(
                "SegmentationEnv has no window. See its pictures in TensorBoard, or use predict."
            )
        data = data_ctor()
        if not isinstance(data, Data) or not is_superpixel_graph(data.format.inputs):
            name = "SegmentationEnv.data_ctor"
            raise ConfigError(f"{name} must give image_tiles, as @segmentation_folder does.", name)
        self._samples = getattr(split_data(data), split)
        if not self._samples:
            raise ConfigError(
                f"the data has no {split} split. Raise split_data.{split}_share, or choose another "
                "SegmentationEnv.split.",
                "SegmentationEnv.split",
            )
        self.render_mode, self.stop_quality = render_mode, 0.0
        self._num_rounds, self._win_quality = num_rounds, win_quality
        self._reward, self._subgraph_size = reward, subgraph_size
        self._state: dict[str, Any] = {}
        shapes = {name: shape for name, (_, shape) in data.format.inputs.items()}
        (max_edges,), (max_nodes,) = shapes["edge_mask"], shapes["node_mask"]
        self.action_space = spaces.Box(0, 1, (max_edges,))
        self.reward_space = spaces.Box(-1, 0, (max_edges,))
        self.observation_space = spaces.Dict(
            {
                "image": spaces.Box(-1, 4, shapes["image"]),
                "superpixels": spaces.Box(-1, max_nodes - 1, shapes["superpixels"], np.int32),
                "edges": spaces.Box(0, max_nodes - 1, (max_edges, 2), np.int32),
                "edge_mask": spaces.Box(0, 1, (max_edges,), bool),
                "node_mask": spaces.Box(0, 1, (max_nodes,), bool),
                "groups": spaces.Box(-1, max_edges - 1, (max_edges,), np.int32),
                "weights": spaces.Box(0, 1, (max_edges,)),
                "round": spaces.Discrete(num_rounds + 1),
            }
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        index, tile_seed = self.np_random.integers([len(self._samples), 2**31])
        with isolated_streams(int(tile_seed)):
            inputs, targets = self._samples.take(np.array([index]))
        observation = _first_observation({name: x[0].numpy() for name, x in inputs.items()})
        graph = Graph._unpadded(observation)
        if self._reward != "edge":
            groups = _subgraphs(graph, self._subgraph_size) if self._reward == "subgraph" else 0
            observation["groups"][: len(graph.edges)] = groups
        height, width = graph.superpixels.shape
        labels = targets[0, 0, :height, :width].numpy().astype(np.int32)
        truth = graph.true_weights(labels)
        self._state = {"observation": observation, "labels": labels, "truth": truth}
        return observation, {}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        before, truth = self._state["observation"], self._state["truth"]
        weights = np.asarray(action, np.float32) * before["edge_mask"]
        observation = before | {"weights": weights, "round": before["round"] + 1}
        self._state = self._state | {"observation": observation}
        errors, groups = np.abs(weights[: len(truth)] - truth), before["groups"][: len(truth)]
        reward = np.zeros_like(weights)
        reward[: len(truth)] = -(np.bincount(groups, errors**2) / np.bincount(groups))[groups]
        error = float(errors.sum()) / max(len(truth), 1)
        is_over = observation["round"] == self._num_rounds or error < self.stop_quality
        return observation, reward, is_over, False, self._results(errors, error) if is_over else {}

    def _results(self, errors: np.ndarray, error: float) -> dict[str, Any]:
        prediction = self._prediction()
        if summary.should_record_summaries():
            for name, pixels in self._pictures(prediction).items():
                summary.image(f"segmentation/{name}", pixels)
        return segmentation_errors(self._state["labels"], prediction) | {
            "edge_error": error,
            "edge_accuracy": 1 - float((errors >= 0.5).sum()) / max(len(errors), 1),
            "is_success": error < self._win_quality,
        }

    def _prediction(self) -> np.ndarray:
        graph = Graph._unpadded(observation := self._state["observation"])
        return graph.segments(observation["weights"][: len(graph.edges)])

    def _pictures(self, prediction: np.ndarray) -> dict[str, np.ndarray]:
        observation, labels = self._state["observation"], self._state["labels"]
        image = observation["image"][:, : labels.shape[0], : labels.shape[1]]
        return segmentation_pictures(image, Graph._unpadded(observation), prediction, labels)

    def render(self) -> Any:
        """The input, the superpixels, the prediction and the truth, side by side."""
        return np.hstack(list(self._pictures(self._prediction()).values()))

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = state


def _subgraphs(graph: Graph, size: int) -> list[int]:
    """A group for each edge. Each grows breadth first, from the first edge that has none."""
    edges = graph.edges.tolist()
    at_node = collections.defaultdict(list)
    for edge, ends in enumerate(edges):
        for node in ends:
            at_node[node].append(edge)
    groups = [-1] * len(edges)
    for group, first in enumerate(edge for edge in range(len(edges)) if groups[edge] < 0):
        queue, room = collections.deque([first]), size
        while queue and room:
            if groups[edge := queue.popleft()] < 0:
                groups[edge], room = group, room - 1
                queue.extend(other for node in edges[edge] for other in at_node[node])
    return groups
