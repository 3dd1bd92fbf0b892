"""Trains a case three times, and holds the platform's two results to that of plain PyTorch."""

import dataclasses
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import runs
import torch
from torch import nn
from torch.nn import functional

import alf_like
from alf_like.data.sources.arrays import arrays

UPDATES, SIZE, FEATURES, CLASSES = 6, 16, 8, 3
SGD = ("SGD", {"lr": 0.05, "momentum": 0.9})
# With a smaller eps, Adam makes whole steps of the rounding noise in a gradient that should be 0.
ADAM = ("Adam", {"lr": 0.01, "eps": 1e-4})


@dataclasses.dataclass(frozen=True)
class Case:
    """`build` gives a model for inputs `[16, 8]`. It returns logits, or has a `loss(x, y)`.

    Attributes:
        ends: `compiled`, `eager` with a log line, or `refused` with a `ConfigError`.
        saying: A part of that line or error.
        between: Gets the model after each update, with the update's number.
        is_quick: Whether `make test` runs it.
    """

    build: Callable[[], nn.Module]
    ends: str = "compiled"
    saying: str = ""
    between: Callable[[nn.Module, int], object] = lambda model, number: None
    optimizer: tuple = SGD
    tolerance: float = 2e-5
    is_quick: bool = False


CASES = {}


def case(**options):
    def register(build):
        CASES[build.__name__] = Case(build, **options)
        return build

    return register


class Model(nn.Module):
    """Modules and parameters by name, and `forward(self, x)` or `loss(self, x, y)` for them."""

    def __init__(self, forward=None, loss=None, **parts):
        super().__init__()
        self._forward, self._loss = forward, loss
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self._forward(self, x)


def mlp(*middle):
    return nn.Sequential(nn.Linear(FEATURES, 8), *middle, nn.Tanh(), nn.Linear(8, CLASSES))


def tokens(x, vocabulary=20):
    return (x.abs() * 7).long() % vocabulary


def loss_of(model, x, y):
    if getattr(model, "_loss", None):
        return model._loss(model, x, y).mean()
    return functional.cross_entropy(model(x), y)


def built(case):
    torch.manual_seed(0)
    return case.build()


def samples():
    generator = np.random.default_rng(0)
    return arrays(generator.normal(size=(SIZE, FEATURES)).astype("f"), np.arange(SIZE) % CLASSES)


class Run:
    """One training here, which notes the batches and the random stream for the plain loop."""

    current = None

    def __init__(self, case, root, compiles):
        self.case, self.batches, self.stream = case, [], None
        self.records, Run.current = not compiles, self
        text = """import conformance.harness
            TrainerConfig.algorithm_ctor = @Wrapped
            TrainerConfig.data_ctor = @conformance_samples
            TrainerConfig.callbacks = [@between_updates]
            TrainerConfig.stop_metric = 'train/Metrics/Samples'
            split_data.validation_share = 0
            split_data.test_share = 0"""
        # The budget makes 'auto' compile, and the threshold ends the run.
        limits = {"num_iterations": 10**6, "stop_above": UPDATES * SIZE, "mini_batch_size": SIZE}
        self.result = runs.train(root, text, compile="'auto'" if compiles else False, **limits)
        self.weights, self.log = runs.saved(root)["weights"], runs.log(root)


@alf_like.configurable
def conformance_samples():
    return samples()


@alf_like.configurable
def between_updates(trainer):
    Run.current.case.between(trainer.algorithm.model, trainer.progress.updates)


@alf_like.configurable
class Wrapped(alf_like.SupervisedAlgorithm):
    def __init__(self, input_spec, target_spec):
        super().__init__(input_spec, target_spec)
        run = Run.current
        self.model = built(run.case)
        name, arguments = run.case.optimizer
        self.add_optimizer(getattr(alf_like.optimizers, name)(**arguments))
        if run.records:
            self.note = lambda batch: run.batches.append((*batch[:2], torch.get_rng_state()))

    def note(self, batch):
        pass

    def train_step(self, batch):
        self.note(batch)
        return alf_like.LossInfo(loss_of(self.model, batch.inputs, batch.targets))


def plain_loop(case, batches):
    model, (name, arguments) = built(case), case.optimizer
    optimizer = getattr(torch.optim, name)(
        [p for p in model.parameters() if p.requires_grad], **arguments
    )
    torch.set_rng_state(batches[0][2])
    for number, (x, y, _) in enumerate(batches, 1):
        model.train()
        optimizer.zero_grad()
        loss_of(model, x, y).backward()
        optimizer.step()
        model.eval()
        case.between(model, number)
    return {f"model.{name}": value for name, value in model.state_dict().items()}


def check(case, folder):
    """Returns how the compiled run ended, and why. It goes first, so its trace is a first one."""
    try:
        compiled = Run(case, Path(folder, "compiled"), compiles=True)
    except alf_like.ConfigError as error:
        assert case.ends == "refused" and case.saying in str(error), error
        return "refused", str(error)
    eager = Run(case, Path(folder, "eager"), compiles=False)
    assert len(eager.batches) == compiled.result.updates == UPDATES
    expected, start = plain_loop(case, eager.batches), built(case).state_dict()
    moved = (expected.get(f"model.{name}", value) - value for name, value in _floats(start))
    assert max(change.abs().max() for change in moved) > 20 * case.tolerance
    for run in (eager, compiled):
        torch.testing.assert_close(run.weights, expected, rtol=case.tolerance, atol=case.tolerance)
    reasons = re.findall("Running the update eagerly: (.*)", compiled.log)
    outcome = "compiled" if compiled.result.compiled else "eager"
    assert len(reasons) == (outcome == "eager")
    assert outcome == case.ends and case.saying in "".join(reasons), reasons
    return outcome, "".join(reasons)


def _floats(state):
    return ((name, value) for name, value in state.items() if value.is_floating_point())
