"""Writes the frames of `play --record_file` as they come, so a long film needs no more memory."""

import contextlib
import fractions
import importlib.util
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import GifImagePlugin, Image

from alf_like.core.errors import ConfigError, _missing_extra
from alf_like.workflow._output import appearing_whole, output_path

_FLAG = "--record_file"
_SHORTEST_GIF_FRAME = 20  # Milliseconds. Viewers play shorter ones slowly.

_AddImage = Callable[[Image.Image], None]


def video_path(name: str) -> Path:
    path = output_path(name, [".mp4", ".gif"], _FLAG)
    if path.suffix.lower() == ".mp4" and importlib.util.find_spec("av") is None:
        raise _missing_extra("MP4", "video", otherwise="a .gif does not")
    return path


@contextlib.contextmanager
def filming(path: Path, rate: float) -> Iterator[Callable[[Any], None]]:
    """Gives a function that takes what an environment's `render` returns."""
    kind, sizes = _mp4 if path.suffix.lower() == ".mp4" else _gif, []
    with appearing_whole(path, _FLAG) as partial, kind(partial, rate) as add_image:

        def add(frame: Any) -> None:
            pixels = np.asarray(frame)
            if pixels.ndim not in (2, 3) or pixels.dtype.kind not in "uif":
                raise ConfigError(
                    f"{_FLAG} needs an environment whose `render` gives an image with "
                    f"render_mode='rgb_array', and this one gives {type(frame).__name__}."
                )
            scale = 255 if pixels.dtype.kind == "f" and pixels.max() <= 1 else 1
            image = Image.fromarray((pixels * scale).astype(np.uint8)).convert("RGB")
            sizes.append(image.size)
            add_image(image.resize(sizes[0]))

        yield add


@contextlib.contextmanager
def _gif(path: Path, rate: float) -> Iterator[_AddImage]:
    duration = max(_SHORTEST_GIF_FRAME, 10 * round(100 / rate))
    with path.open("wb") as file:

        def add(image: Image.Image) -> None:
            indexed = image.quantize(method=Image.Quantize.FASTOCTREE)
            if not file.tell():
                file.writelines(GifImagePlugin.getheader(indexed.copy(), info={"loop": 0})[0])
            file.writelines(
                GifImagePlugin.getdata(indexed, duration=duration, include_color_table=True)
            )

        yield add
        file.write(b";")


@contextlib.contextmanager
def _mp4(path: Path, rate: float) -> Iterator[_AddImage]:
    import av

    with av.open(str(path), "w") as container:
        stream: Any = container.add_stream(
            "libx264", fractions.Fraction(rate).limit_denominator(1000)
        )

        def add(image: Image.Image) -> None:
            if not stream.codec_context.is_open:  # Players want even sides.
                stream.width, stream.height = (side + side % 2 for side in image.size)
            container.mux(stream.encode(av.VideoFrame.from_image(image)))

        yield add
        container.mux(stream.encode())
