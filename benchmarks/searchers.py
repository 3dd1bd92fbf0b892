"""One side of `search_speed.py`, in a process of its own: `searchers.py SIDE FILE BATCH...`.

FILE holds a network's weights and some observations. The last line of stdout is JSON with, for each
search and batch size, the simulations a second while exploring, and the visits without noise.
"""

import argparse
import functools
import json
import time

import numpy as np

NUM_SIMULATIONS, NUM_ACTIONS, DISCOUNT = 50, 7, 0.997
SEARCHES = ("puct", "gumbel")
# The state's size, and the widths of the representation, the dynamics and the prediction.
NETWORKS = {"default": (32, (64,), (64,), (64,)), "large": (128, (256, 256), (256,), (128,))}


def build(network, search="puct", num_simulations=NUM_SIMULATIONS):
    from alf_like import TensorSpec, algorithms, networks

    names = ("state_size", "representation_layers", "dynamics_layers", "prediction_layers")
    return algorithms.MuzeroAlgorithm(
        TensorSpec((42,)),
        TensorSpec.discrete(NUM_ACTIONS),
        functools.partial(networks.MlpModel, **dict(zip(names, NETWORKS[network]))),
        {"puct": algorithms.MCTS, "gumbel": algorithms.GumbelMCTS}[search](num_simulations),
        discount=DISCOUNT,
        value_support=networks.ScalarSupport(),
        reward_support=networks.ScalarSupport(),
    ).eval()


def ours(arrays, search, observation, explores, compiles=True):
    """As acting runs it: with the draws, and the checks before each call of a graph."""
    import torch

    from alf_like._capture.step import Captured, CaptureMode
    from alf_like.core._streams import Stream

    muzero = build(str(arrays["network"]), search)
    muzero.model.load_state_dict({k: torch.tensor(arrays[k]) for k in muzero.model.state_dict()})
    observation = torch.tensor(observation)
    visits = torch.zeros(len(observation), NUM_ACTIONS)
    actions = torch.zeros(len(observation), dtype=torch.int64)

    @torch.no_grad()
    def step(*_):
        plan = muzero.plan(observation, explores)
        visits.copy_(plan.visit_counts), actions.copy_(plan.action)

    captured = Captured("the search", step, muzero, Stream(0), CaptureMode(compiles, compiles))
    return lambda: captured() or visits.numpy()


def theirs(arrays, search, observation, explores):
    import jax
    import mctx
    from jax import numpy as jnp

    def linear(weights, name, x):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def layers(weights, name, x):
        for number in range(sum(key.startswith(f"{name}.encoder.") for key in weights) // 2):
            x = jax.nn.relu(linear(weights, f"{name}.encoder.layers.{number}", x))
        return x if name == "prediction" else linear(weights, f"{name}.output", x)

    def predict(weights, state):
        state = state * jax.lax.rsqrt(jnp.mean(state**2, -1, keepdims=True) + 1e-6)
        features = layers(weights, "prediction", state)
        heads = (
            linear(weights, f"{name}_head", features) for name in ("policy", "value", "reward")
        )
        return state, *heads

    def step(weights, _, action, state):
        one_hot = jax.nn.one_hot(action, NUM_ACTIONS) * state.shape[-1] ** 0.5
        change = layers(weights, "dynamics", jnp.concatenate([state, one_hot], -1))
        state, logits, value, reward = predict(weights, state + change)
        discount = jnp.full(len(action), DISCOUNT)
        found = {"reward": reward[:, 0], "prior_logits": logits, "value": value[:, 0]}
        return mctx.RecurrentFnOutput(discount=discount, **found), state

    policy = {
        "puct": functools.partial(mctx.muzero_policy, dirichlet_fraction=0.25 * explores),
        "gumbel": functools.partial(mctx.gumbel_muzero_policy, gumbel_scale=1.0 * explores),
    }[search]

    @jax.jit
    def plan(weights, key, observation):
        state, logits, value, _ = predict(weights, layers(weights, "representation", observation))
        root = mctx.RootFnOutput(prior_logits=logits, value=value[:, 0], embedding=state)
        found = policy(weights, key, root, step, NUM_SIMULATIONS)
        return found.search_tree.summary().visit_counts, found.action

    weights = {key: jnp.asarray(arrays[key].T) for key in arrays if "." in key}
    given = weights, jax.random.key(0), jnp.asarray(observation)
    return lambda: np.asarray(jax.block_until_ready(plan(*given))[0])


SIDES = {"compiled": ours, "eager": functools.partial(ours, compiles=False), "mctx": theirs}


def simulations_per_second(search, batch_size, seconds=1.0):
    search(), search()
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        search()
        count += 1
    return count * batch_size * NUM_SIMULATIONS / elapsed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", choices=SIDES)
    parser.add_argument("file")
    parser.add_argument("batch_sizes", nargs="+", type=int)
    options = parser.parse_args()
    arrays, make, results = dict(np.load(options.file)), SIDES[options.side], {}
    for search in SEARCHES:
        for size in options.batch_sizes:
            exploring = make(arrays, search, arrays["observation"][:size], True)
            rate = simulations_per_second(exploring, size)
            results[f"{search} {size}"] = {"steps_per_second": rate}
        results[search] = make(arrays, search, arrays["observation"][:64], False)().tolist()
    print(json.dumps(results))


if __name__ == "__main__":
    main()
