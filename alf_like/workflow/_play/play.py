"""Plays a checkpoint's policy, and shows, films or records the episodes."""

import contextlib
import functools
import importlib.util
import statistics
import sys
from collections.abc import Callable
from typing import Any

import gymnasium

from alf_like._capture.step import mode_for_loaded
from alf_like._runtime.collector import episode_metrics
from alf_like.core._configurable import using_defaults
from alf_like.core._streams import derive_seed
from alf_like.core.errors import ConfigError, _missing_extra
from alf_like.core.specs import is_game
from alf_like.environments import create_environment, opponents
from alf_like.environments._spaces import group_return
from alf_like.environments.batched import BatchedEnvironment, _Episode
from alf_like.trainers._evaluation.episodes import Evaluator, evaluation_environment
from alf_like.trainers._evaluation.match import GAME_TAGS, match_for
from alf_like.workflow._loading import loaded_run
from alf_like.workflow._play import screen
from alf_like.workflow._play.person import Left, Person
from alf_like.workflow._play.recording import Recording, writable_new_file
from alf_like.workflow._play.video import filming, video_path

_OPPONENTS: dict[str, Any] = {
    "human": Person,
    "random": opponents.RandomOpponent,
    "win_or_block": opponents.WinOrBlockOpponent,
    "perfect": opponents.PerfectOpponent,
}
_USUAL_RATE = 30
_POLICY_SIDES = {"first": (1,), "second": (0,), "both": (0, 1)}


def _frame_rate(environment: BatchedEnvironment) -> float:
    return getattr(environment._unwrapped(0), "metadata", {}).get("render_fps") or _USUAL_RATE


def _frame(environment: BatchedEnvironment) -> Any:
    try:
        return environment._render()
    except NotImplementedError:
        return None
    except Exception as error:
        raise ConfigError(
            f"the environment cannot draw a frame ({type(error).__name__}: {error}). Gymnasium's "
            "classic tasks need the 'render' extra, and MuJoCo needs EGL or OSMesa. "
            + screen.OPENGL_REMEDY
        ) from None


def _drawing(build: Callable[..., BatchedEnvironment], is_filmed: bool) -> BatchedEnvironment:
    """The environment for a window or a film. One that draws nothing says first what it needs."""
    with build(num_workers=0) as plain:
        modes, is_mujoco = plain._render_modes(), hasattr(plain._unwrapped(0), "mujoco_renderer")
    if not is_filmed:
        screen.check_window(modes, is_mujoco)
    elif modes and "rgb_array" not in modes:
        raise ConfigError(
            f"--record_file needs the render_mode 'rgb_array', and there is only {modes}."
        )
    elif is_mujoco:
        screen.check_mujoco_can_film()
    with contextlib.ExitStack() as if_refused:
        try:
            environment = build(num_workers=0, render_mode="rgb_array" if is_filmed else "human")
        except gymnasium.error.DependencyNotInstalled as error:
            if importlib.util.find_spec("pygame"):
                raise ConfigError(str(error)) from None
            raise _missing_extra("drawing", "render") from None
        if_refused.push(environment)
        screen.check_pygame_is_seen()
        if_refused.pop_all()
    return environment


def play(
    root_dir: str,
    checkpoint: str | int,
    num_episodes: int,
    seed: int,
    render: bool = False,
    save_demonstrations: str | None = None,
    opponent: str | None = None,
    opponent_side: str | None = None,
    record_file: str | None = None,
) -> dict[str, Any]:
    """Run a checkpoint's policy on the run's evaluation environment, and sum up the episodes."""
    path = None if save_demonstrations is None else writable_new_file(save_demonstrations)
    if render and record_file is not None:
        raise ConfigError(
            "--render shows a window, and --record_file needs none. Give one of them."
        )
    film = None if record_file is None else video_path(record_file)
    if film:
        screen.prepare_filming()
    with loaded_run(root_dir, checkpoint) as loaded:
        agent, config = loaded.agent, loaded.config
        if (opponent or opponent_side) and not is_game(agent.interface.observation_spec):
            raise ConfigError(
                f"--opponent and --opponent_side are for two-player games, and the environment of "
                f"{root_dir} is none. Leave them out."
            )
        if config.offline_data and "create_environment.env_name" not in loaded.record.bindings:
            raise ConfigError(
                f"the run in {root_dir} was trained without an environment, so there is none to "
                "play in. Use alf_like.load_policy, or the export command."
            )
        player = _OPPONENTS[opponent]() if opponent else config.opponent
        match = match_for(agent.interface, player, _POLICY_SIDES[opponent_side or "both"])
        size = 1 if render or film or opponent == "human" else num_episodes
        build = functools.partial(
            evaluation_environment, create_environment, agent.interface, seed, size
        )
        with using_defaults(agent.algorithm.defaults):
            environment = _drawing(build, film is not None) if render or film else build()
        with environment, contextlib.ExitStack() as cleanup:
            limit = config.max_eval_episode_steps
            recording = Recording(environment, path) if path else None
            add_frame = film and cleanup.enter_context(filming(film, _frame_rate(environment)))

            def note(row: int) -> None:
                if recording:
                    recording.note(row)
                if add_frame:
                    add_frame(_frame(environment))

            mode = mode_for_loaded(config.compile is not False)
            evaluator = Evaluator(
                agent,
                environment,
                config.epsilon_greedy,
                limit,
                mode,
                on_time_step=note,
                match=match,
            )
            episodes: list[_Episode] = []
            with contextlib.suppress(Left):
                for episode, _ in evaluator.episodes(num_episodes, derive_seed(seed, "play")):
                    episodes.append(episode)
                    if isinstance(player, Person):
                        player.show_ending(environment, episode.total_reward)
            if not episodes:
                return {"episodes": 0, "checkpoint_iteration": loaded.iteration}
            saved = recording.save() if recording else None
    returns = [episode.total_reward for episode in episodes]
    results: dict[str, Any] = {
        "episodes": len(episodes),
        "mean_return": statistics.fmean(returns),
        "std_return": statistics.pstdev(returns),
        "mean_length": statistics.fmean(episode.length for episode in episodes),
        "checkpoint_iteration": loaded.iteration,
    }
    metrics = episode_metrics(episodes)
    for tag in ("Metrics/SuccessRate", *GAME_TAGS):
        if tag in metrics:
            results[tag.removeprefix("Metrics/").replace("Rate", "_rate").lower()] = metrics[tag]
    for group in agent.interface.groups:
        if (tag := f"Metrics/{group_return(group)}") in metrics:
            results[f"mean_return_{group}"] = metrics[tag]
    if film:
        results["record_file"] = str(film)
    if saved:
        results["demonstrations"] = str(saved)
    if saved != path:
        print(f"{path} appeared while playing, so the episodes are in {saved}.", file=sys.stderr)
    return results
