"""Importing this registers MinAtar's ids, with its seeding and its pictures put right."""

import numbers
from typing import Any

import gymnasium
import numpy as np
from minatar.gym import BaseEnv, register_envs

from alf_like.core.errors import ConfigError

_CELL_PIXELS = 40


class MinAtar(BaseEnv):  # type: ignore[misc]
    metadata = {"render_modes": ["rgb_array", "array"], "render_fps": 20}

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        gymnasium.Env.reset(self, seed=seed)  # Wrappers draw from the generator that this seeds.
        if seed is not None:
            self.game.last_action = 0  # A sticky action could repeat one from the episode before.
        return super().reset(seed, options)

    def render(self) -> Any:
        frame = super().render()
        if self.render_mode != "rgb_array":
            return frame
        # MinAtar gives floats up to 1, one pixel for each cell.
        return (255 * frame).astype(np.uint8).repeat(_CELL_PIXELS, 0).repeat(_CELL_PIXELS, 1)


def make(render_mode: str | None = None, sticky_action_prob: float = 0.1, **arguments: Any) -> Any:
    if not (isinstance(sticky_action_prob, numbers.Real) and 0 <= sticky_action_prob <= 1):
        raise ConfigError(
            f"MinAtar's 'sticky_action_prob' must be from 0 to 1, not {sticky_action_prob!r}.",
            "create_environment.env_kwargs",
        )
    # MinAtar's own window is Matplotlib's, which shows nothing unless Tk or Qt is installed.
    has_window = render_mode == "human"
    mode = "rgb_array" if has_window else render_mode
    env = MinAtar(render_mode=mode, sticky_action_prob=sticky_action_prob, **arguments)
    return gymnasium.wrappers.HumanRendering(env) if has_window else env


if "MinAtar/Breakout-v1" not in gymnasium.registry:
    register_envs()
for _spec in gymnasium.registry.values():
    if _spec.entry_point == "minatar.gym:BaseEnv":
        _spec.entry_point = f"{__name__}:make"
