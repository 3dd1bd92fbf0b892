import csv
import json
import os
import signal
import statistics
import subprocess
from pathlib import Path

import psutil
import pytest
import runs
from hypothesis import given
from hypothesis import strategies as st
from ranks import assert_all_end
from suite import assert_equal_trees

import alf_like
from alf_like import ConfigError
from alf_like.workflow._sweep import seeds
from alf_like.workflow._sweep.space import read_seeds, seeds_text

MODULE = """
import os, time
import gymnasium, numpy as np

made = 0  # A run that shared it with the check, or with another seed, would learn otherwise.

class Strider(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-99, 99, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self):
        global made
        made += 1
        noise = np.random.default_rng(0).normal(size=100_000)
        self.stride = made + hash(noise @ noise) % 1009 / 1009  # It rounds by NumPy's threads.

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-3, 3)
        return np.float32([self.x]), {}

    def step(self, action):
        time.sleep(0.02 * os.path.exists("slowly"))
        self.x += (action - 0.5) * self.stride
        return np.float32([self.x]), -abs(self.x), False, False, {}

gymnasium.register("Strider-v0", Strider, max_episode_steps=5)
"""
GIN = """
create_environment.env_name = 'strider:Strider-v0'
create_environment.num_parallel_environments = 1
TrainerConfig.algorithm_ctor = @ActorCriticAlgorithm
TrainerConfig.unroll_length = 8
TrainerConfig.num_iterations = 40
TrainerConfig.num_checkpoints = 8
TrainerConfig.evaluate = False
TrainerConfig.compile = False
TrainerConfig.random_seed = 77
"""
FILE, ROOT = "--gin_file=walk.gin", Path("runs/walk")


@pytest.fixture(autouse=True)
def with_a_module_of_the_users(in_a_scratch_folder):
    Path("strider.py").write_text(MODULE)
    Path("walk.gin").write_text(GIN)


def weights(root):
    return runs.status(root)["weights_sha256"]


def trained_alone(seed, *flags, **options):
    flags = (FILE, f"--gin_param=TrainerConfig.random_seed={seed}", "--root_dir=alone", *flags)
    assert runs.command("train", *flags, **options).returncode == 0
    return weights("alone")


def test_seeds_that_are_killed_and_added_to_have_the_bits_of_a_run_alone(capsys):
    Path("slowly").touch()
    with runs.started([FILE, "--seeds=1-2", "--max_worker_num=2"]) as process:
        runs.wait_until(lambda: len(list(ROOT.glob("*/checkpoints/ckpt-5"))) == 2)
        others = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        assert_all_end(others)
    assert len(others) == 3 and "walk/seed_2" in runs.call("status")
    Path("slowly").unlink()
    assert "such as runs/walk/seed_1" in runs.call("play", f"--root_dir={ROOT}", code=2)

    result = runs.command("train", f"--root_dir={ROOT}", "--seeds=4")
    assert result.returncode == 0, result.stderr
    assert "Resum" in runs.log(ROOT / "seed_2") and weights(ROOT / "seed_2") == trained_alone(2)
    assert len({weights(folder) for folder in ROOT.glob("seed_*")}) == 4

    _, *rows = csv.reader((ROOT / "results.csv").read_text().splitlines())
    scores = [float(score) for _, score in rows]
    events = runs.events(ROOT / "seed_2/train")["Metrics/AverageReturn"]
    assert scores[2] == pytest.approx(events[-1][1])
    mean, deviation = statistics.mean(scores), statistics.stdev(scores)
    assert f"Mean of 4 seeds: {mean:.4g} (standard deviation {deviation:.4g}," in result.stdout
    best = scores.index(max(scores))
    assert f"Best seed: {best} " in result.stdout
    assert json.loads(runs.call("play", f"--root_dir={ROOT}"))["checkpoint_iteration"] == 40
    assert f"best score, in {ROOT}/seed_{best}." in capsys.readouterr().err
    loaded = (alf_like.load_policy(root).algorithm for root in (ROOT, f"{ROOT}/seed_{best}"))
    assert_equal_trees(*(each.state_dict() for each in loaded))
    runs.call("report", f"--root_dir={ROOT}")
    (group,) = csv.DictReader(Path("report.csv").read_text().splitlines())
    assert group["seeds"] == "4"

    other = "--gin_param=ActorCriticLoss.gamma=0.5"
    assert "would not compare" in runs.call("train", FILE, other, "--seeds=8-9", code=2)
    assert "--seeds 0-3" in runs.call("train", f"--root_dir={ROOT}", code=2)
    Path("search.json").write_text("{}")
    flags = (FILE, "--search_config=search.json", f"--root_dir={ROOT}")
    assert "is of train --seeds" in runs.call("grid_search", *flags, code=2)


