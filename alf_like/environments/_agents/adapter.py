"""What the Gymnasium forms of PettingZoo's environments share."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space, spaces

from alf_like.core.errors import ConfigError, TrainingError
from alf_like.core.nest import flatten
from alf_like.core.specs import with_parts
from alf_like.environments._spaces import Interface

ENV_NAME = "create_environment.env_name"


class Adapter(gymnasium.Env[Any, Any]):
    """It draws and closes `inner`, and passes attributes on to the environment within that."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner
        self._bare = inner.unwrapped  # Saving looks only a few objects deep, and wrappers are many.
        self.metadata = getattr(inner, "metadata", {})
        self.render_mode = getattr(inner, "render_mode", None)
        self._mask_sizes: dict[Any, int] = {}  # Of those in `info`. With 0, none is expected.

    def spaces_of_agents(self) -> dict[Any, tuple[Space[Any], Space[Any]]]:
        """Each one's two spaces. An `action_mask` in its `info` becomes part of its observation."""
        env, found = self.inner, {}
        if not hasattr(env, "possible_agents"):
            raise ConfigError(
                f"{env} has no `possible_agents`, and a run has to know every agent when it "
                "starts. List all that may ever join there.",
                ENV_NAME,
            )
        result = env.reset(seed=0)
        if not hasattr(env, "agent_iter") and not (isinstance(result, tuple) and len(result) == 2):
            raise ConfigError(f"{env}.reset must return (observations, infos).", ENV_NAME)
        infos = result[1] if result else env.infos
        are_in_info = any("action_mask" in infos.get(agent, ()) for agent in env.agents)
        for agent in env.possible_agents:
            seen, action = env.observation_space(agent), env.action_space(agent)
            has_mask = isinstance(seen, spaces.Dict) and "action_mask" in seen.spaces
            if not has_mask and (size := _num_choices(action)):
                self._mask_sizes[agent] = size * are_in_info
                if are_in_info:
                    mask = spaces.Box(0, 1, (size,), np.int8)
                    seen = spaces.Dict(with_parts(seen, action_mask=mask))
            found[agent] = seen, action
        return found

    def with_mask(self, agent: Any, observation: Any, infos: Any) -> Any:
        """Gymnasium's nests of masks are laid end to end."""
        size, mask = self._mask_sizes.get(agent), (infos.get(agent) or {}).get("action_mask")
        if size == 0 and mask is not None:
            raise TrainingError(
                f"{agent!r} has an 'action_mask' in its info, but no agent had one after `reset`. "
                "Give one there too, or put it into the observation."
            )
        if not size:
            return observation
        parts = [np.ones(size, np.int8)] if mask is None else flatten(mask)
        return with_parts(observation, action_mask=np.concatenate(list(map(np.ravel, parts))))

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        if is_set := force or hasattr(self._bare, name):
            setattr(self._bare, name, value)
        return is_set

    def render(self) -> Any:
        return self.inner.render()

    def close(self) -> None:
        self.inner.close()


def _num_choices(action: Space[Any]) -> int:
    specs = flatten(Interface.of_spaces(spaces.Discrete(1), action, (), (), None).action_spec)
    return sum(sum(spec.num_categories) for spec in specs if spec.is_discrete)
