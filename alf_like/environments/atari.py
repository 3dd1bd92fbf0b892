"""The usual preprocessing of Atari games."""

import importlib
from typing import Annotated, Any

import gymnasium
from gymnasium.spaces import Discrete

from alf_like.core._configurable import configurable
from alf_like.core.checks import Count, PositiveCount, Range
from alf_like.core.errors import ConfigError
from alf_like.environments._factory import missing_package

_WRAPPERS = "create_environment.gym_env_wrappers"


@configurable(denylist=["env"])
class AtariPreprocessing(gymnasium.wrappers.AtariPreprocessing):
    """Single grey uint8 frames, as in Machado et al. (2018). Rewards stay the game's own.

    An episode is a whole game. Gymnasium's `terminal_on_life_loss` is left out, because it starts
    a new game at each lost life: later lives would never be played, and never be scored.

    Args:
        env: An Atari game that shows its screen and skips no frames itself.
        noop_max: A game starts with 1 to this many frames of no action; 0 for none.
        frame_skip: For how many frames an action is held. The last two are max-pooled.
        screen_size: The height and the width of an observation.
    """

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        noop_max: Count = 30,
        frame_skip: PositiveCount = 4,
        screen_size: Annotated[int, Range(1, 1024)] = 84,
    ) -> None:
        _check_game(env, noop_max)
        try:
            importlib.import_module("cv2")
        except ImportError as error:
            raise missing_package(error, _WRAPPERS) from None
        gymnasium.utils.RecordConstructorArgs.__init__(
            self, noop_max=noop_max, frame_skip=frame_skip, screen_size=screen_size
        )
        super().__init__(env, noop_max, frame_skip, screen_size)
        for screen in self.obs_buffer:  # Or the first checkpoints would hold stray memory.
            screen.fill(0)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation: Any
        observation, reward, terminated, truncated, info = super().step(action)
        if terminated or truncated:
            # Gymnasium repeats the observation before, and a time limit bootstraps from this one.
            self.ale.getScreenGrayscale(self.obs_buffer[0])
            self.obs_buffer[1].fill(0)
            observation = self._get_obs()
        return observation, reward, terminated, truncated, info


def _check_game(env: gymnasium.Env[Any, Any], noop_max: int) -> None:
    game: Any = env.unwrapped
    name = game.spec.id if game.spec else type(game).__name__
    if not hasattr(game, "ale"):
        raise ConfigError(
            f"AtariPreprocessing is for Atari games such as 'ALE/Pong-v5', and {name} is not one. "
            f"Remove it from {_WRAPPERS}.",
            _WRAPPERS,
        )
    if game._frameskip != 1:
        raise ConfigError(
            f"AtariPreprocessing skips frames itself, and {name} has a frameskip of "
            f"{game._frameskip} too. Put 'frameskip': 1 in create_environment.env_kwargs.",
            _WRAPPERS,
        )
    if game._obs_type == "ram" or game.sound_obs:
        key, what = ("sound_obs", "sound") if game.sound_obs else ("obs_type", "RAM")
        raise ConfigError(
            f"AtariPreprocessing gives only the screen, and {name} is set to observe its {what}. "
            f"Remove '{key}' from create_environment.env_kwargs, or remove the wrapper.",
            _WRAPPERS,
        )
    if env.observation_space != game.observation_space:
        raise ConfigError(
            "AtariPreprocessing reads the screen from the emulator, so it would ignore the wrapper "
            f"before it that changes observations. Put it first in {_WRAPPERS}.",
            _WRAPPERS,
        )
    is_discrete = isinstance(env.action_space, Discrete)
    if noop_max and not (is_discrete and game.get_action_meanings()[0] == "NOOP"):
        raise ConfigError(
            f"AtariPreprocessing starts a game with the action 0 for doing nothing, and {name} has "
            "no such action. Set AtariPreprocessing.noop_max = 0.",
            "AtariPreprocessing.noop_max",
        )
