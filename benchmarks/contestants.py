"""One timed run of one workload, in a process of its own: `contestants.py CONTESTANT WORKLOAD`.

The last line of stdout is JSON: the steady-state environment steps per second, the updates made in
that time, the seconds from the start of the process to the end of the first update, and the peak
memory.
"""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path

import psutil

# Environment steps before the clock starts, and while it runs.
STEPS = {
    "ppo": (4096, 40960),
    "dqn": (1000, 8000),
    "sac_small": (700, 2000),
    "sac_large": (600, 600),
}


class Stopwatch:
    def __init__(self, workload):
        self.warm_up, self.timed = STEPS[workload]
        self.start_up = self.first = self.last = None

    def note(self, env_steps, updates):
        """Called between iterations, after their updates."""
        now = (time.perf_counter(), env_steps, updates)
        if self.start_up is None and updates:
            self.start_up = time.time() - psutil.Process().create_time()
        if self.first is None and env_steps >= self.warm_up:
            self.first = now
        self.last = now

    def results(self):
        seconds, env_steps, updates = (b - a for a, b in zip(self.first, self.last))
        return {
            "steps_per_second": env_steps / seconds,
            "updates_per_step": updates / env_steps,
            "start_up_seconds": self.start_up,
            "peak_megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        }


def run_alf_like(workload, watch, compiles):
    import alf_like

    @alf_like.configurable
    def note_time(trainer):
        watch.note(trainer.progress.env_steps, trainer.progress.updates)

    bindings = [
        f"TrainerConfig.compile = {compiles}",
        f"TrainerConfig.num_env_steps = {watch.warm_up + watch.timed}",
        "TrainerConfig.random_seed = 0",
        "TrainerConfig.evaluate = False",
        "TrainerConfig.num_checkpoints = 1",
        "TrainerConfig.callbacks = [@note_time]",
    ]
    with tempfile.TemporaryDirectory() as root:
        run = alf_like.train(Path(__file__).parent / "workloads" / workload, bindings, root)
    assert run.compiled == compiles


def run_sb3(workload, watch):
    import stable_baselines3 as sb3
    import torch
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(1)
    common = {"seed": 0, "device": "cpu"}
    replay = {"buffer_size": 100_000, "learning_starts": 500, "train_freq": 1, "gradient_steps": 1}
    steps_per_count = 1
    if workload == "ppo":
        envs = make_vec_env("CartPole-v1", 8)
        model = sb3.PPO("MlpPolicy", envs, n_steps=128, batch_size=256, n_epochs=4, **common)
        steps_per_count = 4  # It counts epochs, each of four minibatches.
    elif workload == "dqn":
        model = sb3.DQN(
            "MlpPolicy",
            "CartPole-v1",
            batch_size=64,
            target_update_interval=500,
            exploration_initial_eps=0.05,
            policy_kwargs={"net_arch": [128, 128]},
            **replay,
            **common,
        )
    else:
        width, batch_size = (100, 64) if workload == "sac_small" else (256, 256)
        model = sb3.SAC(
            "MlpPolicy",
            "Pendulum-v1",
            batch_size=batch_size,
            policy_kwargs={"net_arch": [width, width]},
            **replay,
            **common,
        )

    class NoteTime(BaseCallback):
        def _on_rollout_start(self):
            watch.note(model.num_timesteps, model._n_updates * steps_per_count)

        def _on_step(self):
            return True

    model.learn(watch.warm_up + watch.timed, callback=NoteTime())


CONTESTANTS = {
    "alf_like": lambda workload, watch: run_alf_like(workload, watch, compiles=True),
    "alf_like_eager": lambda workload, watch: run_alf_like(workload, watch, compiles=False),
    "sb3": run_sb3,
}

if __name__ == "__main__":
    contestant, workload = sys.argv[1:]
    watch = Stopwatch(workload)
    CONTESTANTS[contestant](workload, watch)
    print(json.dumps(watch.results()))
