"""Ways to drive a batch of environments and to compare what it gives."""

import io

import numpy as np
import torch

from alf_like import nest


def advance(batch, num_steps, seed):
    """Act at random, and return every time step."""
    random, spec, steps = np.random.default_rng(seed), batch.action_spec(), []
    shape = (batch.batch_size, *spec.shape)
    for _ in range(num_steps):
        if spec.is_discrete:
            steps.append(batch.step(random.integers(0, spec.maximum + 1, shape)))
        else:
            steps.append(batch.step(random.uniform(-1, 1, shape).astype(np.float32)))
    return steps


def as_bits(steps):
    return [[leaf.numpy().tobytes() for leaf in nest.flatten(step)] for step in steps]


def through_a_file(states):
    torch.save(states, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)
