"""The manual's short Python scripts, as a user runs them: in processes of their own."""

import re
import signal
from pathlib import Path

import pytest
import runs

import alf_like
from alf_like.workflow._report.comparison import compare
from alf_like.workflow._report.runs import read_runs

DOCS = Path(__file__).parents[1] / "docs"
# The page, a word of the script, and the iteration after which it is killed.
SCRIPTS = {
    "trunk": ("extending/network.md", "def trunk", 5),
    "layer norm": ("extending/network.md", "runs/layer_norm", 3000),
    "muon": ("extending/optimizer.md", "runs/muon", 20),
    "sampler": ("extending/sampler.md", "class Recent", 350),
    "regression": ("guides/supervised.md", "runs/prices", 9),
}
MY_ENVS = '''
import gymnasium
import numpy as np

class MyEnv(gymnasium.Env):
    """Name the half of the picture that is lit."""
    observation_space = gymnasium.spaces.Box(0, 255, (8, 8, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.show(), {}

    def show(self):
        self.half = int(self.np_random.integers(2))
        picture = self.np_random.integers(0, 100, (8, 8, 3), np.uint8)
        picture[4 * self.half : 4 * self.half + 4] += 100
        return picture

    def step(self, action):
        self.steps += 1
        reward = float(action == self.half)
        return self.show(), reward, self.steps == 7, False, {}
'''
# It gives the script a folder, a seed and a sudden death.
RUNNER = """
import os, runpy, sys
import alf_like

def die(trainer):
    if trainer.progress.iteration == int(sys.argv[2]):
        os.kill(os.getpid(), 9)

train, more = alf_like.train, {"root_dir": sys.argv[1], "random_seed": 100, "callbacks": [die]}
alf_like.train = lambda **arguments: train(**arguments | more)
runpy.run_path("script.py", run_name="__main__")
"""


def script(name):
    page, word, _ = SCRIPTS[name]
    blocks = re.findall(r"(?ms)^```python\n(.*?)^```", (DOCS / page).read_text())
    return next(block for block in blocks if word in block)


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_is_short_and_has_no_gin_and_no_private_name(name):
    assert len([line for line in script(name).splitlines() if line]) <= 15
    assert not re.search(r"\bgin|\W_\w", script(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_killed_script_ends_with_the_unbroken_weights(name):
    Path("script.py").write_text(script(name))
    Path("my_envs.py").write_text(MY_ENVS)
    assert runs.python("-c", RUNNER, "broken", SCRIPTS[name][2]).returncode == -signal.SIGKILL
    for root in ("broken", "whole"):
        result = runs.python("-c", RUNNER, root, -1)
        assert result.returncode == 0, result.stderr
    broken, whole = runs.status("broken"), runs.status("whole")
    assert "Resum" in runs.log("broken") and broken["exact_resume"]
    assert broken["weights_sha256"] == whole["weights_sha256"]
    print(name, {key: whole[key] for key in ("compiled", "eval", "weights_sha256")})


@pytest.mark.slow
def test_ten_seeds_of_two_settings_make_two_groups_and_each_loads_elsewhere():
    Path("my_envs.py").write_text(MY_ENVS)
    trained = runs.python(
        "-c",
        """if True:
        import functools, alf_like, my_envs
        for lr in (1e-5, 1e-3):
            optimizer = alf_like.optimizers.Adam(lr=lr)
            ppo = functools.partial(alf_like.algorithms.PPOAlgorithm, optimizer=optimizer)
            for seed in range(100, 110):
                alf_like.train(algorithm=ppo, env=my_envs.MyEnv, num_env_steps=1000,
                               random_seed=seed, root_dir=f"runs/{lr}/{seed}")""",
    )
    assert trained.returncode == 0, trained.stderr
    (comparison,) = compare(read_runs(["runs"])[0])
    assert {group.label(99): len(group.counted) for group in comparison.groups} == {
        "optimizer = @Adam(lr=0.001)": 10,
        "optimizer = @Adam(lr=1e-05)": 10,
    }
    for folder in Path("runs").glob("*/*"):
        assert alf_like.load_policy(folder).iteration == runs.status(folder)["iteration"]
