"""One timed run of one workload, in a process of its own: `contestants.py CONTESTANT WORKLOAD`.

The last line of stdout is JSON: the steady-state environment steps per second, the updates made in
that time, the seconds from the start of the process to the end of the first update, and the peak
memory.
"""

import argparse
import contextlib
import dataclasses
import functools
import json
import tempfile

from harness import FOLDER, bindings_of
from stopwatch import Stopwatch, TimeIsUp

ENDLESS = 10**9  # Environment steps.
READINGS_PER_SUMMARY = 20


@dataclasses.dataclass(frozen=True)
class Workload:
    """What the peers need to do as alf_like does with the gin file of the same name."""

    algorithm: str
    env_name: str
    layers: list[int]
    settings: dict
    warm_up_updates: int
    num_environments: int = 1
    policy: dict = dataclasses.field(default_factory=dict)  # More of the peers' `policy_kwargs`.
    updates_per_epoch: int = 1  # The peers' PPO counts epochs, not updates.
    iterations_per_summary: int = 1000  # alf_like's default: the fewest that make 1,000 steps.

    @property
    def updates_per_iteration(self):
        return self.updates_per_epoch * self.settings.get("n_epochs", 1)


_REPLAY = {"buffer_size": 100_000, "learning_starts": 500, "train_freq": 1, "gradient_steps": 1}
_DQN = {"batch_size": 64, "target_update_interval": 500, "exploration_initial_eps": 0.05}
WORKLOADS = {
    "ppo": Workload(
        "PPO",
        "CartPole-v1",
        [64, 64],
        {"n_steps": 128, "batch_size": 256, "n_epochs": 4},
        warm_up_updates=64,
        num_environments=8,
        updates_per_epoch=4,
        iterations_per_summary=1,
    ),
    "dqn": Workload("DQN", "CartPole-v1", [128, 128], _REPLAY | _DQN, 550),
    "sac_small": Workload("SAC", "Pendulum-v1", [100, 100], _REPLAY | {"batch_size": 64}, 200),
    "sac_large": Workload("SAC", "Pendulum-v1", [256, 256], _REPLAY | {"batch_size": 256}, 50),
}
# The small QR-DQN has the RL Baselines3 Zoo's quantiles for CartPole. The large ones have the
# peers' defaults: 200 quantiles, and TD3's layers and batch.
_QR_DQN = dataclasses.replace(
    WORKLOADS["dqn"],
    algorithm="QRDQN",
    settings=_REPLAY | _DQN | {"exploration_final_eps": 0.05, "max_grad_norm": 10},
)
ALL_WORKLOADS = WORKLOADS | {
    "dqn_prioritized": WORKLOADS["dqn"],
    "qr_dqn": dataclasses.replace(_QR_DQN, policy={"n_quantiles": 10}),
    "qr_dqn_large": dataclasses.replace(_QR_DQN, policy={"n_quantiles": 200}, warm_up_updates=50),
    "td3": dataclasses.replace(WORKLOADS["sac_small"], algorithm="TD3"),
    "td3_large": dataclasses.replace(WORKLOADS["sac_large"], algorithm="TD3", layers=[400, 300]),
}


def train_alf_like(name, settings, *bindings):
    """Train on a workload in a temporary folder, without evaluations or periodic checkpoints."""
    import alf_like

    settings = {"random_seed": 0, "evaluate": False, "num_checkpoints": 1} | settings
    with tempfile.TemporaryDirectory() as root:
        gin_file = FOLDER / "workloads" / f"{name}.gin"
        return alf_like.train(gin_file, [*bindings_of(settings), *bindings], root)


def run_alf_like(name, watch, **settings):
    import alf_like

    workload = ALL_WORKLOADS[name]
    watch.period = workload.iterations_per_summary * workload.updates_per_iteration

    @alf_like.configurable
    class NoteTime(alf_like.Callback):
        def on_iteration(self, trainer):
            progress = trainer.progress
            assert progress.iteration % self.interval == 0, "the stopwatch is read too often"
            assert trainer._parts.learner.update.is_compiled == settings["compile"]
            # Only the first iteration, which ends the start-up, has to be seen at once.
            self.interval = max(1, workload.iterations_per_summary // READINGS_PER_SUMMARY)
            watch.note(trainer, progress.env_steps, progress.updates)

    callbacks = "TrainerConfig.callbacks = [@NoteTime()]"
    train_alf_like(name, {"num_env_steps": ENDLESS} | settings, callbacks)


def run_peer(library, name, watch, **settings):
    """The peers' default activations are the workloads', and their SAC has no policy delay."""
    import torch
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(1)
    workload = ALL_WORKLOADS[name]
    model = getattr(library, workload.algorithm)(
        "MlpPolicy",
        make_vec_env(workload.env_name, workload.num_environments),
        policy_kwargs={"net_arch": workload.layers} | workload.policy,
        seed=0,
        **workload.settings | settings,
    )

    class NoteTime(BaseCallback):
        def _on_rollout_start(self):
            watch.note(model, model.num_timesteps, model._n_updates * workload.updates_per_epoch)

        def _on_step(self):
            return True

    model.learn(ENDLESS, callback=NoteTime())


def run_sb3(name, watch, **settings):
    import stable_baselines3

    run_peer(stable_baselines3, name, watch, **settings)


def run_sb3_contrib(name, watch, **settings):
    import sb3_contrib

    run_peer(sb3_contrib, name, watch, **settings)


def run_sbx(name, watch, **settings):
    """Each update ends by reading its losses, so no queued work is left when the clock is read."""
    import jax

    jax.config.update("jax_platforms", "cpu")
    import sbx

    def restart_if_compiling(event, seconds, **details):
        """Some functions are first needed late, such as PPO's value of a truncated episode."""
        if event.endswith("backend_compile_duration"):
            watch.restart()

    jax.monitoring.register_event_duration_secs_listener(restart_if_compiling)
    run_peer(sbx, name, watch, **settings)


CONTESTANTS = {
    "alf_like": functools.partial(run_alf_like, compile=True),
    "alf_like_eager": functools.partial(run_alf_like, compile=False),
    "alf_like_amp": functools.partial(run_alf_like, compile=True, enable_amp=True),
    "sb3": run_sb3,
    "sb3_contrib": run_sb3_contrib,
    "sbx": run_sbx,
}


def run_parser(description):
    """The command line of a script that makes one timed run."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("contestant", choices=CONTESTANTS)
    parser.add_argument("workload", choices=ALL_WORKLOADS)
    parser.add_argument("--seconds", type=float, default=5, help="the least to time")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    return parser


def timed_run(options, prepare=lambda watch: None, **settings):
    """Returns the stopped stopwatch. `prepare` gets it first, and `settings` go to the library."""
    watch = Stopwatch(ALL_WORKLOADS[options.workload].warm_up_updates, options.seconds)
    if options.device == "cuda":
        import torch

        watch.settle = torch.cuda.synchronize
    prepare(watch)
    with contextlib.suppress(TimeIsUp):
        CONTESTANTS[options.contestant](options.workload, watch, device=options.device, **settings)
    return watch


if __name__ == "__main__":
    print(json.dumps(timed_run(run_parser(__doc__).parse_args()).results()))
