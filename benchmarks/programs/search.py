"""One side of the `search_speed` suite. A file holds the weights and observations for all sides."""

import functools
import time

import numpy as np

from benchmarks import internals
from benchmarks.workloads.search import (
    DISCOUNT,
    NETWORKS,
    NUM_ACTIONS,
    NUM_SIMULATIONS,
    OBSERVATION_SIZE,
    SEARCHES,
)


def build(network, search="puct", num_simulations=NUM_SIMULATIONS):
    from alf_like import TensorSpec, algorithms, networks

    names = ("state_size", "representation_layers", "dynamics_layers", "prediction_layers")
    return algorithms.MuzeroAlgorithm(
        TensorSpec((OBSERVATION_SIZE,)),
        TensorSpec.discrete(NUM_ACTIONS),
        functools.partial(networks.MlpModel, **dict(zip(names, NETWORKS[network]))),
        {"puct": algorithms.MCTS, "gumbel": algorithms.GumbelMCTS}[search](num_simulations),
        discount=DISCOUNT,
        value_support=networks.ScalarSupport(),
        reward_support=networks.ScalarSupport(),
    ).eval()


def write_inputs(file, network, batch_size):
    import torch

    torch.manual_seed(0)
    weights = {name: value.numpy() for name, value in build(network).model.state_dict().items()}
    observation = torch.randn(batch_size, OBSERVATION_SIZE).numpy()
    np.savez(file, network=network, observation=observation, **weights)


def ours(arrays, search, observation, explores, compiles):
    """A function that searches from each observation, and returns the visit counts."""
    import torch

    muzero = build(str(arrays["network"]), search)
    muzero.model.load_state_dict({k: torch.tensor(arrays[k]) for k in muzero.model.state_dict()})
    observation = torch.tensor(observation)
    visits = torch.zeros(len(observation), NUM_ACTIONS)
    actions = torch.zeros(len(observation), dtype=torch.int64)

    @torch.no_grad()
    def step(*_):
        plan = muzero.plan(observation, explores)
        visits.copy_(plan.visit_counts), actions.copy_(plan.action)

    captured = internals.as_step(step, muzero, compiles)
    return lambda: captured() or visits.numpy()


def simulations_per_second(search, batch_size, seconds):
    search(), search()
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        search()
        count += 1
    return count * batch_size * NUM_SIMULATIONS / elapsed


def rates(side, file, batch_sizes, seconds):
    """For each search, its rates while exploring, and the visits of 64 trees without noise."""
    if side == "mctx":
        from benchmarks.peers.mctx_search import searcher
    else:
        searcher = functools.partial(ours, compiles=side == "compiled")
    arrays, results = dict(np.load(file)), {}
    for search in SEARCHES:
        for size in batch_sizes:
            exploring = searcher(arrays, search, arrays["observation"][:size], True)
            results[f"{search} {size}"] = simulations_per_second(exploring, size, seconds)
    for search in SEARCHES:
        results[search] = searcher(arrays, search, arrays["observation"][:64], False)().tolist()
    return results


def bytes_per_simulation(batch_size, num_simulations):
    """Of all that a compiled search holds: its trees, hidden states and temporaries."""
    import torch

    muzero = build("default", "puct", num_simulations)
    observation = torch.zeros(batch_size, OBSERVATION_SIZE)
    with torch.no_grad():
        size = internals.compiled_bytes(lambda: list(muzero.plan(observation, False)))
    return size / (batch_size * num_simulations)
