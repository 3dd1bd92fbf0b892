"""Collected experience: unrolls, replay, and the transformers between them and an algorithm."""

from alf_like.data.demonstrations import Episode, load_demonstrations, save_demonstrations
from alf_like.data.hindsight import HindsightSampler
from alf_like.data.replay_buffer import ReplayBuffer
from alf_like.data.reward_noise import RewardNoise
from alf_like.data.sampler import Sampler
from alf_like.data.sources.datasets import torch_dataset
from alf_like.data.transformers import (
    DataTransformer,
    FrameStacker,
    ObservationNormalizer,
    RewardClipping,
    RewardNormalizer,
    RewardScaling,
)
from alf_like.data.unroll import Unroll

__all__ = [
    "DataTransformer",
    "Episode",
    "FrameStacker",
    "HindsightSampler",
    "ObservationNormalizer",
    "ReplayBuffer",
    "RewardClipping",
    "RewardNoise",
    "RewardNormalizer",
    "RewardScaling",
    "Sampler",
    "Unroll",
    "load_demonstrations",
    "save_demonstrations",
    "torch_dataset",
]
