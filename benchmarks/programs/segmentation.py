"""One run of Graph SAC, or the baselines that do not learn, scored on a folder's test images."""

import statistics
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from skimage import metrics

import alf_like
from alf_like.data.intensity import IntensityScale
from alf_like.data.sources.discs import disc_image
from alf_like.data.superpixels import Superpixels
from benchmarks.harness.processes import command, output_of, seconds_since_start

FIRST_TEST_SEED = 1_000_000


def write_discs(root, count):
    folder = Path(root)
    for number in range(count):
        image, labels = disc_image(FIRST_TEST_SEED + number)
        for part, pixels in (("images", (65535 * image).round()), ("labels", labels)):
            (folder / "test" / part).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.astype(np.uint16)).save(folder / f"test/{part}/{number}.png")


def images_in(folder):
    return [np.asarray(Image.open(path)) for path in sorted(folder.iterdir())]


def errors(folder, predictions):
    """The means of the adapted Rand error and of the variation of information."""
    pairs = list(zip(images_in(folder / "test/labels"), predictions, strict=True))
    rand = (metrics.adapted_rand_error(*pair, ignore_labels=())[0] for pair in pairs)
    information = (metrics.variation_of_information(*pair).sum() for pair in pairs)
    return {"rand": statistics.fmean(rand), "information": statistics.fmean(information)}


def without_learning(root):
    """The threshold is the best for the test images themselves."""
    folder = Path(root)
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
        "threshold": min((errors(folder, each) for each in cuts), key=lambda e: e["rand"]),
        "truth": errors(folder, best),
    }


def train(example, bindings, data, with_baselines):
    """The baselines are the actor right after the warm start, and the warm start's classifier."""
    folder = Path(data)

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
            flags = {"checkpoint_step": checkpoint, "input": folder / "test/images"}
            output_of(command("predict", root_dir=root, output=output, **flags))
            return errors(folder, images_in(Path(output)))

    bindings = [*bindings, "TrainerConfig.callbacks = [@SaveAfterWarmStart()]"]
    with tempfile.TemporaryDirectory() as root:
        assert alf_like.train(example, bindings, root).compiled
        minutes = seconds_since_start() / 60
        found = {"agent": through_predict(None) | {"minutes": minutes}}
        if with_baselines:
            found["untrained"] = through_predict(SaveAfterWarmStart.saved[0])
            model = alf_like.load_model(root)
            model.algorithm = model.algorithm.extractor
            paths = sorted((folder / "test/images").iterdir())
            found["supervised"] = errors(folder, model.predict(paths))
    return found
