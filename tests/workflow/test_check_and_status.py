import json
from pathlib import Path

import pytest
import runs
from suite import on_classic_control

import alf_like
from alf_like import ConfigError
from alf_like._config.reader import examples_folder


def test_check_describes_the_run_and_writes_nothing():
    result = runs.command("train", "--gin_file=dqn_cart_pole", "--check")
    assert result.returncode == 0, result.stderr
    assert "Linear(in_features=128, out_features=2" in result.stdout
    assert "17,410 trainable parameters" in result.stdout  # 5 * 128 + 129 * 128 + 129 * 2
    assert "5.6 MB of memory: 100,000 steps x 1 environments x 56 bytes" in result.stdout
    assert not list(Path().iterdir())


EXAMPLES = {path.stem for path in examples_folder().glob("*.gin")}
# These are checked by the tests that train them.
NEED_DATA = {"image_classifier", "text_classifier", "graph_sac_folder", "feature_extractor_folder"}


ONE_OF_A_KIND = {"ac_cart_pole", "ppo_cart_pole", "r2d3_deep_chain", "muzero_nim", "vat_digits"}


@pytest.mark.parametrize(
    "name", runs.slow_unless(sorted(EXAMPLES - NEED_DATA), ONE_OF_A_KIND.__contains__)
)
def test_check_reaches_the_update(name, monkeypatch):
    def fail(*_):
        raise ZeroDivisionError

    for rule in ("Adam", "AdamW", "RAdam", "SGD"):
        monkeypatch.setattr(getattr(alf_like.optimizers, rule), "step", fail)
    with pytest.raises(ZeroDivisionError):
        without_ray = ["TrainerConfig.num_actors = 0"] * name.startswith("ray_")
        runs.check([name], ["TrainerConfig.compile = False", *without_ray], None)
    assert {path.name for path in Path().iterdir()} <= {"MUJOCO_LOG.TXT"}  # MuJoCo's own warnings.


def test_check_finds_what_train_would_refuse():
    with pytest.raises(ConfigError, match="scope 'critc'"):
        runs.check(["sac_pendulum"], ["critc/Adam.lr = 1"], None)
    runs.train("run", on_classic_control("a2c"), num_iterations=1)
    with pytest.raises(ConfigError, match="another experiment"):
        runs.check(["sac_pendulum"], [], "run")


def test_status_lists_the_runs_under_a_folder():
    text = on_classic_control("a2c")
    run = runs.train(
        "all/done", text, num_iterations=4, num_checkpoints=2, evaluate=True, eval_interval=4
    )
    status = runs.status("all/done")
    for name, changes in {
        "deep/dead": {"state": "running", "pid": 2**22 + 1, "iteration": 1},
        "failed": {"state": "failed", "error": "the loss is nan\nmore"},
    }.items():
        Path("all", name).mkdir(parents=True)
        Path("all", name, "status.json").write_text(json.dumps(status | changes))
    header, dead, done, failed, _, note = runs.call("status", "--root_dir=all").splitlines()
    score = f"{run.eval['Metrics/AverageReturn']:.1f}"
    assert header.split()[:3] == ["run", "state", "progress"]
    assert dead.split()[:3] == ["deep/dead", "killed", "25%"]
    assert done.split() == [
        "done",
        "finished",
        "100%",
        "4",
        str(run.env_steps),
        score,
        score,
        "2,",
        "newest",
        "at",
        "4",
    ]
    assert failed.split()[1] == "failed" and note == "failed: the loss is nan"
    assert "no run in or under" in runs.call("status", "--root_dir=elsewhere", code=2)
