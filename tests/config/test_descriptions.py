"""What tells one experiment from another, where an object has no name."""

import pytest

from alf_like._config.python import configuration_of

PRELUDE = """
import argparse, dataclasses, numpy as np, torch
from torch import nn
from torch.utils.data import Subset, TensorDataset
@dataclasses.dataclass(slots=True)
class Flags:
    size: int
    seed: int
def make(*arguments): pass
"""
NOISY = """
class Noisy:
    def __len__(self): return 9
    def __getitem__(self, n): return np.random.default_rng().random(2), 1
x = Noisy(); X"""


def recorded(code, value):
    script = {"__name__": "__main__"}
    exec(PRELUDE + code.replace("X", repr(value)), script)
    values = {"torch_dataset.train": script["x"], "TrainerConfig.random_seed": value}
    configuration = configuration_of(values, f"runs/{value}")
    return str(configuration.bindings[0]), configuration.code


@pytest.mark.parametrize(
    "code",
    [
        "x = lambda: make(X)",
        "size = X; x = lambda: make(size)",
        "x = (lambda size: lambda: make(size))(X)",
        "x = lambda size=X: make(size)",
        "x = lambda: make(('relu', 'a' * X))",
        "x = lambda: (nn.ReLU, nn.Tanh)[X - 1]",
        "args = argparse.Namespace(size=X); x = lambda: make(args.size)",
        "flags = Flags(X, 0); x = lambda: make(flags.size)",
        "options = {'size': X}; x = lambda: make(**options)",
        "x = lambda: make(kX=True)",
        "import types; m = types.ModuleType('m'); m.SIZE = X; x = lambda: make(m.SIZE)",
        "class Box:\n  def __init__(self): self._v = X\nbox = Box(); x = lambda: make(box)",
        "class T:\n  def to_numpy(self): return np.full(2, X)\nt = T(); x = lambda: make(t)",
        "args = argparse.Namespace(size=1, rate=X); x = lambda spec: make(args, spec.size)",
        "seed = 7 + X; x = lambda: make(seed)",
        "def helper(): return X\nx = lambda: helper()",
        "SIZES = [X]\nclass x:\n  def f(self): return SIZES",
        "size = X\nclass x:\n  def f(self): self.size = size",
        "args = argparse.Namespace(size=X)\nclass x:\n  def f(self): self.size = args.size",
        "class Base:\n  sizes = [X]\nclass x(Base): pass",
        "x = nn.Sequential(nn.Linear(1, X))",
        "x = np.full(3, X)",
        "y = torch.zeros(999); y[5] = X; x = TensorDataset(y, y)",
        "x = Subset(TensorDataset(torch.arange(99)), [0, X, *range(9, 99)])",
    ],
)
def test_a_setting_counts(code):
    assert recorded(code, 1) == recorded(code, 1) != recorded(code, 2)


@pytest.mark.parametrize(
    "code",
    [
        "args = argparse.Namespace(size=1, seed=X); x = lambda: make(args.size)",
        "flags = Flags(1, X); x = lambda: make(flags.size)",
        "options = {'size': 1, 'seed': X}; x = lambda: make(options['size'])",
        "options = {'size': 1, 'other': X}; x = lambda: make(options.get('size'))",
        "args = argparse.Namespace(size=1, seed=X, out='runs/X'); x = lambda: make(args)",
        "flags = Flags(1, X); x = lambda: make(flags)",
        "seed = X; x = lambda: make(seed)",
        "log = [X]\nclass x:\n  def f(self): log.append(len(log))",
        "counts = {'a': X}\nclass x:\n  def f(self, key): counts[key] += 1",
        "class x:\n  made = X\n  def __init__(self): x.made += 1",
        "flags = Flags(1, X)\nclass x:\n  def f(self): flags.seed += 1",
        "torch.manual_seed(X); x = nn.Linear(1, 1)",
        "# X\n" * 2 + "x = lambda: make(object())",
        NOISY,
    ],
)
def test_what_differs_between_starts_does_not(code):
    assert recorded(code, 1) == recorded(code, 2)


def test_the_words_are_the_same_on_every_version_of_python():
    text, _ = recorded("size = X; x = lambda: make(size + 1, low=size < 3, keys=('a',))[0]", 5)
    assert "lambda: make: 5 1 + 5 3 < ['a'] ['low', 'keys'] 0" in text.replace("  ", " ")


def test_a_callback_counts_by_the_numbers_that_it_was_given():
    class Decay:
        def __init__(self, rate, calls, path):
            self.rate, self.calls, self.path = rate, calls, path

        def __call__(self, trainer):
            self.calls += 1

    def text(*arguments):
        return str(configuration_of({"TrainerConfig.callbacks": [Decay(*arguments)]}))

    assert text(0.5, 0, "a") == text(0.5, 9, "b") != text(0.9, 0, "a")
