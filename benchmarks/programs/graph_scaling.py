"""The time and memory of one kind of Graph SAC's work, on an image of a given size."""

import tempfile
import time

import numpy as np

import alf_like
from alf_like.data.intensity import IntensityScale
from alf_like.data.sources.discs import disc_image
from alf_like.data.sources.tiles import image_tiles
from alf_like.data.superpixels import Superpixels
from benchmarks.harness.processes import bindings_of, peak_megabytes

NUM_TILES, NUM_ITERATIONS = 8, 24


def cost(work, side, tiny_side):
    """To measure predicting, the run that comes first trains on tiles of `tiny_side`."""
    repeats = -(-side // 64)
    small, labels = disc_image(0)
    copies = np.arange(repeats**2).reshape(repeats, repeats) * (labels.max() + 1)
    labels = np.kron(copies, labels > 0) + np.tile(labels, (repeats, repeats))
    image, labels = np.tile(small, (repeats, repeats))[:side, :side], labels[:side, :side]
    size, times = tiny_side if work == "predict" else side, []

    @alf_like.configurable
    def tiled():
        areas = {str(number): image.size for number in range(NUM_TILES)}
        return image_tiles(areas, lambda _: (image[None], labels), 1, size, NUM_TILES)

    @alf_like.configurable
    def clock(trainer):
        times.append(time.process_time())

    settings = {"random_seed": 0, "evaluate": False, "compile": True, "num_checkpoints": 1}
    settings |= {"initial_collect_steps": 8, "replay_buffer_length": 20, "unused_bindings": "warn"}
    settings |= {"num_iterations": 4 if work == "warm_start" else NUM_ITERATIONS}
    bindings = [
        *bindings_of(settings),
        *("IMAGES = @tiled", "TrainerConfig.callbacks = [@clock]"),
        *["TrainerConfig.phases = []"] * (work != "warm_start"),
    ]
    with tempfile.TemporaryDirectory() as root:
        alf_like.train("graph_sac_discs", bindings, root)
        if work == "predict":
            model, times = alf_like.load_model(root), [time.process_time()]
            model.predict([image])
            times.append(time.process_time())
    figures = {"seconds": (times[-1] - times[0]) / (len(times) - 1), "memory": peak_megabytes()}
    return figures | {"edges": len(Superpixels()(IntensityScale()(image)[None]).edges)}
