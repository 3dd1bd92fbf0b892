import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import runs

from alf_like.bin import __main__ as commands


def alf_like_command(*arguments):
    """Run `alf-like`, and return also the modules that it imported."""
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "alf_like.bin", *arguments],
        capture_output=True,
        text=True,
        timeout=120,
    )
    return result, {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ([], 0, ["usage: alf-like COMMAND", "train", "play"]),
        (["train", "--help"], 0, ["--gin_file", "--gin_param", "--root_dir"]),
        (["play", "-h"], 0, ["--checkpoint_step", "--num_episodes", "--random_seed", "--render"]),
        (["trian"], 2, ["Error: unknown command 'trian'. Did you mean 'train'?"]),
        (["train", "--gin_fiel=x"], 2, ["unknown flag --gin_fiel. Did you mean '--gin_file'?"]),
        (["train", "ppo_cart_pole"], 2, ["unexpected argument 'ppo_cart_pole'"]),
        (["train", "--root_dir"], 2, ["Missing value for flag --root_dir"]),
    ],
)
def test_help_and_bad_flags_are_answered_without_loading_torch(arguments, code, words):
    result, modules = alf_like_command(*arguments)
    assert result.returncode == code and "Traceback" not in result.stderr
    assert all(word in (result.stderr if code else result.stdout) for word in words)
    assert "alf_like.core.errors" in modules and "torch" not in modules
    assert os.listdir() == []


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("play") / "run"
    text = "create_environment.env_name = 'CartPole-v1'"
    watched = {"num_checkpoints": 2, "evaluate": True, "eval_interval": 2}
    runs.train(root, text, algorithm_ctor="@ActorCriticAlgorithm", num_iterations=4, **watched)
    return root


@pytest.fixture
def play(capsys, monkeypatch):
    """Runs `alf-like play` here. Returns the JSON, or the message of a refusal."""

    def run(*flags, code=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["alf-like", "play", *map(str, flags)])
        with pytest.raises(SystemExit) as exit_:
            commands.main()
        output, errors = capsys.readouterr()
        assert exit_.value.code == code, errors
        if code:
            assert output == "" and len(errors.splitlines()) == 1
        return errors if code else json.loads(output.splitlines()[-1])

    return run


def test_status_answers_without_loading_torch(trained):
    result, modules = alf_like_command("status", "--root_dir", trained)
    assert result.returncode == 0 and "finished" in result.stdout
    assert "alf_like.workflow._status" in modules and "torch" not in modules


def test_play_ends_with_json_that_the_seed_decides_and_leaves_the_run_alone(trained, play):
    before = {path: path.stat().st_mtime_ns for path in trained.rglob("*")}
    result = runs.command("play", "--root_dir", trained, "--num_episodes=13")
    assert result.returncode == 0
    results = json.loads(result.stdout.splitlines()[-1])
    assert results["episodes"] == 13 and results["std_return"] > 0
    assert results["mean_return"] == results["mean_length"] > 5
    assert play("--root_dir", trained, "--num_episodes=13") == results
    assert play("--root_dir", trained, "--num_episodes=13", "--random_seed=1") != results
    assert {path: path.stat().st_mtime_ns for path in trained.rglob("*")} == before


def test_play_takes_the_latest_the_best_or_a_numbered_checkpoint(trained, play):
    best = runs.status(trained)["best"]["iteration"]
    for step, iteration in (("latest", 4), ("2", 2), ("best", best)):
        results = play("--root_dir", trained, "--checkpoint_step", step, "--num_episodes=1")
        assert results["checkpoint_iteration"] == iteration


def test_play_uses_the_evaluation_environment_and_reports_success(play):
    text = """
        create_environment.env_name = 'odd_envs:Scripted-v0'
        WON = [{'is_success': True}]
        eval/create_environment.env_kwargs = {'length': 1, 'reward': 5, 'infos': %WON}
    """
    runs.train("run", text, algorithm_ctor="@ActorCriticAlgorithm", num_iterations=1, evaluate=True)
    results = play("--root_dir=run")
    wanted = {"episodes": 10, "mean_return": 5, "std_return": 0, "mean_length": 1}
    assert results == wanted | {"success_rate": 1, "checkpoint_iteration": 1}


def test_play_renders_each_step(trained, play, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    modes = []
    render = "gymnasium.envs.classic_control.CartPoleEnv.render"
    monkeypatch.setattr(render, lambda env: modes.append(env.render_mode))
    results = play("--root_dir", trained, "--num_episodes=2", "--render")
    assert set(modes) == {"human"} and len(modes) > 2 * results["mean_length"]


def test_rendering_without_its_extra_says_how_to_install_it(trained, play, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setitem(sys.modules, "pygame", None)
    assert '".[render]"' in play("--root_dir", trained, "--render", code=2)


@pytest.mark.filterwarnings("ignore:.*render_mode")
def test_rendering_an_environment_that_cannot_is_refused(play):
    text = "create_environment.env_name = 'odd_envs:Counting-v0'"
    runs.train("run", text, algorithm_ctor="@ActorCriticAlgorithm", num_iterations=1)
    assert "Counting-v0 cannot render" in play("--root_dir=run", "--render", code=2)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--checkpoint_step=3", "no checkpoint '3'. Choose 'latest', 'best' or one of: 2, 4."),
        ("--checkpoint_step=newest", "no checkpoint 'newest'"),
        ("--num_episodes=0", "--num_episodes=0"),
        ("--num_episodes=many", "--num_episodes=many"),
        ("--random_seed=-1", "--random_seed=-1"),
        ("--num_episode=3", "Did you mean '--num_episodes'?"),
        ("--root_dir=", "give the --root_dir"),
        ("--root_dir=nowhere", "nowhere holds no checkpoint"),
        ("--flagfile=nowhere", "nowhere"),
    ],
)
def test_play_refuses_bad_flags_with_one_line(trained, play, flag, message):
    assert message in play("--root_dir", trained, flag, code=2)
    assert not Path("nowhere").exists()
