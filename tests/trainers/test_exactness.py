"""`exact_resume` is true only where the bits are those of an unbroken run."""

import platform

import gymnasium
import pytest
import runs
import torch
from suite import on_classic_control, train_with_hook

DQN = f"""{on_classic_control("dqn")}
    TrainerConfig.stop_metric = 'train/Metrics/EnvironmentSteps'
"""


def train(steps, text=DQN, actions=None, **settings):
    """The reasons why the last resume was not exact. With this budget, 'auto' compiles."""
    train_with_hook("run", text, actions or {}, num_iterations=10**5, stop_above=steps, **settings)
    status = runs.status("run")
    assert status["exact_resume"] == (not status["inexact_resumes"])
    return "; ".join(reason for entry in status["inexact_resumes"] for reason in entry["reasons"])


def test_compiler_that_fails_on_resume_is_the_reason(monkeypatch):
    train(30, compile="'auto'")
    monkeypatch.setenv("CXX", "false")
    assert "the update was compiled, and now runs eagerly: the compiler failed" in train(
        40, compile="'auto'"
    )
    assert len(runs.status("run")["inexact_resumes"]) == 1


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an instruction set")
def test_other_instruction_sets_are_the_reason(monkeypatch):
    train(30, compile=True)
    assert not train(35, compile=True)
    monkeypatch.setenv("CXX", "g++ -mno-avx")
    assert "the C++ compiler and its instruction sets was" in train(40, compile=True)


def test_other_package_version_is_the_reason_for_good(monkeypatch):
    train(30)
    before = gymnasium.__version__
    monkeypatch.setattr(gymnasium, "__version__", "99.0")
    assert train(40) == train(50) == f"gymnasium was {before} and is now 99.0"


def test_other_processor_or_number_of_threads_is_the_reason(monkeypatch):
    train(30)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "OTHER")
    reasons = train(40, num_threads=2)
    assert "the processor was" in reasons and "threads was 1 and is now 2" in reasons


@pytest.mark.parametrize("puts_back", [False, True])
def test_attribute_that_had_changed_is_the_reason_unless_a_callback_puts_it_back(puts_back):
    def change(trainer):
        trainer.algorithm._double_q = False

    train(40, actions={2: change})
    reasons = train(50, actions={"start": change} if puts_back else {})
    assert reasons == "the algorithm's attribute '_double_q' had changed, and was not saved" * (
        not puts_back
    )
