"""What ten times the edges cost Graph SAC: `python benchmarks/graph_scaling.py`.

Each figure has a process of its own. Memory is the peak beyond that of the same work on a tiny
image. Exits with 1 if time or memory grows more than 15 times.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time

from harness import bindings_of, measure, peak_megabytes, print_table, verdict

TINY, MOST_GROWTH, REPEATS = 16, 15, 3
# The sides of two images, of which the second has ten times the edges.
SIDES = {"warm start": (128, 404), "reinforcement": (128, 404), "predict": (512, 1620)}
NUM_TILES, NUM_ITERATIONS = 8, 24


def one(work, side):
    import numpy as np

    import alf_like
    from alf_like.data.intensity import IntensityScale
    from alf_like.data.sources.discs import disc_image
    from alf_like.data.sources.tiles import image_tiles
    from alf_like.data.superpixels import Superpixels

    repeats = -(-side // 64)
    small, labels = disc_image(0)
    copies = np.arange(repeats**2).reshape(repeats, repeats) * (labels.max() + 1)
    labels = np.kron(copies, labels > 0) + np.tile(labels, (repeats, repeats))
    image, labels = np.tile(small, (repeats, repeats))[:side, :side], labels[:side, :side]
    size, times = TINY if work == "predict" else side, []

    @alf_like.configurable
    def tiled():
        areas = {str(number): image.size for number in range(NUM_TILES)}
        return image_tiles(areas, lambda _: (image[None], labels), 1, size, NUM_TILES)

    @alf_like.configurable
    def clock(trainer):
        times.append(time.process_time())

    settings = {"random_seed": 0, "evaluate": False, "compile": True, "num_checkpoints": 1}
    settings |= {"initial_collect_steps": 8, "replay_buffer_length": 20, "unused_bindings": "warn"}
    settings |= {"num_iterations": 4 if work == "warm start" else NUM_ITERATIONS}
    bindings = [
        *bindings_of(settings),
        *("IMAGES = @tiled", "TrainerConfig.callbacks = [@clock]"),
        *["TrainerConfig.phases = []"] * (work != "warm start"),
    ]
    with tempfile.TemporaryDirectory() as root:
        alf_like.train("graph_sac_discs", bindings, root)
        if work == "predict":
            model, times = alf_like.load_model(root), [time.process_time()]
            model.predict([image])
            times.append(time.process_time())
    figures = {"seconds": (times[-1] - times[0]) / (len(times) - 1), "memory": peak_megabytes()}
    print(json.dumps(figures | {"edges": len(Superpixels()(IntensityScale()(image)[None]).edges)}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        return one(options.one[0], int(options.one[1]))
    rows, misses = [], []
    for work, sides in SIDES.items():
        rounds = [
            [measure("graph_scaling.py", "--one", work, side) for side in (TINY, *sides)]
            for _ in range(REPEATS)
        ]
        tiny, small, large = (
            {key: statistics.median(run[key] for run in runs) for key in runs[0]}
            for runs in zip(*rounds)
        )
        rows.append([work])
        for key, layout in {"edges": ",.0f", "seconds": ".3g", "memory": ",.0f"}.items():
            base = tiny[key] if key == "memory" else 0
            low, high = small[key] - base, large[key] - base
            rows[-1] += [f"{low:{layout}} to {high:{layout}}", f"{high / low:.1f}"]
            if high > MOST_GROWTH * low:
                misses.append(f"{work}: the {key} grow {high / low:.1f} times")
    print_table(["Work", "Edges", "Times", "CPU seconds", "Times", "MB", "Times"], rows)
    return verdict(misses)


if __name__ == "__main__":
    sys.exit(main())
