"""Labelled images of any size, as samples of one size: random tiles with their graphs."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from alf_like._segmentation.superpixels import Graph, Superpixels
from alf_like.core._configurable import configurable
from alf_like.core.checks import PositiveCount, Range
from alf_like.core.errors import ConfigError
from alf_like.core.nest import Nest
from alf_like.data._digests import digest_of_arrays, digest_of_files
from alf_like.data.intensity import IntensityScale
from alf_like.data.samples import Data, DataFormat, Indices, Samples

_Reader = Callable[[str], tuple[np.ndarray, np.ndarray]]
_NUM_DIGESTED = 32


@configurable(denylist=["areas", "read", "channels"])
def image_tiles(
    areas: Mapping[str, int],
    read: _Reader,
    channels: int,
    size: Annotated[int, Range(8, 2048)] = 64,
    num_tiles: Annotated[int, Range(1, 10_000_000)] = 1000,
    max_edges: PositiveCount | None = None,
) -> Data:
    """Samples whose inputs are `Graph.padded`, and whose targets are `[2, size, size]`.

    The first plane of a target has the labels, from 0. The second gives each pixel the label of
    its superpixel. Both are -1 on the padding. Tiles are cut, flipped and turned at random.

    Args:
        areas: The number of pixels in each image, by its name.
        read: From a name to the image, `[channels, H, W]`, and its labels, `[H, W]`. It is called
            for each tile, so a slow one should keep what it has read.
        size: The side of a tile. A smaller image is padded.
        num_tiles: About how many samples the images share, by area. Each has at least one.
        max_edges: What a tile's graph is padded to. Unset, 3 for each superpixel.
    """
    superpixels = Superpixels()
    max_edges = max_edges or 3 * (-(-size // superpixels.size)) ** 2
    total = sum(areas.values())
    names = [n for n, area in areas.items() for _ in range(max(1, round(num_tiles * area / total)))]
    empty = Graph(np.zeros((1, 1), np.int32), np.zeros((0, 2), np.int32))
    inputs = empty.padded(np.zeros((channels, 1, 1), np.float32), (size, size), max_edges)
    layout = {name: [str(array.dtype), list(array.shape)] for name, array in inputs.items()}
    tiles = _Tiles(names, read, size, superpixels, max_edges)
    return Data(DataFormat("array", layout, None, (2, size, size)), tiles)


class _Tiles(Samples):
    is_random = True
    files: Sequence[Path] = ()  # What `read` reads, if that is known.

    def __init__(
        self, names: list[str], read: _Reader, size: int, superpixels: Superpixels, max_edges: int
    ) -> None:
        self._names, self._read, self._size = names, read, size
        self._superpixels, self._max_edges = superpixels, max_edges
        self._scale = IntensityScale()
        self._limits: dict[str, tuple[float, float]] = {}

    def __len__(self) -> int:
        return len(self._names)

    def keys(self) -> Sequence[str]:
        return self._names

    def _digest(self) -> str:
        if self.files:
            return digest_of_files(self.files)
        names = list(dict.fromkeys(self._names))
        spread = names[:: -(-len(names) // _NUM_DIGESTED)]
        return digest_of_arrays(array for name in spread for array in self._read(name))

    def take(self, indices: Indices) -> tuple[Nest, Tensor | None]:
        inputs, targets = zip(*(self._tile(self._names[index]) for index in indices))
        batch = {key: torch.from_numpy(np.stack([x[key] for x in inputs])) for key in inputs[0]}
        return batch, torch.from_numpy(np.stack(targets))

    def _tile(self, name: str) -> tuple[dict[str, np.ndarray], np.ndarray]:
        (image, labels), size = self._read(name), self._size
        if name not in self._limits:
            self._limits[name] = self._scale.limits_of(image)
        top, left = (np.random.randint(max(side - size, 0) + 1) for side in labels.shape)
        down, right, is_turned = np.random.choice([-1, 1], 3)

        def cut(array: np.ndarray) -> np.ndarray:
            tile = array[..., top : top + size, left : left + size][..., ::down, ::right]
            return np.ascontiguousarray(tile.swapaxes(-1, -2) if is_turned > 0 else tile)

        image = self._scale(cut(image), self._limits[name])
        labels = np.unique(cut(labels), return_inverse=True)[1]
        graph = self._graph(name, image)
        target = np.full((2, size, size), -1, np.float32)
        height, width = labels.shape
        target[:, :height, :width] = labels, graph.node_labels(labels)[graph.superpixels]
        return graph.padded(image, (size, size), self._max_edges), target

    def _graph(self, name: str, image: np.ndarray) -> Graph:
        # Stiffer superpixels tend to a grid, so that no rare tile can stop a long run.
        for stiffness in (1, 4, 1000):
            if (graph := self._superpixels(image, stiffness))._size <= self._max_edges:
                return graph
        raise ConfigError(
            f"{name}: a tile needs room for {graph._size:,} edges, and image_tiles.max_edges is "
            f"{self._max_edges:,}. Raise it or Superpixels.size, or lower image_tiles.size.",
            "image_tiles.max_edges",
        )
