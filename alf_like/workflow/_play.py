"""The work of the `play` command."""

import importlib.util
import statistics
from typing import Any

import gymnasium

from alf_like.core._streams import derive_seed
from alf_like.core.errors import ConfigError
from alf_like.environments import create_environment
from alf_like.trainers._evaluation import Evaluator
from alf_like.trainers.rl_trainer import _evaluation_environment
from alf_like.workflow.policy import _loaded


def play(
    root_dir: str, checkpoint: str | int, num_episodes: int, seed: int, render: bool = False
) -> dict[str, Any]:
    """Run a checkpoint's policy on the run's evaluation environment, and sum up the episodes."""
    with _loaded(root_dir, checkpoint) as loaded:
        agent, config = loaded.agent, loaded.config
        size, mode = (1, "human") if render else (num_episodes, None)
        try:
            environment = _evaluation_environment(
                create_environment, agent.interface, seed, size, render_mode=mode
            )
        except gymnasium.error.DependencyNotInstalled as error:
            if importlib.util.find_spec("pygame"):
                raise ConfigError(str(error)) from None
            raise ConfigError(
                "--render needs the 'render' extra. In alf_like's folder, run: "
                'pip install -c constraints.txt ".[render]"'
            ) from None
        with environment:
            limit = config.max_eval_episode_steps
            evaluator = Evaluator(agent, environment, config.epsilon_greedy, limit)
            episodes, _ = evaluator.episodes(num_episodes, derive_seed(seed, "play"))
    returns = [episode.total_reward for episode in episodes]
    results = {
        "episodes": len(episodes),
        "mean_return": statistics.fmean(returns),
        "std_return": statistics.pstdev(returns),
        "mean_length": statistics.fmean(episode.length for episode in episodes),
        "checkpoint_iteration": loaded.iteration,
    }
    if successes := [e.extras["SuccessRate"] for e in episodes if "SuccessRate" in e.extras]:
        results["success_rate"] = statistics.fmean(successes)
    return results
