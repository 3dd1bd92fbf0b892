"""Makes MiniGrid's observations fit for a network, where no wrapper of the user's has."""

import re
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from minigrid.core.constants import COLOR_TO_IDX, OBJECT_TO_IDX, STATE_TO_IDX
from minigrid.core.mission import MissionSpace
from minigrid.wrappers import DictObservationSpaceWrapper

from alf_like.core.errors import TrainingError

_MOST_WORDS = 64
_OF_BABYAI = "in front behind on your left right next after"
_VOCABULARY = [*DictObservationSpaceWrapper.get_minigrid_words(), *_OF_BABYAI.split()]
_NUMBERS = {word: number for number, word in enumerate(_VOCABULARY, 1)}  # 0 is no word.
_CHOICES = tuple(map(len, (OBJECT_TO_IDX, COLOR_TO_IDX, STATE_TO_IDX)))  # Of a cell's three codes.


def for_a_network(env: Any) -> Any:
    """`env` as a run wraps it. One whose observation has no text stays as it is."""
    space = env.observation_space
    has_text = isinstance(space, spaces.Dict) and isinstance(space.get("mission"), MissionSpace)
    return _WithoutText(env) if has_text else env


class _WithoutText(gymnasium.ObservationWrapper[Any, Any, Any]):
    """The image's codes become categories. So do the mission's words, unless it never changes."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        parts = dict(env.observation_space.spaces)
        mission, image = parts.pop("mission"), parts.get("image")
        self._has_words = type(mission) is not MissionSpace or bool(mission.ordered_placeholders)
        if self._has_words:
            parts["mission"] = spaces.MultiDiscrete([1 + len(_NUMBERS)] * _MOST_WORDS)
        if image is env.unwrapped.observation_space["image"]:
            parts["image"] = spaces.MultiDiscrete(np.broadcast_to(_CHOICES, image.shape), np.uint8)
        self.observation_space = spaces.Dict(parts)

    def observation(self, observation: Any) -> Any:
        parts = dict(observation)
        mission = parts.pop("mission")
        if self._has_words:
            parts["mission"] = _numbered(mission)
        return parts


def _numbered(mission: str) -> np.ndarray:
    words = re.findall(r"\w+|,", mission.lower())
    unknown = [word for word in words if word not in _NUMBERS]
    if unknown or len(words) > _MOST_WORDS:
        problem = f"the unknown word {unknown[0]!r}" if unknown else f"over {_MOST_WORDS} words"
        raise TrainingError(
            f"the mission {mission!r} has {problem}. Encode or drop it in a wrapper "
            "(create_environment.gym_env_wrappers)."
        )
    return np.array([_NUMBERS[word] for word in words] + [0] * (_MOST_WORDS - len(words)))
