"""A workload in Stable-Baselines3, in sb3-contrib, or in SBX, which has the same interface."""

import importlib

import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.workloads import ALL_WORKLOADS, ENDLESS

LIBRARIES = {"sb3": "stable_baselines3", "sb3_contrib": "sb3_contrib", "sbx": "sbx"}


class BetweenIterations(BaseCallback):
    def __init__(self, function):
        super().__init__()
        self._function = function

    def _on_rollout_start(self):
        self._function()

    def _on_training_end(self):
        self._function()

    def _on_step(self):
        return True


def prepare_jax(watch):
    """SBX's updates end by reading their losses, so no work is queued when the clock is read."""
    import jax

    def restart_if_compiling(event, seconds, **details):
        """Some functions are first needed late, such as PPO's value of a truncated episode."""
        if event.endswith("backend_compile_duration"):
            watch.restart()

    jax.config.update("jax_platforms", "cpu")
    jax.monitoring.register_event_duration_secs_listener(restart_if_compiling)


def train(peer, name, watch, **settings):
    """The peers' default activations are the workloads', and their SAC has no policy delay."""
    if peer == "sbx":
        prepare_jax(watch)
    torch.set_num_threads(1)
    workload = ALL_WORKLOADS[name]
    model = getattr(importlib.import_module(LIBRARIES[peer]), workload.algorithm)(
        "MlpPolicy",
        make_vec_env(workload.env_name, workload.num_environments),
        policy_kwargs={"net_arch": workload.layers} | workload.policy,
        seed=0,
        **workload.settings | settings,
    )

    def note_time():
        watch.note(model, model.num_timesteps, model._n_updates * workload.updates_per_epoch)

    model.learn(ENDLESS, callback=BetweenIterations(note_time))
