"""What this machine can draw on: a window, or for MuJoCo one of OpenGL's back ends."""

import functools
import importlib.util
import os
import subprocess
import sys
from collections.abc import Collection

from alf_like.core.errors import ConfigError

FILM_FLAGS = "--record_file film.gif"
OPENGL_REMEDY = "On Debian or Ubuntu, run: sudo apt install libosmesa6"

_UNSEEN_DRIVERS = ("offscreen", "dummy")
_TRIAL_SECONDS = 60.0
_TRIAL = """import mujoco
context = mujoco.GLContext(8, 8)
context.make_current()
mujoco.MjrContext(mujoco.MjModel.from_xml_string("<mujoco/>"), 50)
"""


def has_display() -> bool:
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))


def opens_window(render_modes: Collection[str]) -> bool:
    """For `--render`. An environment without pictures may print instead, as the games do."""
    return "rgb_array" in render_modes


def no_display() -> ConfigError:
    name = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    cause = f"none opens on the display {name}" if name else "there is no display"
    return ConfigError(
        f"--render needs a window, and {cause}. To film the episodes instead, replace it with "
        f"{FILM_FLAGS}"
    )


def check_window(render_modes: Collection[str], is_mujoco: bool) -> None:
    """Before one is opened, since GLFW and others abort the process if they cannot."""
    if is_mujoco:
        is_possible = has_display() and (sys.platform != "linux" or mujoco_draws_with("glfw"))
    else:  # SDL has drivers that need no display.
        is_possible = has_display() or bool(os.environ.get("SDL_VIDEODRIVER"))
    if opens_window(render_modes) and not is_possible:
        raise no_display()


def check_pygame_is_seen() -> None:
    """When it cannot reach a display, it draws for nobody without a word."""
    display = sys.modules.get("pygame.display")
    is_unseen = display and display.get_init() and display.get_driver() in _UNSEEN_DRIVERS
    if is_unseen and not os.environ.get("SDL_VIDEODRIVER"):
        raise no_display()


def prepare_filming() -> None:
    """Before MuJoCo is imported, which is when it reads `MUJOCO_GL`."""
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    if sys.platform != "linux" or importlib.util.find_spec("mujoco") is None:
        return
    # A back end whose library is missing would break the import itself.
    wanted = [os.environ.pop("MUJOCO_GL", ""), "glfw" * has_display(), "egl", "osmesa"]
    if backend := next(filter(mujoco_draws_with, filter(None, wanted)), None):
        os.environ["MUJOCO_GL"] = backend


def check_mujoco_can_film() -> None:
    if sys.platform == "linux" and "MUJOCO_GL" not in os.environ:
        raise ConfigError(
            f"MuJoCo needs EGL or OSMesa to film, and neither works here. {OPENGL_REMEDY}"
        )


@functools.cache
def mujoco_draws_with(backend: str) -> bool:
    """Tried in another process: a library can be there and lack a driver, or crash."""
    try:
        trial = subprocess.run(
            [sys.executable, "-P", "-c", _TRIAL],
            env=os.environ | {"MUJOCO_GL": backend},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TRIAL_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return False
    return trial.returncode == 0
