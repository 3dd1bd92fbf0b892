"""Noisy images of touching discs, with their labels."""

import functools
from typing import Annotated

import numpy as np

from alf_like._segmentation.tiles import image_tiles
from alf_like.core._configurable import configurable
from alf_like.core.checks import Count, Range
from alf_like.data.samples import Data

_SIDE = 64
_MARGIN = 3
_PIXELS_FOR_A_DISC = 400


def disc_image(seed: int, size: int = _SIDE) -> tuple[np.ndarray, np.ndarray]:
    """A float32 image `[size, size]` from 0 to 1, and its labels, with 0 for the background.

    Discs of radius 6 to 11 press against one another. Each has a brightness of 0.55 to 0.8, which
    falls by a third towards its rim, on a background of 0.15. The noise has a deviation of 0.1.
    Discs keep off the border, where they would cut the background into pieces that no partition
    of the graph can join.
    """
    random = np.random.default_rng(seed)
    wanted = max(1, size * size // _PIXELS_FOR_A_DISC)
    discs = np.array([[*random.uniform(0.45 * size, 0.55 * size, 2), random.uniform(6, 11)]])
    for _ in range(30 * wanted):
        if len(discs) == wanted:
            break
        radius, angle = random.uniform(6, 11), random.uniform(0, 2 * np.pi)
        *other, other_radius = discs[random.integers(len(discs))]
        distance = random.uniform(0.75, 0.95) * (radius + other_radius)
        centre = other + distance * np.array([np.cos(angle), np.sin(angle)])
        gaps = np.hypot(*(discs[:, :2] - centre).T) / (discs[:, 2] + radius)
        if gaps.min() >= 0.75 and min(centre.min(), size - 1 - centre.max()) >= radius + _MARGIN:
            discs = np.vstack([discs, [*centre, radius]])
    rows, columns = np.indices((size, size))
    nearest, labels = np.ones((size, size)), np.zeros((size, size), np.int32)
    for label, (row, column, radius) in enumerate(discs, 1):
        distances = np.hypot(rows - row, columns - column) / radius
        labels[distances < nearest] = label
        np.minimum(nearest, distances, out=nearest)
    brightness = random.uniform(0.55, 0.8, len(discs) + 1)[labels] * (1 - nearest**2 / 3)
    image = np.where(labels > 0, brightness, 0.15) + random.normal(0, 0.1, (size, size))
    return image.clip(0, 1).astype(np.float32), labels


@configurable
def discs(num_images: Annotated[int, Range(1, 1_000_000)] = 2000, first_seed: Count = 0) -> Data:
    """`disc_image` for `num_images` seeds in a row, as `image_tiles`."""

    @functools.lru_cache(2000)
    def read(name: str) -> tuple[np.ndarray, np.ndarray]:
        image, labels = disc_image(int(name.removeprefix("discs ")))
        return image[None], labels

    seeds = range(first_seed, first_seed + num_images)
    return image_tiles({f"discs {seed}": _SIDE**2 for seed in seeds}, read, 1)
