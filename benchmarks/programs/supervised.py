"""One run of a supervised example, with a check of which epochs moved its encoder."""

import hashlib
import itertools
import tempfile
import time

import alf_like
from benchmarks.harness.processes import seconds_since_start


def train(example, bindings):
    digests = []

    @alf_like.configurable
    class WatchEncoder(alf_like.Callback):
        def on_iteration(self, trainer):
            if trainer.config.phases:
                digest = hashlib.sha256()
                for weight in trainer.algorithm.model.encoder.state_dict().values():
                    digest.update(weight.numpy().data)
                digests.append(digest.hexdigest())

        on_start = on_iteration

    bindings = [*bindings, "TrainerConfig.callbacks = [@WatchEncoder()]"]
    with tempfile.TemporaryDirectory() as root:
        run = alf_like.train(example, bindings, root)
    return {
        "accuracy": run.eval["eval/test_acc"],
        "seconds": seconds_since_start(),
        "cpu_seconds": time.process_time(),
        "encoder_moved": [before != after for before, after in itertools.pairwise(digests)],
    }
