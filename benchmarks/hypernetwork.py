"""Holds `HyperNetwork` to a posterior in closed form, and to accuracy and uncertainty on digits."""

import argparse
import contextlib
import statistics
import sys
import tempfile

import harness
import torch

import alf_like
from alf_like.data.sources.arrays import digits
from alf_like.data.splits import split_data

SEEN, UNSEEN = [0, 1, 2, 3, 4, 5], [6, 7, 8, 9]
METHODS = {
    f"{par_vi.upper()} on {space}": [
        f"HyperNetwork.par_vi = '{par_vi}'",
        f"HyperNetwork.function_vi = {space == 'functions'}",
    ]
    for space in ("weights", "functions")
    for par_vi in ("svgd", "gfsf")
}
LIMITS = {
    "error of the mean": ("at most", 0.05),
    "error of the covariance": ("at most", 0.35),
    "accuracy": ("at least", 0.95),
    "AUROC": ("at least", 0.85),
}


@contextlib.contextmanager
def trained(example, seed, bindings):
    """The algorithm after its last epoch, and the data that it was given."""
    settings = harness.bindings_of({"random_seed": seed, "num_checkpoints": 1})
    found = []

    @alf_like.configurable
    class KeepData(alf_like.Callback):
        def on_start(self, trainer):
            found.append(split_data(trainer.config.data_ctor()))

    with tempfile.TemporaryDirectory() as root:
        alf_like.train(
            example, [*settings, *bindings, "TrainerConfig.callbacks = [@KeepData()]"], root
        )
        algorithm = alf_like.load_model(root, "latest").algorithm
    torch.manual_seed(seed)
    with torch.no_grad():
        yield algorithm, found[0]


def everything(samples):
    return samples.take(torch.arange(len(samples)).numpy())


def posterior(seed, bindings, split):
    """The example's prior and noise both have a standard deviation of 1."""
    with trained("hypernet_regression", seed, bindings) as (algorithm, data):
        draws = algorithm.sample_weights(100_000).double()
    inputs, targets = (x.double() for x in everything(data.train))
    design = torch.nn.functional.pad(inputs, (0, 1), value=1.0)
    covariance = torch.linalg.inv(design.T @ design + torch.eye(design.shape[1]))
    mean = covariance @ design.T @ targets
    return {
        "error of the mean": ((draws.mean(0) - mean).norm() / mean.norm()).item(),
        "error of the covariance": ((draws.T.cov() - covariance).norm() / covariance.norm()).item(),
    }


def vote(seed, bindings, split):
    with trained("hypernet_digits", seed, bindings) as (algorithm, data):
        inputs, targets = everything(getattr(data, split))
        return {"accuracy": (algorithm.predict(inputs).classes() == targets).float().mean().item()}


def novelty(seed, bindings, split):
    """The chance that a digit of an unseen class is the more uncertain of a pair."""
    unseen_data = split_data(digits(UNSEEN))
    with trained("hypernet_digits", seed, [f"digits.classes = {SEEN}", *bindings]) as (model, data):
        seen, unseen = (everything(getattr(d, split))[0] for d in (data, unseen_data))
        uncertainty = model.predict(torch.cat([seen, unseen])).uncertainty
    low, high = uncertainty.split([len(seen), len(unseen)])
    return {"AUROC": ((high.unsqueeze(1) - low).sign().mean().item() + 1) / 2}


TASKS = {
    "regression": [(f"Linear regression, {name}", posterior, b) for name, b in METHODS.items()],
    "digits": [("Digits", vote, []), ("Digits 0-5 against 6-9", novelty, [])],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--split", choices=["test", "validation"], default="test")
    parser.add_argument("--gin_param", action="append", default=[])
    flags = parser.parse_args()
    torch.set_num_threads(1)
    rows, misses = [], []
    for name, measure, bindings in (case for task in flags.tasks for case in TASKS[task]):
        with contextlib.redirect_stdout(sys.stderr):
            runs = [measure(seed, bindings + flags.gin_param, flags.split) for seed in flags.seeds]
        for metric in runs[0]:
            values, (side, limit) = [run[metric] for run in runs], LIMITS[metric]
            median, each = statistics.median(values), ", ".join(f"{v:.3f}" for v in values)
            rows.append([name, metric, f"{median:.3f}", each, f"{side} {limit}"])
            if not (median <= limit if side == "at most" else median >= limit):
                misses.append(f"{name}: {metric} is {median:.3f}, and should be {side} {limit}")
    harness.print_table(["Task", "Measure", "Median", "Each seed", "Target"], rows)
    return harness.verdict(misses)


if __name__ == "__main__":
    sys.exit(main())
