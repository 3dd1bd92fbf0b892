"""Pictures of a segmentation."""

import numpy as np

from alf_like._segmentation.superpixels import Graph

_SIDE = 256  # Smaller pictures are enlarged, so that lines hide little of them.
_LINE_COLOUR = (1.0, 0.85, 0.0)


def segmentation_pictures(
    image: np.ndarray, graph: Graph, prediction: np.ndarray, truth: np.ndarray
) -> dict[str, np.ndarray]:
    """uint8 `[H, W, 3]` by name, for an `image` `[C, H, W]` from 0 to 1."""
    scale = max(1, _SIDE // max(truth.shape))

    def enlarged(array: np.ndarray) -> np.ndarray:
        return array.repeat(scale, 0).repeat(scale, 1)

    shown = image[np.arange(3) % len(image)]  # The first three channels, or the same ones again.
    plain = enlarged(shown.clip(0, 1).transpose(1, 2, 0))
    pictures = {
        "input": plain,
        "superpixels": _outlined(plain, enlarged(graph.superpixels)),
        "prediction": _tinted(plain, enlarged(prediction)),
        "truth": _tinted(plain, enlarged(truth)),
    }
    return {name: (255 * picture).astype(np.uint8) for name, picture in pictures.items()}


def _outlined(picture: np.ndarray, labels: np.ndarray) -> np.ndarray:
    below, beside = (
        np.diff(labels, axis=0, append=labels[-1:]),
        np.diff(labels, append=labels[:, -1:]),
    )
    return np.where(((below != 0) | (beside != 0))[..., None], _LINE_COLOUR, picture)


def _tinted(picture: np.ndarray, labels: np.ndarray) -> np.ndarray:
    hues = labels[..., None] * 0.618 + np.arange(3) / 3  # The golden ratio keeps colours apart.
    colours = np.where(labels[..., None] > 0, 0.5 + 0.5 * np.cos(2 * np.pi * hues), 0)
    return _outlined((picture + colours) / 2, labels)
