from pathlib import Path

import pytest
import runs

import alf_like
from alf_like.core._gin_file import examples_folder
from alf_like.workflow._play import play


@pytest.mark.parametrize("name", sorted(path.stem for path in examples_folder().glob("*.gin")))
def test_example_trains_and_plays(name):
    run = alf_like.train(name, runs.bindings(num_env_steps=1100, compile=True))
    assert run.root_dir == Path("runs", name)
    assert run.compiled and run.updates > 0
    assert "eagerly" not in runs.log(run.root_dir)
    assert play(run.root_dir, "latest", num_episodes=2, seed=0)["episodes"] == 2


def test_the_algorithm_of_the_docs_learns_cart_pole():
    run = runs.train("run", gin_file="reinforce_cart_pole", num_env_steps=30_000)
    assert play(run.root_dir, "latest", num_episodes=10, seed=0)["mean_return"] > 150


def test_the_docs_show_the_algorithm_as_it_is():
    page = Path(__file__).parents[1] / "docs" / "writing_algorithms.md"
    for name in ("reinforce.py", "reinforce_cart_pole.gin"):
        assert (examples_folder() / name).read_text() in page.read_text()
