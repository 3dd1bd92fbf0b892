"""Graph SAC beside its baselines: `python benchmarks/segmentation.py`.

Each run has a process of its own with one thread, and is timed from the start of that to the end of
training. Then the `predict` command labels images that no run has seen. Exits with 1 if the discs
miss a target.
"""

import argparse
import json
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from harness import measure, print_table, seconds_since_start, verdict
from PIL import Image
from real_data import write_nuclei
from skimage import metrics

SEEDS, MOST_ERROR, MOST_MINUTES = (0, 1, 2), 0.10, 20
EXAMPLES = {"discs": "graph_sac_discs", "nuclei": "graph_sac_folder"}
FIRST_TEST_SEED = 1_000_000
WITHOUT_WARM_START = ["TrainerConfig.phases = []", "TrainerConfig.unused_bindings = 'warn'"]
RUNS = {
    "Graph SAC": [],
    "Graph SAC, episodic replay": ["GraphSacAlgorithm.replay = 'episodes'"],
    "Graph SAC without the warm start": WITHOUT_WARM_START,
}


def write_discs(folder):
    from alf_like.data.sources.discs import disc_image

    for number in range(50):
        image, labels = disc_image(FIRST_TEST_SEED + number)
        for part, pixels in (("images", (65535 * image).round()), ("labels", labels)):
            (folder / "test" / part).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.astype(np.uint16)).save(folder / f"test/{part}/{number}.png")


def images_in(folder):
    return [np.asarray(Image.open(path)) for path in sorted(folder.iterdir())]


def errors(folder, predictions):
    """The means of the adapted Rand error and of the variation of information."""
    pairs = list(zip(images_in(folder / "test/labels"), predictions, strict=True))
    return [
        statistics.fmean(metrics.adapted_rand_error(*pair, ignore_labels=())[0] for pair in pairs),
        statistics.fmean(metrics.variation_of_information(*pair).sum() for pair in pairs),
    ]


def without_learning(folder):
    """The threshold is the best for the test images themselves."""
    from alf_like.data.intensity import IntensityScale
    from alf_like.data.superpixels import Superpixels

    images = [IntensityScale()(image[None]) for image in images_in(folder / "test/images")]
    graphs, differences = list(map(Superpixels(), images)), []
    for image, graph in zip(images, graphs):
        nodes = graph.superpixels.ravel()
        means = np.bincount(nodes, image.ravel()) / np.bincount(nodes)
        differences.append(np.abs(np.diff(means[graph.edges]))[:, 0])
    cuts = (  # Weights that grow with the difference, or that are just 0 and 1.
        [graph.segments(weigh(own / threshold)) for graph, own in zip(graphs, differences)]
        for threshold in np.geomspace(0.005, 0.8, 60)
        for weigh in (lambda x: x / 2, lambda x: np.minimum(x / 2, 1), lambda x: 1.0 * (x > 1))
    )
    truths = zip(graphs, images_in(folder / "test/labels"))
    best = [graph.segments(graph.true_weights(labels)) for graph, labels in truths]
    return {
        "The best threshold on intensity": min(errors(folder, each) for each in cuts),
        "True weights: the superpixels' best": errors(folder, best),
    }


def one(data, name, seed, folder):
    import alf_like
    from alf_like.workflow._predict.predict import predict

    @alf_like.configurable
    class SaveAfterWarmStart(alf_like.Callback):
        def on_iteration(self, trainer):
            phases = trainer.config.phases
            if phases and trainer.progress.iteration == phases[0].num_epochs:
                self.saved[0] = trainer.progress.iteration
                trainer.request_checkpoint()

        saved = [None]

    def through_predict(checkpoint):
        with tempfile.TemporaryDirectory() as output:
            predict(root, checkpoint, str(folder / "test/images"), output)
            return errors(folder, images_in(Path(output)))

    bindings = [
        f"TrainerConfig.random_seed = {seed}",
        "TrainerConfig.callbacks = [@SaveAfterWarmStart()]",
        *RUNS[name],
        *[f"segmentation_folder.root = '{folder / 'train'}'"] * (data == "nuclei"),
    ]
    with tempfile.TemporaryDirectory() as root:
        assert alf_like.train(EXAMPLES[data], bindings, root).compiled
        minutes = seconds_since_start() / 60
        found = {name: [*through_predict(None), minutes]}
        if not RUNS[name]:
            found["The untrained actor"] = through_predict(SaveAfterWarmStart.saved[0])
            model = alf_like.load_model(root)
            model.algorithm = model.algorithm.extractor
            paths = sorted((folder / "test/images").iterdir())
            found["Supervised: the warm start's side network"] = errors(
                folder, model.predict(paths)
            )
    print(json.dumps(found))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="+", choices=EXAMPLES, default=list(EXAMPLES))
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--one", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        return one(*options.one[:3], Path(options.one[3]))
    misses = []
    for data in options.data:
        with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
            folder = Path(scratch)
            (write_discs if data == "discs" else write_nuclei)(folder)
            jobs = [
                pool.submit(measure, "segmentation.py", "--one", data, name, seed, folder)
                for name in RUNS
                for seed in (SEEDS if "episodic" not in name else SEEDS[: data == "discs"])
            ]
            results = {}
            for found in [*(job.result() for job in jobs), without_learning(folder)]:
                for name, figures in found.items():
                    results.setdefault(name, []).append(figures)
        rows, medians = [], {name: np.median(runs, 0) for name, runs in results.items()}
        for name, runs in results.items():
            rand, information, *minutes = medians[name]
            by_seed = " / ".join(f"{run[0]:.3f}" for run in runs)
            rows.append([name, f"{rand:.3f}", by_seed, f"{information:.2f}"])
            rows[-1].append(f"{max(run[2] for run in runs):.1f}" if minutes else "")
        print_table([data, "Rand error", "By seed", "Variation of information", "Minutes"], rows)
        if data == "discs":
            error, most = medians["Graph SAC"][0], medians["The best threshold on intensity"][0] / 2
            if error > min(MOST_ERROR, most):
                misses.append(f"the error is {error:.3f}, above {min(MOST_ERROR, most):.3f}")
            if max(run[2] for run in results["Graph SAC"]) > MOST_MINUTES:
                misses.append(f"training takes over {MOST_MINUTES} minutes")
    return verdict(misses)


if __name__ == "__main__":
    sys.exit(main())
