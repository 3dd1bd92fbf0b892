"""What `alf_like.load_model` gives for a segmentation run."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from alf_like.algorithms.supervised import SupervisedAlgorithm
from alf_like.core import _gin_session, summary
from alf_like.core.errors import ConfigError
from alf_like.core.nest import map_structure
from alf_like.core.time_step import StepType, TimeStep
from alf_like.data.sources.segmentation_folder import _check_size, _pixels, _read_image
from alf_like.data.superpixels import Graph, Superpixels, normalized
from alf_like.environments.segmentation import _first_observation
from alf_like.runtime._python_state import leaving_no_trace
from alf_like.workflow._loading import Loaded

__all__ = ["Segmenter"]

_Array = np.ndarray[Any, Any]
_MAX_EDGES = 3_000_000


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
        self._bindings = _gin_session.keeping_bindings()
        self._superpixels = Superpixels()

    def predict(self, inputs: Any) -> list[_Array]:
        """int32 `[H, W]` for each image. The largest segment is 0, and the rest follow by size."""
        is_one_array = isinstance(inputs, np.ndarray) and inputs.ndim < 3
        if is_one_array or isinstance(inputs, str | os.PathLike | Image.Image):
            inputs = [inputs]
        return [graph.segments(weights) for graph, weights in map(self.edge_weights, inputs)]

    def edge_weights(self, image: Any) -> tuple[Graph, _Array]:
        """The graph of one image, and how much each of its edges is to be cut, from 0 to 1."""
        name = str(image) if isinstance(image, str | os.PathLike) else "the input"
        pixels = normalized(self._read(image, name))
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

    def _read(self, image: Any, name: str) -> _Array:
        if isinstance(image, str | os.PathLike):
            return _read_image(os.path.expanduser(image), self._channels)
        if isinstance(image, Image.Image):
            _check_size(name, image.width * image.height)
            return _pixels(image, self._channels)
        values = np.atleast_3d(image) if np.ndim(image) in (2, 3) else np.zeros((0, 0, 0))
        if not values.size or values.shape[2] not in (1, 3, 4) or values.dtype.kind not in "biuf":
            raise ConfigError(
                f"an image must be numbers of the shape [H, W] or [H, W, C], with 1, 3 or 4 "
                f"channels, not {type(image).__name__} of the shape {np.shape(image)}."
            )
        _check_size(name, values[..., 0].size)
        if not np.isfinite(values).all():
            raise ConfigError("an image has NaN or infinite pixels. Fill them in.")
        planes = values[..., :3].transpose(2, 0, 1).astype(np.float32)
        if len(planes) > self._channels:  # As Pillow makes grey (ITU-R 601).
            planes = np.tensordot([0.299, 0.587, 0.114], planes, 1)[None]
        return np.broadcast_to(planes, (self._channels, *planes.shape[1:]))

    def _refined(self, observation: dict[str, Tensor]) -> Tensor:
        """The weights after a whole episode, as the environment would lead it without rewards."""
        state, action = self.algorithm.initial_state(1), torch.zeros_like(observation["weights"])
        for number in range(int(self._agent.interface.observation_spec["round"].maximum)):
            kind, zero = torch.tensor([StepType.MID if number else StepType.FIRST]), torch.zeros(1)
            time_step = TimeStep(kind, 0 * action, zero + 1, observation, action, zero.int(), {})
            action, state, _ = self.algorithm.predict_step(time_step, state)
            weights = (action.clamp(-1, 1) + 1) / 2 * observation["edge_mask"]
            observation = observation | {"weights": weights, "round": observation["round"] + 1}
        return observation["weights"]


def _as_batch(arrays: dict[str, Any]) -> dict[str, Tensor]:
    return map_structure(lambda leaf: torch.as_tensor(leaf).unsqueeze(0), arrays)
