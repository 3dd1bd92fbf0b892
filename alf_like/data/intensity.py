"""Brings images of any bit depth and exposure to one scale."""

import numpy as np

from alf_like.core._configurable import configurable
from alf_like.core.errors import ConfigError

_LEAST_OBJECT = 32  # Pixels. Fewer bright ones may be faults of the sensor.


@configurable
class IntensityScale:
    """Takes the two `limits` to 0 and 1, and clips what lies beyond -1 and 4.

    Args:
        limits: In the units of the files. Unset, each image's own 1st and 99.8th percentiles.
    """

    def __init__(self, limits: tuple[float, float] | None = None) -> None:
        if limits is not None and not limits[0] < limits[1]:
            name = "IntensityScale.limits"
            raise ConfigError(f"{name} must be (dark, bright), not {limits}.", name)
        self._limits = limits

    def limits_of(self, image: np.ndarray) -> tuple[float, float]:
        if self._limits is not None:
            return self._limits
        low, middle, high = map(float, np.percentile(image, [1, 50, 99.8]))
        if high - middle <= 2 * (middle - low) and image.size > _LEAST_OBJECT:
            # Objects are so rare that the percentile lies in the noise of the background.
            high = max(high, float(np.partition(image, -_LEAST_OBJECT, None)[-_LEAST_OBJECT]))
        return low, high if high > low else low + (float(image.max()) - float(image.min()) or 1)

    def __call__(self, image: np.ndarray, limits: tuple[float, float] | None = None) -> np.ndarray:
        """float32. For a part of an image, give the `limits_of` the whole."""
        low, high = limits or self.limits_of(image)
        return np.clip((image.astype(np.float32) - np.float32(low)) / np.float32(high - low), -1, 4)
