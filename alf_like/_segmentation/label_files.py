"""The work of the `predict` command for a segmentation run."""

import io
import os
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import tqdm

from alf_like._segmentation.raw_images import header
from alf_like._segmentation.segmenter import Segmenter
from alf_like.core.errors import ConfigError
from alf_like.data.sources._image_files import image_names
from alf_like.workflow._output import appearing_whole

_ONE_FILE = (".png", ".tif", ".tiff")
_MARK = "alf_like predict"  # In each file that is ours, which alone may be replaced.
_SOFTWARE_TAG = 305


def predict_labels(model: Segmenter, source: Path, output: str) -> None:
    """Write a 16-bit label image for each image in `source`."""
    jobs = _jobs(source, Path(os.path.expanduser(output)))
    for target, path in jobs.items():
        header(path)
        if target.exists() and not _is_ours(target):
            raise ConfigError(f"{target} exists, and is no prediction. Choose another --output.")
    for target, path in tqdm(jobs.items(), disable=None, leave=False):
        _write(target, model.predict([path])[0], path)
    count = f"{len(jobs):,} label image{'s' * (len(jobs) > 1)}"
    print(f"Wrote {count} to {output}, with the model of iteration {model.iteration:,}.")


def _jobs(source: Path, output: Path) -> dict[Path, Path]:
    """The image for each file to write."""
    names_a_file = output.suffix.lower() in _ONE_FILE and not output.is_dir()
    if not source.is_dir():
        return {output if names_a_file else output / f"{source.stem}.png": source}
    if names_a_file:
        raise ConfigError(f"--input is a folder, so --output must be one too, not {output}.")
    if source.resolve() == output.resolve():
        raise ConfigError("--output is the --input folder. Choose another.")
    jobs: dict[Path, Path] = {}
    for name in image_names(source, "--input"):
        path, target = source / name, (output / name).with_suffix(".png")
        if output.resolve() in path.resolve().parents and _is_ours(path):
            continue
        if jobs.setdefault(target, path) != path:
            raise ConfigError(f"{path} and {jobs[target]} would both give {target}. Rename one.")
    if not jobs:
        raise ConfigError(f"{source}: the folder holds no images. Give another --input.")
    return jobs


def _is_ours(path: Path) -> bool:
    try:
        with Image.open(path) as image:
            return bool(image.getexif().get(_SOFTWARE_TAG) == _MARK)
    except (OSError, Image.DecompressionBombError):
        return False


def _write(target: Path, labels: np.ndarray, source: Path) -> None:
    is_png, is_wide = target.suffix.lower() == ".png", labels.max() >= 2**16
    if is_png and is_wide:
        raise ConfigError(
            f"{source} has {labels.max() + 1:,} segments, too many for a PNG. Give it alone as "
            "--input, with a .tif file as --output."
        )
    content, exif = io.BytesIO(), Image.Exif()
    exif[_SOFTWARE_TAG] = _MARK
    image = Image.fromarray(labels if is_wide else labels.astype(np.uint16))
    image.save(content, "PNG" if is_png else "TIFF", exif=exif)
    with appearing_whole(target) as partial:
        partial.write_bytes(content.getbuffer())