@pytest.mark.parametrize(
    ("number", "send"),
    [(signal.SIGTERM, os.kill), pytest.param(signal.SIGINT, os.killpg, marks=pytest.mark.slow)],
)
def test_signals_save_and_stop_the_seeds(number, send):
    Path("slowly").touch()
    endless = "--gin_param=TrainerConfig.num_iterations=1e9"
    flags = [FILE, endless, "--seeds=3", "--max_worker_num=2"]
    begun = [ROOT / "seed_0", ROOT / "seed_1"]
    with runs.started(flags, stdout=subprocess.PIPE, text=True) as process:
        runs.wait_until(lambda: all(map(runs.status, begun)))
        others = psutil.Process(process.pid).children(recursive=True)
        send(process.pid, signal.SIGUSR1)
        runs.wait_until(lambda: all(list(root.glob("checkpoints/ckpt-*")) for root in begun))
        send(process.pid, number)
        assert "seed_2: has not finished" in process.communicate(timeout=60)[0]
        assert_all_end(others)
    assert process.returncode == 128 + number and not (ROOT / "seed_2").exists()
    assert [runs.status(root)["state"] for root in begun] == ["interrupted"] * 2


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 2])
def test_a_compiled_seed_has_the_bits_of_a_run_alone_whatever_the_threads(threads):
    variables = {name: text for name, text in runs._variables().items() if "THREADS" not in name}
    flags = [
        "--gin_param=TrainerConfig.compile=True",
        f"--gin_param=TrainerConfig.num_threads={threads}",
        "--gin_param=ValueNetwork.fc_layer_params=(512, 512)",
    ]
    result = runs.command("train", FILE, "--seeds=3,5", *flags, env=variables)
    assert result.returncode == 0 and runs.status(ROOT / "seed_5")["compiled"], result.stderr
    assert weights(ROOT / "seed_5") == trained_alone(5, *flags, env=variables)


@pytest.mark.parametrize(
    ("setting", "expected"), [("num_threads=1", 8), ("num_threads=3", 2), ("num_threads=9", 1)]
)
def test_the_seeds_fill_the_cores_with_the_threads_that_they_have(setting, expected, monkeypatch):
    monkeypatch.setattr(seeds, "usable_cores", lambda: 8)
    monkeypatch.setattr(seeds.Seeds, "run", lambda self: (str(self._space.max_worker_num), 0))
    printed = runs.call("train", FILE, "--seeds=20", f"--gin_param=TrainerConfig.{setting}")
    assert printed.startswith(f"{expected}\n")


def test_a_check_writes_nothing():
    assert "works with seed 5" in runs.call("train", FILE, "--seeds=5,6", "--check")
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--seeds=2", "--nproc=2"], "use --max_worker_num"),
        (["--max_worker_num=2"], "Add --seeds"),
        (["--seeds=2", "--gin_param=TrainerConfig.random_seed=1"], "both choose the seed"),
        (["--seeds=2", "--gin_param=TrainerConfig.num_iterations=None"], "would never end"),
        (["--seeds=2", "--root_dir=single"], "holds a single run"),
        (["--seeds=2", "--root_dir=grid"], "holds a grid search"),
    ],
)
def test_what_does_not_go_with_seeds_is_refused(flags, message):
    for path in (Path("single/run.json"), Path("grid/sweep.json")):
        path.parent.mkdir()
        path.write_text(json.dumps({"format_version": 1}))
    assert message in runs.call("train", FILE, *flags, code=2)
    assert not Path("runs").exists() and not list(Path().glob("*/seed_*"))


def test_seeds_are_a_count_a_range_or_a_list():
    assert read_seeds("3") == [0, 1, 2] and read_seeds("7-7") == read_seeds("7,") == [7]
    assert read_seeds("100-102, 5,0") == [100, 101, 102, 5, 0]


@pytest.mark.parametrize(
    "text", ["", "0", "-1", "9-3", "1.5", "1,,2", "a", "²", "1-3,2", "12345", f"1,{2**63 + 1}"]
)
def test_bad_seeds_are_refused(text):
    with pytest.raises(ConfigError, match="--seeds"):
        read_seeds(text)


@given(st.sets(st.integers(0, 20), min_size=1))
def test_the_seeds_that_an_error_suggests_are_those_of_the_folder(chosen):
    assert read_seeds(seeds_text(chosen)) == sorted(chosen)
