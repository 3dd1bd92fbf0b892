"""Our epochs and those of a plain PyTorch loop, taking turns in one process."""

import copy
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import alf_like
from alf_like.data.splits import split_data
from benchmarks.harness.processes import bindings_of

BATCH_SIZE = 32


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
    """The seconds of each side's epochs, without the first."""
    ours, plain = [], []

    @alf_like.configurable
    class PlainEpoch(alf_like.Callback):
        def on_start(self, trainer):
            self.model = copy.deepcopy(trainer.algorithm.model).train()
            for parameter in self.model.parameters():  # Ours are views of one tensor.
                parameter.data = parameter.data.clone()
            self.optimizer = torch.optim.Adam(self.model.parameters())
            data = split_data(trainer.config.data_ctor())
            self.batches = plain_batches(data, Path(root), self.model)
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
    return [[{"seconds": seconds} for seconds in side[1:]] for side in (ours, plain)]
