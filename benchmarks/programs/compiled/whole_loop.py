"""Whole trainings, one for each turn. A contestant's process imports only its own library."""

import statistics
import tempfile

import gymnasium

from benchmarks import internals
from benchmarks.harness.processes import bindings_of, hand_over
from benchmarks.harness.stopwatch import Clock
from benchmarks.workloads import gin_file
from benchmarks.workloads.whole_loop import TRAININGS

EPISODES = 20
FIRST_EPISODE_SEED = 10**6


def final_return(name, act):
    """The same episodes of Gymnasium's environment, for every contestant and seed."""
    env, returns = gymnasium.make(TRAININGS[name].env_name), [0.0] * EPISODES
    for episode in range(EPISODES):
        observation, _ = env.reset(seed=FIRST_EPISODE_SEED + episode)
        terminated = truncated = False
        while not (terminated or truncated):
            observation, reward, terminated, truncated, _ = env.step(act(observation))
            returns[episode] += float(reward)
    return statistics.fmean(returns)


def ours(name, backend, seeds, bindings):
    import alf_like

    clock = Clock()
    internals.wrap_compiling_and_saving(clock.pausing)

    @alf_like.configurable
    class TimeLoop(alf_like.Callback):
        def on_start(self, trainer):
            clock.start()

        def on_end(self, trainer):
            clock.stop()

    settings = {"compile": True, "evaluate": False, "num_checkpoints": 1}
    shared = [f"create_environment.backend = {backend!r}", *bindings_of(settings), *bindings]
    shared.append("TrainerConfig.callbacks = [@TimeLoop()]")
    for seed in seeds:
        with tempfile.TemporaryDirectory() as root:
            run = alf_like.train(gin_file(name), shared + bindings_of({"random_seed": seed}), root)
            score = final_return(name, run.policy().act)
        work = {"env_steps": run.env_steps, "updates": run.updates}
        hand_over(clock.results() | work | {"final_return": score})


def train_in_turns(trainer, name, seeds):
    for seed in seeds:
        clock = Clock()
        score = final_return(name, trainer.train(seed, clock))
        hand_over(clock.results() | {"final_return": score})


def rltools(name, backend, seeds, products):
    from benchmarks.peers.rltools_loop import Trainer

    train_in_turns(Trainer(name, backend, products), name, seeds)


def rejax(name, seeds):
    from benchmarks.peers.rejax_loop import Trainer

    train_in_turns(Trainer(name), name, seeds)


def rejax_together(name, seeds):
    from benchmarks.peers.rejax_loop import train_together

    train_together(name, seeds)
