"""The work of the `play` command."""

import importlib.util
import statistics
import sys
from typing import Any

import gymnasium

from alf_like.core._streams import derive_seed
from alf_like.core.errors import ConfigError
from alf_like.environments import create_environment
from alf_like.trainers._evaluation import Evaluator
from alf_like.trainers.rl_trainer import _evaluation_environment
from alf_like.workflow._loading import loaded_run
from alf_like.workflow._recording import Recording, writable_new_file


def play(
    root_dir: str,
    checkpoint: str | int,
    num_episodes: int,
    seed: int,
    render: bool = False,
    save_demonstrations: str | None = None,
) -> dict[str, Any]:
    """Run a checkpoint's policy on the run's evaluation environment, and sum up the episodes."""
    path = None if save_demonstrations is None else writable_new_file(save_demonstrations)
    with loaded_run(root_dir, checkpoint) as loaded:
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
            recording = Recording(environment, path) if path else None
            note = recording.note if recording else None
            evaluator = Evaluator(
                agent, environment, config.epsilon_greedy, limit, on_time_step=note
            )
            episodes, _ = evaluator.episodes(num_episodes, derive_seed(seed, "play"))
            saved = recording.save() if recording else None
    returns = [episode.total_reward for episode in episodes]
    results: dict[str, Any] = {
        "episodes": len(episodes),
        "mean_return": statistics.fmean(returns),
        "std_return": statistics.pstdev(returns),
        "mean_length": statistics.fmean(episode.length for episode in episodes),
        "checkpoint_iteration": loaded.iteration,
    }
    if successes := [e.extras["SuccessRate"] for e in episodes if "SuccessRate" in e.extras]:
        results["success_rate"] = statistics.fmean(successes)
    if saved:
        results["demonstrations"] = str(saved)
    if saved != path:
        print(f"{path} appeared while playing, so the episodes are in {saved}.", file=sys.stderr)
    return results
