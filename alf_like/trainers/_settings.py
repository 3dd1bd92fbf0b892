"""What the settings that all kinds of run share come to."""

import logging
from typing import Any

import torch

from alf_like._capture import cpu
from alf_like._capture.step import CaptureMode
from alf_like._runtime.agent import Agent
from alf_like._runtime.learner import LearnerSettings
from alf_like._runtime.modes import warn_of_resting_models
from alf_like._runtime.precision import check_bfloat16
from alf_like.core import _ranks
from alf_like.core._streams import derive_seed, isolated_streams
from alf_like.core.errors import ConfigError
from alf_like.trainers._start import Start
from alf_like.trainers.config import TrainerConfig
from alf_like.trainers.initial_weights import InitialWeights

_log = logging.getLogger(__name__)

# With fewer updates, compiling small networks takes longer than it saves.
_WORTH_COMPILING = 1000

FOR_REPLAY = {
    *("initial_collect_steps", "num_updates_per_train_iter", "mini_batch_length"),
    *("whole_replay_buffer_training", "clear_replay_buffer", "replay_buffer_length"),
    *("priority_replay", "demonstrations"),
}
FOR_ACTORS = {"publish_interval", "unroll_queue_size", "actor_timeout"}
FOR_RL = FOR_REPLAY | {
    *("unroll_length", "unroll_with_grad", "use_rollout_state", "demonstration_ratio"),
    *("env_attributes", "async_unroll", "num_actors", "ray_address"),
    *FOR_ACTORS,
    *(f"priority_replay_{name}" for name in ("alpha", "beta", "eta", "eps")),
    *("num_eval_episodes", "max_eval_episode_steps", "epsilon_greedy", "opponent"),
}
FOR_SAMPLES = {
    "data_ctor",
    "gradient_accumulation_steps",
    "unlabeled_batch_size",
    "num_loader_workers",
    "loader_timeout",
}


def capture_mode(
    config: Any, device: torch.device, start: Start, work: float, obstacle: str | None = None
) -> CaptureMode:
    """What `TrainerConfig.compile` comes to, for `work` updates. It never depends on a timing."""
    if config.compile is False:
        return CaptureMode(False)
    is_required = config.compile is True
    wanted = is_required or (start.stored.compile if start.stored else work >= _WORTH_COMPILING)
    if device.type == "cpu" and not _ranks.current().all(cpu.has_compiler()):
        obstacle = "there is no C++ compiler (install g++, or set CXX)"
    if obstacle and is_required:
        raise ConfigError(f"compile is True, but {obstacle}.", "TrainerConfig.compile")
    if obstacle and wanted:
        _log.warning("Running eagerly, which is slower: %s.", obstacle)
    return CaptureMode(wanted and not obstacle, is_required)


def build_agent(config: TrainerConfig, interface: Any, start: Start, device: torch.device) -> Agent:
    if config.enable_amp:
        check_bfloat16(device)
    with isolated_streams(derive_seed(start.seed, "weights")):
        agent = config._agent(interface, device)
    warn_of_resting_models(agent.algorithm, agent.resting)
    config._take_defaults(agent.algorithm.defaults)
    sources = config.initial_weights
    for source in [sources] if isinstance(sources, InitialWeights) else sources:
        source._apply(agent, is_new_run=not start.has_checkpoint)
    if (ranks := _ranks.current()).size > 1:  # Another machine may round an initialiser otherwise.
        for tensor in (*agent.parameters(), *agent.buffers()):
            ranks.copy_first_(shared := tensor.detach().contiguous())
            tensor.detach().copy_(shared)
    return agent


def for_learner(config: TrainerConfig) -> LearnerSettings:
    return LearnerSettings(
        config.summarize_grads_and_vars, config.debug_summaries, config.enable_amp
    )
