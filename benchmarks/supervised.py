"""The supervised examples on real data: `python benchmarks/supervised.py`.

Each run has a process of its own with one thread. A score is the last checkpoint's accuracy on the
test split. Exits with 1 if a median misses its target. `real_data.py` names the packages that hold
the data, and the text runs download their encoders.
"""

import argparse
import dataclasses
import hashlib
import itertools
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from harness import measure, print_table, seconds_since_start, verdict
from real_data import write_mnist, write_reviews

VAT_GAIN = 3  # Points.


@dataclasses.dataclass(frozen=True)
class Task:
    example: str
    bindings: tuple[str, ...] = ()  # `{data}` is the folder that `real_data.py` writes to.
    target: float | None = None
    seeds: tuple[int, ...] = (0,)
    most_seconds: float = float("inf")


REVIEWS = "text_table.path = '{data}/reviews.csv'"
TASKS = {
    "digits": Task("classifier_digits", (), 97, (0, 1, 2)),
    "mnist_folder": Task(
        "image_classifier", ("image_folder.root = '{data}/mnist'",), 97, (0,), 300
    ),
    "with_vat": Task("vat_digits", seeds=(0, 1, 2)),
    "without_vat": Task("vat_digits", ("Classifier.vat = None",), seeds=(0, 1, 2)),
    "reviews_distilbert": Task(
        "text_classifier",
        (REVIEWS, "TransformerClassifier.encoder = 'distilbert/distilbert-base-uncased'"),
        80,
    ),
    "reviews_subset_roberta": Task("text_classifier", (REVIEWS, "split_data.max_samples = 300")),
}


def run_one(name, seed, data):
    import alf_like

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

    bindings = [binding.format(data=data) for binding in TASKS[name].bindings]
    bindings += [
        f"TrainerConfig.random_seed = {seed}",
        "TrainerConfig.callbacks = [@WatchEncoder()]",
    ]
    with tempfile.TemporaryDirectory() as root:
        run = alf_like.train(TASKS[name].example, bindings, root)
    return {
        "accuracy": run.eval["eval/test_acc"],
        "seconds": seconds_since_start(),
        "cpu_seconds": time.process_time(),
        "encoder_moved": [before != after for before, after in itertools.pairwise(digests)],
    }


def result(folder, name, seed):
    path = folder / f"{name}_{seed}.json"
    if not path.exists():
        if name == "mnist_folder":
            write_mnist(folder)
        elif name.startswith("reviews"):
            write_reviews(folder)
        with tempfile.TemporaryDirectory() as cache:
            found = measure(
                "supervised.py", "--one", name, seed, folder, cache=cache, timeout=10_800
            )
        path.write_text(json.dumps(found) + "\n")
    return json.loads(path.read_text())


def misses(results):
    scores = {n: statistics.median(run["accuracy"] for run in runs) for n, runs in results.items()}
    for name, runs in results.items():
        task = TASKS[name]
        if scores[name] < (task.target or 0):
            yield f"{name}: the accuracy is {scores[name]:.1f}, below {task.target}"
        for run in runs:
            if run["seconds"] > task.most_seconds:
                yield f"{name}: it takes {run['seconds']:.0f} s"
            if name.startswith("reviews") and run["encoder_moved"] != [False, True, True]:
                yield f"{name}: epoch by epoch, the encoder moved so: {run['encoder_moved']}"
    if {"with_vat", "without_vat"} <= scores.keys():
        gain = scores["with_vat"] - scores["without_vat"]
        yield from [f"VAT gains {gain:.1f} points, less than {VAT_GAIN}"] * (gain < VAT_GAIN)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--root_dir", type=Path, help="keep results here, and reuse those it has")
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        return print(json.dumps(run_one(*options.one)))
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.root_dir or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        results = {n: [result(folder, n, seed) for seed in TASKS[n].seeds] for n in options.tasks}
    layouts = {"accuracy": ".1f", "seconds": ",.0f", "cpu_seconds": ",.0f"}
    rows = [
        [f"`{name}`", TASKS[name].target or "-"]
        + [" / ".join(format(run[key], layout) for run in runs) for key, layout in layouts.items()]
        for name, runs in results.items()
    ]
    print_table(["Task", "Target", "Test accuracy, by seed", "Seconds", "CPU seconds"], rows)
    return verdict(misses(results))


if __name__ == "__main__":
    sys.exit(main())
