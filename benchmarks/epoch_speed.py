"""An epoch beside a plain PyTorch loop: `python benchmarks/epoch_speed.py`, on an idle machine.

Both sides have the same model, samples, batch size and Adam, and one thread. They take turns epoch
by epoch in one process, and the first epoch of each is not timed. Our epoch is the whole iteration,
summaries included. Exits with 1 if it takes more than 1.05 times the plain one.
"""

import argparse
import copy
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from harness import bindings_of, pin_to_one_core, print_table, verdict
from PIL import Image
from real_data import write_mnist, write_reviews

import alf_like

MOST, BATCH_SIZE = 1.05, 32
MNIST = ["TrainerConfig.data_ctor = @image_folder", "image_folder.root = '{root}/mnist'"]
REVIEWS = [
    "TrainerConfig.data_ctor = @text_table",
    "text_table.path = '{root}/reviews.csv'",
    "split_data.max_samples = 91",
    "TransformerClassifier.encoder = 'distilbert/distilbert-base-uncased'",
]
# Bindings, and the epochs to time.
WORKLOADS = {
    "MLP, digits in memory": (
        ["TrainerConfig.data_ctor = @digits", "Classifier.model_ctor = @MLP"],
        30,
    ),
    "ResNet, digits in memory": (["TrainerConfig.data_ctor = @digits"], 10),
    "ResNet, MNIST as PNG files": (MNIST, 3),
    "DistilBERT, 64 reviews": (REVIEWS, 3),
}


class Pictures(torch.utils.data.Dataset):
    def __init__(self, paths, labels):
        self.paths, self.labels = paths, labels

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with Image.open(self.paths[index]) as image:
            return torch.from_numpy(np.array(image))[None] / 255, self.labels[index]


def plain_batches(data, root, model):
    """A function that gives an epoch's batches, as a careful user would write it."""
    samples = data.train
    if data.format.kind == "image":
        pictures = Pictures([root / "mnist" / key for key in samples.keys()], samples.labels)  # noqa: SIM118
        return lambda: torch.utils.data.DataLoader(pictures, BATCH_SIZE, shuffle=True)
    inputs, targets = samples.take(np.arange(len(samples)))

    def order():
        return torch.randperm(len(inputs)).split(BATCH_SIZE)

    if data.format.kind == "text":
        return lambda: ((model.tokenize([inputs[n] for n in i]), targets[i]) for i in order())
    return lambda: ((inputs[i], targets[i]) for i in order())


def race(bindings, num_epochs, compiles, root):
    ours, plain = [], []

    @alf_like.configurable
    class PlainEpoch(alf_like.Callback):
        def on_start(self, trainer):
            self.model = copy.deepcopy(trainer.algorithm.model).train()
            for parameter in self.model.parameters():  # Ours are views of one tensor.
                parameter.data = parameter.data.clone()
            self.optimizer = torch.optim.Adam(self.model.parameters())
            self.batches = plain_batches(trainer._parts.dataset.data, root, self.model)
            self.since = time.perf_counter()

        def on_iteration(self, trainer):
            start = time.perf_counter()
            ours.append(start - self.since)
            for inputs, targets in self.batches():
                self.optimizer.zero_grad()
                torch.nn.functional.cross_entropy(self.model(inputs), targets).backward()
                self.optimizer.step()
            self.since = time.perf_counter()
            plain.append(self.since - start)

    settings = {"num_iterations": num_epochs + 1, "mini_batch_size": BATCH_SIZE, "random_seed": 0}
    settings |= {"compile": compiles, "evaluate": False, "num_checkpoints": 1}
    bindings = [binding.format(root=root) for binding in bindings] + bindings_of(settings)
    bindings += [
        "TrainerConfig.algorithm_ctor = @Classifier",
        "TrainerConfig.callbacks = [@PlainEpoch()]",
    ]
    with tempfile.TemporaryDirectory() as folder:
        assert alf_like.train(None, bindings, folder).compiled == compiles
    return ours[1:], plain[1:]


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    pin_to_one_core()
    rows, misses = [], []
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        write_mnist(root), write_reviews(root)
        for name, (bindings, num_epochs) in WORKLOADS.items():
            for path, compiles in [("compiled", True), ("eager", False)][bindings is REVIEWS :]:
                ours, plain = race(bindings, num_epochs, compiles, root)
                medians, rounds = (
                    list(map(statistics.median, (ours, plain))),
                    np.divide(ours, plain),
                )
                ratio = medians[0] / medians[1]
                shown = f"{ratio:.2f} ({rounds.min():.2f} to {rounds.max():.2f})"
                rows.append([name, path, *(f"{seconds:.3f}" for seconds in medians), shown])
                misses += [f"{name}, {path}: the ratio is {ratio:.2f}"] * (ratio > MOST)
    print_table(["Workload", "Path", "Seconds an epoch", "Plain loop", "Ratio"], rows)
    return verdict(misses)


if __name__ == "__main__":
    sys.exit(main())
