"""What `alf_like.load_model` gives for a segmentation run."""

import os
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from alf_like._capture.guard.python_state import leaving_no_trace
from alf_like._config import gin_session
from alf_like._segmentation import raw_images
from alf_like._segmentation.environment import _first_observation
from alf_like._segmentation.superpixels import Graph, Superpixels
from alf_like.algorithms.supervised import SupervisedAlgorithm
from alf_like.core import summary
from alf_like.core.errors import ConfigError
from alf_like.core.nest import map_structure
from alf_like.core.time_step import StepType, TimeStep
from alf_like.data.intensity import IntensityScale
from alf_like.workflow._loading import Loaded

_MAX_EDGES = 4_000_000


class Segmenter:
    """From images of any size to label images, by a policy or by a `FeatureExtractor` alone.

    An image is a path, a PIL image, or an array `[H, W]` or `[H, W, C]`.

    Attributes:
        algorithm: The algorithm, with its weights.
        iteration: The iteration of the checkpoint.
    """

    def __init__(self, loaded: Loaded) -> None:
        self._agent = loaded.agent
        self.algorithm = loaded.agent.algorithm
        self.iteration = loaded.iteration
        self._channels = loaded.input_spec["image"].shape[0]
        self._bindings = gin_session.keeping_bindings()
        self._scale, self._superpixels = IntensityScale(), Superpixels()

    def predict(self, inputs: Any) -> list[np.ndarray]:
        """int32 `[H, W]` for each image. The largest segment is 0, and the rest follow by size."""
        is_one_array = isinstance(inputs, np.ndarray) and (
            inputs.ndim < 3
            or (inputs.ndim == 3 and inputs.shape[2] in (1, 2, 3, 4, self._channels))
        )
        if is_one_array or isinstance(inputs, str | os.PathLike | Image.Image):
            inputs = [inputs]
        return [graph.segments(weights) for graph, weights in map(self.edge_weights, inputs)]

    def edge_weights(self, image: Any) -> tuple[Graph, np.ndarray]:
        """The graph of one image, and how much each of its edges is to be cut, from 0 to 1."""
        name = str(image) if isinstance(image, str | os.PathLike) else "the input"
        with self._bindings():  # The run's rules say how a file is read.
            values = _read(image, name, self._channels)
        pixels = self._scale(raw_images.as_planes(values, self._channels, name))
        graph = self._superpixels(pixels)
        if len(graph.edges) > _MAX_EDGES:
            raise ConfigError(
                f"{name}: its superpixels have {len(graph.edges):,} edges, and the limit is "
                f"{_MAX_EDGES:,}. Cut it into pieces."
            )
        padded = graph.padded(pixels, pixels.shape[1:], graph._size)
        with (
            self._bindings(),
            summary._recording_to(None),
            leaving_no_trace(self._agent, 0),
            torch.no_grad(),
        ):
            if isinstance(self.algorithm, SupervisedAlgorithm):
                weights = self.algorithm.predict(_as_batch(padded)).output
            else:
                weights = self._refined(_as_batch(_first_observation(padded)))
        return graph, weights[0, : len(graph.edges)].float().numpy()

    def _refined(self, observation: dict[str, Tensor]) -> Tensor:
        """The weights after a whole episode, as the environment would lead it without rewards."""
        if node_features := getattr(self.algorithm, "node_features", None):
            observation = observation | {"nodes": node_features(observation)}  # For all the rounds.
        state, action = self.algorithm.initial_state(1), torch.zeros_like(observation["weights"])
        for number in range(int(self._agent.interface.observation_spec["round"].maximum)):
            kind, zero = torch.tensor([StepType.MID if number else StepType.FIRST]), torch.zeros(1)
            time_step = TimeStep(kind, 0 * action, zero + 1, observation, action, zero.int(), {})
            action, state, _ = self.algorithm.predict_step(time_step, state)
            weights = (action.clamp(-1, 1) + 1) / 2 * observation["edge_mask"]
            observation = observation | {"weights": weights, "round": observation["round"] + 1}
        return observation["weights"]


def _read(image: Any, name: str, channels: int) -> np.ndarray:
    """`[H, W, C]`."""
    if isinstance(image, str | os.PathLike):
        return raw_images.read(os.path.expanduser(image))
    values = raw_images.from_pillow(image) if isinstance(image, Image.Image) else image
    values = np.atleast_3d(values) if np.ndim(values) in (2, 3) else np.zeros((0, 0, 0))
    most = max(4, channels)
    if not values.size or values.shape[2] > most or values.dtype.kind not in "biuf":
        raise ConfigError(
            f"an image must be numbers of the shape [H, W] or [H, W, C], with up to {most} "
            f"channels, not {type(image).__name__} of the shape {np.shape(image)}."
        )
    raw_images.check_size(name, values[..., 0].size)
    return raw_images.without_alpha(values) if channels in (1, 3) else values


def _as_batch(arrays: dict[str, Any]) -> dict[str, Tensor]:
    return map_structure(lambda leaf: torch.as_tensor(leaf).unsqueeze(0), arrays)
