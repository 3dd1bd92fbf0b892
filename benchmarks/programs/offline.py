"""Training on recorded episodes, and the scores of the policies. d3rlpy's side runs here too."""

import statistics
import tempfile
import time
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import torch

import alf_like
from benchmarks.harness.processes import bindings_of, hand_over, peak_megabytes
from benchmarks.harness.stopwatch import Clock

FIRST_EPISODE_SEED = 1_000_000


def mean_return(act, task, num_episodes):
    env, returns = gymnasium.make(task), []
    for seed in range(FIRST_EPISODE_SEED, FIRST_EPISODE_SEED + num_episodes):
        observation, total, is_over = env.reset(seed=seed)[0], 0.0, False
        while not is_over:
            observation, reward, terminated, truncated, _ = env.step(act(observation))
            total, is_over = total + float(reward), terminated or truncated
        returns.append(total)
    return statistics.fmean(returns)


def facts(task, paths):
    """The return of random actions, and the steps and the mean return of each file."""
    space = gymnasium.make(task).action_space
    space.seed(0)
    found = {"random": mean_return(lambda _: space.sample(), task, 100), "steps": [], "returns": []}
    for data in map(np.load, paths):
        found["steps"].append(len(data["rewards"]))
        found["returns"].append(float(data["rewards"].sum()) / len(data["terminated"]))
    return found


def train(method, task, paths, bindings, root, **settings):
    settings |= {"offline_data": paths, "evaluate": False, "num_checkpoints": 1}
    callbacks = settings.pop("callbacks", [])
    lines = [f"create_environment.env_name = {task!r}", *bindings_of(settings), *bindings]
    return alf_like.train(method, lines, root, callbacks=callbacks)


def our_return(method, task, paths, seed, updates, num_episodes, bindings):
    with tempfile.TemporaryDirectory() as root:
        run = train(method, task, paths, bindings, root, random_seed=seed, num_iterations=updates)
        return mean_return(run.policy().act, task, num_episodes)


def peer(method, paths, seed, bound):
    from benchmarks.peers.d3rlpy_offline import Learner

    return Learner(method, paths, seed, bound)


def peer_policy(method, paths, seed, bound, updates, output):
    learner = peer(method, paths, seed, bound)
    learner.update(updates)
    learner.algorithm.save_policy(output)


@torch.no_grad()
def peer_return(path, task, num_episodes):
    policy = torch.jit.load(path)
    return mean_return(
        lambda seen: policy(torch.tensor(seen[None]).float())[0].numpy(), task, num_episodes
    )


def peer_turns(method, paths, bound, updates):
    learner, clock = peer(method, paths, 0, bound), Clock()
    while True:
        with clock:
            learner.update(updates)
        hand_over({"updates_per_second": updates / clock.results()["seconds"]})


def our_turns(method, task, paths, updates):
    """The whole loop, with its summaries."""
    clock = Clock()

    class Turns(alf_like.Callback):
        def on_start(self, trainer):
            clock.start()

        def on_iteration(self, trainer):
            if trainer.progress.updates % updates == 0:
                clock.stop()
                hand_over({"updates_per_second": updates / clock.results()["seconds"]})
                clock.start()

    with tempfile.TemporaryDirectory() as root:
        train(method, task, paths, [], root, num_iterations=10**9, callbacks=[Turns()])


def write_large(path, num_steps, length):
    """Random numbers in Hopper's shapes."""
    draw = np.random.default_rng(0)
    shapes = (length + 1, 11), (length, 3), length
    episodes = (
        alf_like.data.Episode(*(draw.random(shape, np.float32) for shape in shapes), False)
        for _ in range(num_steps // length)
    )
    alf_like.data.save_demonstrations(path, episodes)


def load(path):
    """From the call of `train` to the start of training, without compiling."""
    found = {}

    class Started(alf_like.Callback):
        def on_start(self, trainer):
            found["seconds"] = time.perf_counter() - start
            found["held"] = psutil.Process().memory_info().rss / 2**20

    with tempfile.TemporaryDirectory() as root:
        start, settings = time.perf_counter(), {"num_iterations": 1, "callbacks": [Started()]}
        train("iql", "Hopper-v5", [path], [], Path(root), **settings)
    return found | {"peak": peak_megabytes()}
