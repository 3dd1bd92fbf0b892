"""Tensor environments that follow the same equations as a Gymnasium environment."""

import importlib
from typing import Any

from alf_like.environments.tensor import TensorEnvironment

_CONTROL, _OURS = "gymnasium.envs.classic_control", "alf_like.environments._tasks"
# By the entry point of the original. The modules load torch.
TWINS = {
    f"{_CONTROL}.cartpole:CartPoleEnv": "classic_control:CartPole",
    f"{_CONTROL}.pendulum:PendulumEnv": "classic_control:Pendulum",
    f"{_CONTROL}.mountain_car:MountainCarEnv": "classic_control:MountainCar",
    f"{_CONTROL}.continuous_mountain_car:Continuous_MountainCarEnv": (
        "classic_control:ContinuousMountainCar"
    ),
    f"{_CONTROL}.acrobot:AcrobotEnv": "classic_control:Acrobot",
    f"{_OURS}.masked_cart_pole:MaskedCartPole": "classic_control:MaskedCartPole",
    f"{_OURS}.deep_chain:DeepChain": "tasks:DeepChain",
    f"{_OURS}.bit_flipping:BitFlipping": "tasks:BitFlipping",
    f"{_OURS}.line_games:TicTacToe": "tasks:TicTacToe",
    f"{_OURS}.line_games:ConnectFour": "tasks:ConnectFour",
}


class Twin(TensorEnvironment):
    """It has the spaces and the time limit of `original`, and its `constants` by the same names."""

    constants = ""

    def __init__(self, original: Any) -> None:
        self.observation_space = original.observation_space
        self.action_space = original.action_space
        self.max_episode_steps = original.spec.max_episode_steps
        self.metadata = {"render_modes": original.metadata.get("render_modes", [])}
        for name in self.constants.split():
            setattr(self, name, getattr(original.unwrapped, name))


def twin_of(entry_point: str, original: Any) -> Twin:
    module, _, name = TWINS[entry_point].partition(":")
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)(original)
