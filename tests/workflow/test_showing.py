"""What `play` does on a machine that cannot draw, and what `train` suggests."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import runs
from PIL import Image
from suite import on_classic_control, on_toy

from alf_like.algorithms.base import Algorithm
from alf_like.bin._closing import print_closing
from alf_like.workflow._play import screen

CART_POLE = on_classic_control("a2c")
MUJOCO = f"{CART_POLE}\ncreate_environment.env_name = 'InvertedPendulum-v5'"


@pytest.fixture(autouse=True)
def without_a_display():
    if "pygame.display" in sys.modules:  # An earlier test may have left one open.
        sys.modules["pygame.display"].quit()
    with mock.patch.dict(os.environ):
        for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER", "MUJOCO_GL"):
            os.environ.pop(name, None)
        yield


def play(*flags, code=0):
    return runs.call("play", "--root_dir=run", "--num_episodes=1", *flags, code=code)


@pytest.mark.parametrize(
    "text",
    [CART_POLE, MUJOCO, f"{CART_POLE}\ncreate_environment.backend = 'native'"],
    ids=["pygame", "mujoco", "vector"],
)
def test_a_window_is_refused_with_the_flag_for_a_film(text):
    runs.train("run", text, num_iterations=1)
    message = play("--render", code=2)
    assert "there is no display" in message and "--record_file film.gif" in message


def test_a_game_prints_its_positions_all_the_same():
    runs.train("run", "", "muzero_tic_tac_toe", num_iterations=1, initial_collect_steps=0)
    assert "X" in play("--render")


@pytest.mark.parametrize(
    ("text", "display", "flags"),
    [
        (CART_POLE, ":0", " --render"),
        (CART_POLE, "", " --record_file film.gif"),
        pytest.param(
            f"{CART_POLE}\ncreate_environment.num_workers = 1",
            "",
            " --record_file film.gif",
            marks=pytest.mark.slow,
        ),
        (on_toy("a2c", "Constant"), ":0", ""),
    ],
    ids=["window", "film", "workers", "cannot render"],
)
def test_train_suggests_what_can_be_shown(text, display, flags, capsys):
    run = runs.train("run", text, num_iterations=1)
    os.environ["DISPLAY"] = display  # Only the name is read.
    print_closing(run, Algorithm)
    assert f"play --root_dir run{flags}\n" in capsys.readouterr().out


def test_filming_mujoco_without_opengl_names_the_package(monkeypatch):
    runs.train("run", MUJOCO, num_iterations=1)
    monkeypatch.setattr(screen, "mujoco_draws_with", lambda backend: False)
    assert "apt install libosmesa6" in play("--record_file=film.gif", code=2)
    assert not Path("film.gif").exists()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["egl", "osmesa"])
def test_mujoco_is_filmed_with_the_back_end_that_works(backend):
    if not screen.mujoco_draws_with(backend):
        pytest.skip(f"needs {backend}")
    if backend == "osmesa":  # EGL is then without a driver.
        os.environ.update(__EGL_VENDOR_LIBRARY_FILENAMES="none", MUJOCO_GL="egl")
    runs.train("run", MUJOCO, num_iterations=1)
    result = runs.command("play", "--root_dir=run", "--record_file=film.gif")
    assert result.returncode == 0, result.stderr
    with Image.open("film.gif") as film:
        assert film.n_frames == json.loads(result.stdout)["mean_length"] + 1
        assert np.asarray(film.convert("RGB")).std() > 5
