"""From an image to a graph of superpixels, and from weights on its edges back to segments.

An edge's weight says how much to cut it: 0 joins its two superpixels, and 1 parts them.
"""

from typing import Annotated, NamedTuple

import numpy as np
from bioimage_cpp import graph as graphs
from skimage import metrics, segmentation

from alf_like.core._configurable import configurable
from alf_like.core.checks import NonNegative, Positive, Range


class Graph(NamedTuple):
    """
    Attributes:
        superpixels: `[H, W]`: each pixel's node, from 0.
        edges: `[E, 2]`: the pairs of nodes that touch along a side.
    """

    superpixels: np.ndarray
    edges: np.ndarray

    @property
    def num_nodes(self) -> int:
        return int(self.superpixels.max()) + 1

    def node_labels(self, labels: np.ndarray) -> np.ndarray:
        """For each node, the label that most of its pixels have in `labels`, `[H, W]`."""
        count = int(labels.max()) + 1
        codes = self.superpixels.astype(np.int64) * count + labels.astype(np.int64)
        pairs, sizes = np.unique(codes, return_counts=True)
        nodes, own = np.divmod(pairs[np.argsort(sizes, kind="stable")], count)
        _, last = np.unique(nodes[::-1], return_index=True)
        return own[::-1][last]

    def true_weights(self, labels: np.ndarray) -> np.ndarray:
        """1 for the edges between nodes with different labels, and 0 for the others."""
        ends = self.node_labels(labels)[self.edges]
        return (ends[:, 0] != ends[:, 1]).astype(np.float32)

    def segments(self, weights: np.ndarray) -> np.ndarray:
        """The multicut by greedy contraction (Keuper et al., 2015), as labels `[H, W]` from 0.

        It joins two segments while the weights between them average less than a half. The largest
        segment gets the label 0, and the others follow by size.
        """
        graph = graphs.UndirectedGraph.from_edges(self.num_nodes, self.edges)
        problem = graphs.multicut.MulticutObjective(graph, 0.5 - weights.astype(np.float64))
        nodes = graphs.multicut.GreedyAdditiveMulticut().optimize(problem)
        labels = np.unique(nodes, return_inverse=True)[1][self.superpixels]
        by_size = np.argsort(-np.bincount(labels.ravel()), kind="stable")
        return np.argsort(by_size).astype(np.int32)[labels]

    def padded(
        self, image: np.ndarray, shape: tuple[int, ...], max_edges: int
    ) -> dict[str, np.ndarray]:
        """What networks take, for an `image` `[C, H, W]` in the top left corner of `shape`."""
        margins = [(0, size - own) for size, own in zip(shape, self.superpixels.shape)]
        count = len(self.edges)
        max_nodes = max_edges // 2 + 1  # Superpixels have 2 to 3 edges each.
        return {
            "image": np.pad(image, [(0, 0), *margins]),
            "superpixels": np.pad(self.superpixels, margins, constant_values=-1),
            "edges": np.pad(self.edges, [(0, max_edges - count), (0, 0)]),
            "edge_mask": np.arange(max_edges) < count,
            "node_mask": np.arange(max_nodes) < self.num_nodes,
        }

    @property
    def _size(self) -> int:
        """The least `max_edges` that it can be padded to."""
        return max(len(self.edges), 2 * self.num_nodes - 2, 1)

    @classmethod
    def _unpadded(cls, padded: dict[str, np.ndarray]) -> "Graph":
        is_real = padded["superpixels"] >= 0
        height, width = is_real[:, 0].sum(), is_real[0].sum()
        return cls(padded["superpixels"][:height, :width], padded["edges"][padded["edge_mask"]])


@configurable
class Superpixels:
    """SLIC (Achanta et al., 2012), on an image that an `IntensityScale` gave.

    Args:
        size: The side of a superpixel in pixels, on average. No smaller object can be found.
        compactness: The difference in brightness that counts as much as a distance of `size`.
        sigma: The width of the smoothing before it, against noise.
    """

    def __init__(
        self,
        size: Annotated[int, Range(2, 1000)] = 4,
        compactness: Positive = 0.2,
        sigma: NonNegative = 0.5,
    ) -> None:
        self.size, self.compactness, self.sigma = size, compactness, sigma

    def __call__(self, image: np.ndarray, stiffness: float = 1.0) -> Graph:
        """`image` is `[C, H, W]`. `stiffness` multiplies the compactness."""
        span = float(np.ptp(image)) or 1.0  # SLIC stretches each image to the range of 0 to 1.
        labels = segmentation.slic(
            image,
            n_segments=max(1, round(image[0].size / self.size**2)),
            compactness=stiffness * self.compactness / span,
            sigma=self.sigma,
            min_size_factor=0.2,  # Larger fragments would be joined to a neighbour across an edge.
            convert2lab=False,
            start_label=0,
            channel_axis=0,
        )
        adjacency = graphs.region_adjacency_graph(labels.astype(np.uint32), number_of_threads=1)
        return Graph(labels.astype(np.int32), adjacency.uv_ids().astype(np.int32))


def segmentation_errors(truth: np.ndarray, prediction: np.ndarray) -> dict[str, float]:
    """The adapted Rand error, background included, and the variation of information in bits."""
    table = metrics.contingency_table(truth, prediction, sparse_type="array")
    with np.errstate(invalid="ignore"):  # With a single pixel there are no pairs.
        rand = metrics.adapted_rand_error(table=table)[0]
    information = metrics.variation_of_information(truth, prediction).sum()
    return {
        "rand_error": float(np.nan_to_num(rand)),
        "variation_of_information": float(information),
    }
