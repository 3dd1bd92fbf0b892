"""The examples of the pages on networks, data transformers and regression, as they are written."""

import importlib
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import runs
import torch
from suite import assert_equal_trees

import alf_like
from alf_like.core.time_step import StepType, TimeStep

DOCS = Path(__file__).parents[2] / "docs"
MY_ENVS = """import gymnasium, numpy as np

class MyEnv(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (9, 9, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.integers(256, size=(9, 9, 3), dtype=np.uint8), {}

    def step(self, action):
        return self.reset()[0], float(action), self.np_random.random() < 0.2, False, {}
"""
EXAMPLES = {
    "layer_norm": "extending/network.md",
    "trunk": "extending/network.md",
    "own": "extending/network.md",
    "change": "extending/transformer.md",
    "prices": "guides/supervised.md",
}
_PPO = "unroll_length=8, mini_batch_size=64, num_updates_per_train_iter=1"
QUICKLY = {"layer_norm": "initial_collect_steps=8, mini_batch_size=8"}


def block(page, word):
    blocks = re.findall(r"(?ms)^```\w*\n(.*?)^```", (DOCS / page).read_text())
    (found,) = [code for code in blocks if word in code]
    return found


@pytest.fixture
def run_example(monkeypatch):
    """Imports an example as a module, with the given settings in place of its budget and folder."""
    Path("my_envs.py").write_text(MY_ENVS)
    monkeypatch.syspath_prepend(".")

    def run(name, root, iterations, compiles=False):
        code = block(EXAMPLES[name], f'"runs/{name}"').replace(f"runs/{name}", root)
        settings = f"num_iterations={iterations}, compile={compiles}, random_seed=0, evaluate=False"
        code = code.replace("num_iterations=20", settings)
        code = code.replace("num_env_steps=10_000", f"{settings}, {QUICKLY.get(name, _PPO)}")
        Path(f"page_{name}.py").write_text(code)
        monkeypatch.setattr(sys, "dont_write_bytecode", True)
        sys.modules.pop(f"page_{name}", None)
        importlib.invalidate_caches()
        return importlib.import_module(f"page_{name}")

    return run


@pytest.mark.parametrize("name", ["layer_norm", "trunk", "prices"])
def test_an_example_has_at_most_15_lines(name):
    assert len(list(filter(None, block(EXAMPLES[name], f'"runs/{name}"').splitlines()))) <= 15


@pytest.mark.parametrize(
    ("name", "part"), [("layer_norm", "LayerNorm"), ("trunk", "Flatten"), ("own", "PositiveValue")]
)
def test_a_network_trains_and_loads(name, part, run_example):
    assert run_example(name, "run", 2).run.updates > 0
    assert part in {type(m).__name__ for m in alf_like.load_policy("run").algorithm.modules()}


def test_the_transformer_trains_and_gives_changes_within_an_episode(run_example):
    page = run_example("change", "run", 1)
    assert page.run.updates > 0
    kinds = torch.tensor([[StepType.MID], [StepType.LAST], [StepType.FIRST]])
    steps = TimeStep(kinds, (), (), torch.tensor([1.0, 4.0, 9.0]).view(3, 1, 1), (), (), {})
    seen = page.WithChange(alf_like.TensorSpec((1,)))(steps)
    assert seen.observation.tolist() == [[[4, 3]], [[9, 0]]]


def test_the_regressor_gives_the_price_that_the_page_says(run_example, capsys):
    run_example("prices", "run", 20)
    printed = capsys.readouterr().out.splitlines()[-1]
    assert np.float32(printed.strip("[]")) == pytest.approx(320_000, rel=0.03)


def test_the_gin_lines_reach_only_the_critics():
    Path("page.gin").write_text(block("extending/network.md", "include "))
    actor, critics = runs.check(["page.gin"], runs.bindings(), "run").split("(critics)")
    assert "LayerNorm" not in actor and "LayerNorm" in critics and "Dropout" in critics


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_compiles_resumes_and_exports(name, run_example):
    run_example(name, "eager", 4)
    assert run_example(name, "unbroken", 4, True).run.compiled
    assert "eagerly" not in runs.log("unbroken")
    assert_equal_trees(runs.saved("unbroken"), runs.saved("eager"), rtol=1e-4, atol=1e-4)
    for iterations in (2, 4):
        run_example(name, "resumed", iterations, True)
    assert runs.status("resumed")["exact_resume"]
    assert_equal_trees(runs.saved("resumed"), runs.saved("unbroken"))
    assert "[batch" in alf_like.export_run("resumed", "policy.pt2")


@pytest.mark.slow
def test_a_script_exports_the_trunk_that_it_defines():
    Path("my_envs.py").write_text(MY_ENVS)
    code = block(EXAMPLES["trunk"], '"runs/trunk"').replace("10_000", "1000")
    script = {"__name__": "__main__"}
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(".")
        exec(code, script)
    script["run"].export("policy.pt2")
    images = np.random.default_rng(0).integers(256, size=(8, 9, 9, 3), dtype=np.uint8)
    (actions,) = torch.export.load("policy.pt2").module()(torch.tensor(images))
    assert actions.tolist() == list(map(script["run"].policy().act, images))
