"""A PettingZoo game for two players who take turns, in the form that `Game` has."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from alf_like.core.errors import ConfigError, TrainingError
from alf_like.core.specs import action_mask, with_parts
from alf_like.environments._agents.adapter import ENV_NAME, Adapter

_TRIAL_MOVES = 200
_RULE = (
    "A turn-based environment must be a zero-sum game for two players who alternate, with the same "
    "spaces and a Discrete action. Any other needs PettingZoo's parallel API."
)


class Turns(Adapter):
    """`step` plays either side, and gives the mover's reward. Player 0 is whoever moves first."""

    def __init__(self, inner: Any) -> None:
        super().__init__(inner)
        (seen, action), *others = self.spaces_of_agents().values()
        if len(others) != 1:
            raise ConfigError(f"{inner} has {len(others) + 1} players. {_RULE}", ENV_NAME)
        if others[0] != (seen, action) or not isinstance(action, spaces.Discrete):
            both = f"{seen} and {action}, and {' and '.join(map(str, others[0]))}"
            raise ConfigError(f"the players of {inner} have the spaces {both}. {_RULE}", ENV_NAME)
        self.observation_space = spaces.Dict(with_parts(seen, to_play=spaces.Discrete(2)))
        self.action_space = action
        if self.render_mode is None:
            self._try_a_game(action)

    def _try_a_game(self, choices: Any) -> None:
        """Only playing shows whether it keeps the rule."""
        (observation, _), generator = self.reset(seed=0), np.random.default_rng(0)
        for _ in range(_TRIAL_MOVES):
            mask = action_mask(observation)
            move = generator.choice(choices.n if mask is None else np.flatnonzero(mask))
            try:
                observation, _, *ends, _ = self.step(int(choices.start + move))
            except TrainingError as error:
                raise ConfigError(str(error), ENV_NAME) from None
            if any(ends):
                return

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.inner.reset(seed=seed, options=options)
        first = self.inner.agent_selection
        self._players = [first, *(a for a in self.inner.possible_agents if a != first)]
        self._to_play = 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        env, mover = self.inner, self._players[self._to_play]
        env.step(action)
        self._to_play = 1 - self._to_play
        other = self._players[self._to_play]
        terminated, truncated = any(env.terminations.values()), any(env.truncations.values())
        own, others = float(env.rewards[mover]), float(env.rewards[other])
        if not math.isclose(own, -others, rel_tol=1e-6):
            raise TrainingError(f"a move in {env} gave the rewards {own} and {others}. {_RULE}")
        if not (terminated or truncated) and env.agent_selection != other:
            raise TrainingError(f"in {env}, {mover!r} moves twice in a row. {_RULE}")
        return self._observe(), own, terminated, truncated, {}

    def _observe(self) -> dict[str, Any]:
        player = self._players[self._to_play]
        seen = self.with_mask(player, self.inner.observe(player), self.inner.infos)
        return with_parts(seen, to_play=self._to_play)
