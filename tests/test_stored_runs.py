"""Run folders of every released format still open and resume. These folders are never remade."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import runs
from suite import on_toy
from toy_supervised import NUMBERED

import alf_like

STORED = Path(__file__).parent / "stored_runs"


def test_version_1_opens_whole_and_goes_on():
    """DQN on CartPole for 40 iterations, with a live change of the rate to 0.002 after 10."""
    shutil.copytree(STORED / "v1", "run")
    policy = alf_like.load_policy("run")
    assert policy.value(np.array([0.01, 0.2, -0.03, 0.1])) == pytest.approx(0.3829478, rel=1e-5)
    assert alf_like.load_policy("run", "best").iteration in (20, 40)
    assert alf_like.train(root_dir="run").iteration == 40

    run = alf_like.train(gin_params="TrainerConfig.num_iterations = 45", root_dir="run")
    assert (run.iteration, run.updates) == (45, 45)
    assert runs.status("run")["exact_resume"] and "WARNING" not in runs.log("run")
    train = runs.events("run/train")
    assert train["lr/q"][-1] == (45, pytest.approx(0.002))
    assert train["replay/size"][-1] == (45, 50)


def test_version_2_opens_whole_and_goes_on():
    """The same without the live change. It was saved with a description of its machine."""
    shutil.copytree(STORED / "v2", "run")
    policy = alf_like.load_policy("run")
    assert policy.value(np.array([0.01, 0.2, -0.03, 0.1])) == pytest.approx(0.2937450, rel=1e-5)
    assert alf_like.load_policy("run", "best").iteration == 20

    run = alf_like.train(gin_params="TrainerConfig.num_iterations = 45", root_dir="run")
    assert (run.iteration, run.updates) == (45, 45)
    for resume in runs.status("run")["inexact_resumes"]:  # Only another machine may be to blame.
        assert all(" and is now " in reason for reason in resume["reasons"])
    assert runs.events("run/train")["replay/size"][-1] == (45, 50)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (on_toy("a2c", "Constant"), "_Variant(kind=True, stepping=(True,), is_quiet=False)"),
        (on_toy("dqn", "Constant"), "_Variant(kind=False, stepping=(True,), is_quiet=False)"),
        (NUMBERED, "(_Variant(kind=(), stepping=(True,), is_quiet=False), PyTreeSpec([Batch("),
    ],
    ids=["unroll", "replay", "samples"],
)
def test_graphs_keep_the_names_that_stored_checkpoints_give_them(text, name):
    """A graph under another name would count twice towards the limit, in a resumed run."""
    runs.train("run", text, num_iterations=2, compile=True)
    graphs = runs.saved("run", "training")["shared"]["learner"]["update"]["graphs"]
    assert {graph[: len(name)] for graph in graphs} == {name}
