"""A scripted expert for `r2d3_deep_chain`. Any function that returns episodes can stand in."""

import gymnasium
import numpy as np

import alf_like
from alf_like.data import Episode


@alf_like.configurable
def deep_chain_expert(num_episodes: int = 10) -> list[Episode]:
    env = gymnasium.make("alf_like.environments:alf_like/DeepChain-v0")
    actions = env.get_wrapper_attr("solution")
    episodes = []
    for seed in range(num_episodes):
        observations, rewards = [env.reset(seed=seed)[0]], []
        for action in actions:
            observation, reward, terminated, _, _ = env.step(action)
            observations.append(observation)
            rewards.append(reward)
        episodes.append(
            Episode(np.array(observations), np.array(actions), np.array(rewards), terminated)
        )
    return episodes
