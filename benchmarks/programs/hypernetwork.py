"""One run of a hypernetwork example, and its score."""

import contextlib
import tempfile

import torch

import alf_like
from alf_like.data.sources.arrays import digits
from alf_like.data.splits import split_data
from benchmarks.harness.processes import bindings_of

SEEN, UNSEEN = [0, 1, 2, 3, 4, 5], [6, 7, 8, 9]


@contextlib.contextmanager
def trained(example, seed, bindings):
    """The algorithm after its last epoch, and the data that it was given."""
    settings = bindings_of({"random_seed": seed, "num_checkpoints": 1})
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
