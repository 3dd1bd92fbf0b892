from pathlib import Path

import numpy as np
import pytest
import recorded
import runs
from PIL import Image
from toy_images import write_folder

import alf_like
from alf_like._config.reader import examples_folder
from alf_like.data import save_demonstrations
from alf_like.workflow._play.play import play

TEXTS = {path.stem: path.read_text() for path in sorted(examples_folder().glob("*.gin"))}
GRAPHS = [name for name in TEXTS if name.startswith(("graph_sac", "feature_extractor"))]
SUPERVISED = [name for name, text in TEXTS.items() if "data_ctor" in text and name not in GRAPHS]
OFFLINE = [name for name, text in TEXTS.items() if "offline_data" in text]
_FEW_STEPS = """TrainerConfig.num_env_steps = 60
    TrainerConfig.initial_collect_steps = 40
    TrainerConfig.replay_buffer_length = 100"""
SHORTER = dict.fromkeys(("rainbow_atari", "dqn_pong", "efficient_mujoco"), _FEW_STEPS) | {
    "droq_pendulum": "TrainerConfig.num_env_steps = 502",
    "crossq_pendulum": _FEW_STEPS,
    "tqc_pendulum": _FEW_STEPS,
}


# The supervised suite builds an encoder for the text example.
@pytest.mark.parametrize("name", [name for name in SUPERVISED if name != "text_classifier"])
def test_supervised_example_trains_and_predicts(name):
    inputs, text = np.zeros((2, 3) if "regression" in name else (2, 1, 8, 8), np.float32), ""
    if name == "image_classifier":
        inputs, text = (
            [Path("in", "ab"[n % 2], f"{n}.png") for n in range(12)],
            "image_folder.root = 'in'",
        )
        for number, path in enumerate(inputs):
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (12 + number, 12), (20 * number, 0, 0)).save(path)
        runs.check([name], runs.bindings(text), None)
    run = alf_like.train(name, runs.bindings(text, num_iterations=1, evaluate=True, compile=True))
    assert run.compiled and "eagerly" not in runs.log(run.root_dir)
    assert np.isfinite(run.eval["eval/test_loss"])
    assert len(alf_like.load_model(run.root_dir).predict(inputs)) == len(inputs)


OTHERS = [name for name in TEXTS if name not in SUPERVISED + GRAPHS + OFFLINE]


@pytest.mark.parametrize("compiles", runs.slow_unless([False, True], lambda compiles: not compiles))
@pytest.mark.parametrize("name", runs.slow_unless(OTHERS, lambda name: "ray_" not in name))
def test_example_trains_and_plays(name, compiles):
    text = f"TrainerConfig.num_env_steps = 1040\n{SHORTER.get(name, '')}"
    run = alf_like.train(name, runs.bindings(text, compile=compiles, max_eval_episode_steps=20))
    assert run.root_dir == Path("runs", name)
    assert run.compiled == compiles and run.updates > 0
    assert "eagerly" not in runs.log(run.root_dir)
    assert play(run.root_dir, "latest", num_episodes=2, seed=0)["episodes"] == 2


@pytest.mark.parametrize("name", OFFLINE)
@pytest.mark.parametrize("compiles", runs.slow_unless([False, True], lambda compiles: not compiles))
def test_offline_example_trains_and_plays(name, compiles):
    save_demonstrations("forks.npz", recorded.continuous_forks())
    text = """TrainerConfig.offline_data = 'forks.npz'
        create_environment.env_name = 'Fork-v0'
        create_environment.env_kwargs = {'continuous': True}"""
    run = alf_like.train(name, runs.bindings(text, num_iterations=4, compile=compiles))
    assert (run.compiled, run.updates, run.env_steps) == (compiles, 4, 0)
    assert "eagerly" not in runs.log(run.root_dir)
    assert play(run.root_dir, "latest", num_episodes=2, seed=0)["episodes"] == 2


@pytest.mark.parametrize("name", ["graph_sac_discs", "graph_sac_folder"])
def test_segmentation_example_trains_plays_and_predicts(name):
    write_folder("in")
    source = "discs.num_images = 9" if "discs" in name else "segmentation_folder.root = 'in'"
    text = f"""{source}
        image_tiles.size = 16
        image_tiles.num_tiles = 9
        warm_start/Phase.num_epochs = 1"""
    settings = {"initial_collect_steps": 10, "num_env_steps": 20, "num_eval_episodes": 1}
    runs.check([name], runs.bindings(text), None)
    run = alf_like.train(name, runs.bindings(text, evaluate=True, **settings))
    assert 0 <= run.eval["Metrics/rand_error"] <= 1 and "WARNING" not in runs.log(run.root_dir)
    assert play(run.root_dir, "latest", num_episodes=2, seed=0)["mean_length"] == 3
    assert alf_like.load_model(run.root_dir).predict("in/images/1.png")[0].shape == (16, 20)


def test_extractor_example_starts_a_graph_sac_run_as_the_docs_say():
    write_folder("in")
    text = "segmentation_folder.root = 'in'\nimage_tiles.size = 16\nimage_tiles.num_tiles = 9\n"
    alf_like.train("feature_extractor_folder", runs.bindings(text, num_iterations=1))
    page = (Path(__file__).parents[1] / "docs" / "guides" / "segmentation.md").read_text()
    (lines,) = (block for block in page.split("```") if "@InitialWeights()" in block)
    runs.train("run", text + lines, "graph_sac_folder", num_iterations=1, initial_collect_steps=9)
    assert "Took" in runs.log("run") and runs.status("run")["samples"] == 0


@pytest.mark.slow
def test_the_algorithm_of_the_docs_learns_cart_pole():
    run = runs.train("run", gin_file="reinforce_cart_pole", num_env_steps=30_000)
    assert play(run.root_dir, "latest", num_episodes=10, seed=0)["mean_return"] > 150


def test_the_docs_show_the_algorithm_as_it_is():
    page = Path(__file__).parents[1] / "docs" / "extending" / "algorithm.md"
    for name in ("reinforce.py", "reinforce_cart_pole.gin"):
        assert (examples_folder() / name).read_text() in page.read_text()
