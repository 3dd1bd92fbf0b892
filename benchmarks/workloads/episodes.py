"""A source of episodes that needs no file."""

import gymnasium

from alf_like.data import Episode


def random_pendulum():
    env = gymnasium.make("Pendulum-v1")
    env.action_space.seed(0)
    for seed in range(20):
        actions = [env.action_space.sample() for _ in range(200)]
        first, _ = env.reset(seed=seed)
        later, rewards, *_ = zip(*map(env.step, actions))
        yield Episode([first, *later], actions, rewards, terminated=False)
