"""A small supervised algorithm, and data sets whose samples say who they are."""

import contextlib
import os
import random
import signal
from unittest import mock

import numpy as np
import pytest
import runs
import torch
from suite import Killed, assert_equal_trees
from torch import nn

import alf_like
from alf_like import LossInfo, Prediction
from alf_like._runtime.learner import Learner
from alf_like.data.sources.arrays import arrays
from alf_like.optimizers import SGD

NUMBERED = """import toy_supervised
    TrainerConfig.algorithm_ctor = @TwoLayers
    TrainerConfig.data_ctor = @numbered
    TrainerConfig.mini_batch_size = 8
"""


@contextlib.contextmanager
def interrupted_at(update, event=signal.SIGTERM):
    """Just after that update of a run, send a signal, raise an exception or call a function."""
    run = Learner.step

    def then_interrupt(learner, *arguments):
        done = run(learner, *arguments)
        if learner._progress.updates == update:
            outcome = event() if callable(event) else signal.raise_signal(event)
            if isinstance(outcome, BaseException):
                raise outcome
        return done

    with mock.patch.object(Learner, "step", then_interrupt):
        yield


def assert_resumes_in_mid_epoch(text, stops, **settings):
    """SIGTERM comes in each of the updates `stops`, and then a kill takes the last step back."""
    runs.train("unbroken", text, **settings)
    for update in stops:
        with interrupted_at(update), pytest.raises(SystemExit):
            runs.train("broken", text, **settings)
        assert runs.status("broken")["updates"] == update
    with interrupted_at(stops[-1] + 2, Killed), pytest.raises(Killed):
        runs.train("broken", text, **settings)
    runs.train("broken", text, **settings)
    assert runs.status("broken")["exact_resume"]
    for part in ("policy", "training"):
        assert_equal_trees(runs.saved("broken", part), runs.saved("unbroken", part))


@alf_like.configurable
class TwoLayers(alf_like.SupervisedAlgorithm):
    """Classifies or regresses. `seen` has the first number of each input that it trained on."""

    seen = []

    def __init__(self, input_spec, target_spec, optimizer=None, is_noisy=False, watches=False):
        super().__init__(input_spec, target_spec)
        noise = [nn.BatchNorm1d(8), nn.Dropout(0.2)] * is_noisy
        first = nn.Linear(input_spec.numel, 8, bias=not is_noisy)
        self.body = nn.Sequential(nn.Flatten(), first, *noise, nn.Tanh())
        is_class = target_spec.is_discrete
        self.head = nn.Linear(8, target_spec.num_categories[0] if is_class else target_spec.numel)
        self.watches = watches
        self.add_optimizer(optimizer or SGD(momentum=0.9))

    def predict(self, inputs):
        output = self.head(self.body(inputs.float()))
        spec = self.target_spec
        return Prediction(output if spec.is_discrete else output.reshape(-1, *spec.shape))

    def train_step(self, batch):
        if self.watches:
            TwoLayers.seen.append(batch.inputs[:, 0].long().tolist())
        output = self.predict(batch.inputs).output
        if not self.target_spec.is_discrete:
            return LossInfo((output - batch.targets).square().reshape(len(output), -1).mean(1))
        loss = nn.functional.cross_entropy(output, batch.targets, reduction="none")
        return LossInfo(loss, extra={"accuracy": output.argmax(-1) == batch.targets})


@alf_like.configurable
def numbered(count=64):
    """Sample i is `[i, 0 or 1]`, and the second number is its class."""
    numbers = np.arange(count)
    return arrays(np.stack([numbers, numbers % 2], 1), numbers % 2)


@alf_like.configurable
class Jittered(torch.utils.data.Dataset):
    """Two classes on a line, with augmentation from all three global streams."""

    def __init__(self, count=50):
        self.targets = [index % 2 for index in range(count)]

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        noise = torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()])
        return noise + self.targets[index], self.targets[index]


@alf_like.configurable
class Signalling(Jittered):
    """In a worker, it signals the run's process group: first to save, and later to stop."""

    def __init__(self, count):
        super().__init__(count)
        self.trainer, self.reads = os.getpid(), 0

    def __getitem__(self, index):
        self.reads += os.getpid() != self.trainer
        if number := {20: signal.SIGUSR1, 60: signal.SIGTERM}.get(self.reads):
            os.killpg(self.trainer, number)
        return super().__getitem__(index)
