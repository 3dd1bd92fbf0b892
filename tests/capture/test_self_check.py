"""Where the tracer or the guard does not work, a run says so and trains eagerly."""

import functools
import sys
import types

import pytest
import runs
import torch
from suite import on_classic_control

from alf_like import ConfigError
from alf_like._capture import draws, self_check
from alf_like._capture.guard import reads, stamps
from alf_like._capture.trace import Draw
from alf_like.ops import _torch_private


@pytest.fixture(autouse=True)
def checked_anew(monkeypatch):
    monkeypatch.setattr(self_check, "obstacle", functools.cache(self_check.obstacle.__wrapped__))


def test_this_version_passes_whatever_modes_are_on_and_is_left_as_it_was():
    state = torch.get_rng_state()
    with torch.no_grad(), torch.autocast("cpu"):
        assert self_check.obstacle() is None
        assert not torch.is_grad_enabled() and torch.is_autocast_enabled("cpu")
    assert torch.equal(torch.get_rng_state(), state)


def test_guard_works_without_the_addresses_of_versions(monkeypatch):
    """As on a GPU with Python 3.13 and no C++ compiler."""
    monkeypatch.setattr(stamps, "_version_finder", lambda: None)
    assert self_check.obstacle() is None


def without_modes(*args, **kwargs):
    with _torch_private.without_function_modes():
        return torch.autograd.grad(*args, **kwargs)


BLIND = types.SimpleNamespace(check=lambda: True)
# What a new version might change: the object, its attribute, the new value, and the complaint.
FAULTS = {
    "a private name": (_torch_private, "missing", ["torch._gone"], "lacks torch._gone"),
    "dictionaries": (stamps, "_version_finder", lambda: lambda _: id(sys) + 8, "of an attribute"),
    "tensors": (stamps, "_offsets", lambda: [8] * 5, "a change of a tensor's"),
    "bytecode": (reads, "_lines", lambda code: {}, "a global"),
    "torch's modes": (_torch_private, "GlobalStateGuard", lambda: BLIND, "autocast"),
    "backward passes": (_torch_private, "grad_past_modes", without_modes, "in a backward pass"),
    "draws": (
        draws,
        "lifted",
        lambda _, __, x: Draw("uniform", x, (0, 1)),
        "differs from eager code",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_found(name, monkeypatch):
    *target, complaint = FAULTS[name]
    monkeypatch.setattr(*target)
    assert complaint in self_check.obstacle()
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


def test_failure_means_eager_training_with_one_line_or_a_refusal(monkeypatch):
    monkeypatch.setattr(*FAULTS["bytecode"][:3])
    text = on_classic_control("a2c")
    text += "\nTrainerConfig.stop_metric = 'train/Metrics/EnvironmentSteps'"
    settings = {"num_iterations": 10**6, "stop_above": 100}
    run = runs.train("auto", text, compile="'auto'", **settings)
    assert not run.compiled
    assert runs.log("auto").count(f"self-check fails with torch {torch.__version__}") == 1
    assert run.weights_sha256 == runs.train("eager", text, **settings).weights_sha256
    with pytest.raises(ConfigError, match="compile is True, but the compiler's self-check fails"):
        runs.train("required", text, compile=True, **settings)


@pytest.mark.slow
def test_torch_that_lacks_a_private_name_still_trains():
    code = """if True:
        import runpy, torch
        del torch._C._dynamo.guards.GlobalStateGuard
        runpy.run_module("alf_like.bin.train", run_name="__main__")"""
    flags = runs.train_flags("run", compile="'auto'", num_env_steps=10**6, max_wall_time=1)
    runs.python("-c", code, "--gin_file=ppo_cart_pole", *flags)
    assert runs.status("run")["updates"] > 0 and not runs.status("run")["compiled"]
    assert "it lacks torch._C._dynamo.guards.GlobalStateGuard" in runs.log("run")
