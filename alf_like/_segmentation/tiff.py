"""What the samples of a TIFF file mean."""

from typing import Any

import numpy as np
from tifffile import EXTRASAMPLE, PHOTOMETRIC


class TiffImage:
    """The first image of an open `TiffFile`, with every channel but alpha, as a viewer shows it.

    Args:
        as_stored: Take the first sample, or the first three, as the numbers that they are.

    Attributes:
        shape: `(C, H, W)`.
        is_stack: Whether there are further images, which are not channels of this one.
    """

    def __init__(self, file: Any, as_stored: bool) -> None:
        self._series = series = file.series[0]
        self._page = page = file.pages[0]
        self._kind = None if as_stored else page.photometric
        count = page.samplesperpixel
        self._has_channel_pages = not as_stored and series.axes == "CYX" and series.size > page.size
        self.is_stack = series.size != page.size and not self._has_channel_pages
        if as_stored:
            self._kept = list(range(3 if count > 2 else 1))
        elif self._has_channel_pages:
            self._kept, self._kind = list(range(series.shape[0])), None
        else:
            extras = enumerate(page.extrasamples, count - len(page.extrasamples))
            alpha = {index for index, kind in extras if kind != EXTRASAMPLE.UNSPECIFIED}
            if self._kind == PHOTOMETRIC.RGB and count == 4 and not page.extrasamples:
                alpha = {3}  # Older writers do not mark it.
            self._kept = [index for index in range(count) if index not in alpha]
        # One pixel shows how many channels the samples become.
        channels = self._shown(np.zeros((1, 1, len(self._kept)), page.dtype)).shape[2]
        self.shape: tuple[int, int, int] = channels, page.imagelength, page.imagewidth

    def read(self) -> np.ndarray:
        """`[H, W, C]`."""
        if self._has_channel_pages:
            return np.moveaxis(self._series.asarray(), 0, -1)
        planes = self._page.asarray(squeeze=False)  # [planes, 1, H, W, samples]
        return self._shown(np.concatenate(planes[:, 0], axis=-1)[..., self._kept])

    def _shown(self, values: np.ndarray) -> np.ndarray:
        if self._kind == PHOTOMETRIC.PALETTE:
            colours = self._page.colormap.T
            colours = colours >> 8 if colours.max() > 255 else colours  # Some writers use 8 bits.
            is_grey = (colours == colours[:, :1]).all()
            return colours[:, : 1 if is_grey else 3].astype(np.uint8).take(values[..., 0], axis=0)
        if self._kind == PHOTOMETRIC.MINISWHITE:
            return self._inverted(values)
        if self._kind == PHOTOMETRIC.SEPARATED and values.shape[2] == 4:  # CMYK.
            light = self._inverted(values).astype(np.float32)
            return (
                light[..., :3] * light[..., 3:] / self._inverted(np.zeros_like(values[:1, :1, 0]))
            )
        return values

    def _inverted(self, values: np.ndarray) -> np.ndarray:
        if values.dtype.kind == "u":
            return 2**self._page.bitspersample - 1 - values
        return 1 - values if values.dtype.kind == "f" else ~values
