"""The team's mean return in `simple_spread`, at random or with a script."""

import itertools

import numpy as np

_PUSHES = 5.0 * np.array([(0, 0), (-1, 0), (1, 0), (0, -1), (0, 1)])
_TIME_STEP, _DAMPING = 0.1, 0.25


def _assigned(observations):
    """Each agent's way to its landmark, in the assignment with the least total distance."""
    ways = np.stack([seen[4:10].reshape(3, 2) for seen in observations])
    orders = list(itertools.permutations(range(3)))
    best = min(orders, key=lambda order: np.linalg.norm(ways[range(3), order], axis=1).sum())
    return ways[range(3), best]


def _steered(velocity, way):
    """The push after which the agent would coast to the point nearest to its landmark."""
    after = velocity * (1 - _DAMPING) + _PUSHES * _TIME_STEP
    rest = velocity * _TIME_STEP + after * _TIME_STEP / _DAMPING
    return int(np.linalg.norm(way - rest, axis=1).argmin())


def simple_spread(is_scripted, num_episodes):
    from mpe2 import simple_spread_v4

    env, generator, total = simple_spread_v4.parallel_env(), np.random.default_rng(0), 0.0
    for episode in range(num_episodes):
        observations, _ = env.reset(seed=episode)
        while env.agents:
            seen = [observations[agent] for agent in env.agents]
            actions = generator.integers(5, size=3).tolist()
            if is_scripted:
                actions = [_steered(own[:2], way) for own, way in zip(seen, _assigned(seen))]
            observations, rewards, *_ = env.step(dict(zip(env.agents, actions)))
            total += sum(rewards.values())
    return total / num_episodes
