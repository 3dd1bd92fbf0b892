"""MuZero's `MlpModel` and search in JAX and mctx, for the weights that alf_like has."""

import functools

import jax
import mctx
import numpy as np
from jax import numpy as jnp

from benchmarks.workloads.search import DISCOUNT, NUM_ACTIONS, NUM_SIMULATIONS


def searcher(arrays, search, observation, explores):
    """A function that searches from each observation, and returns the visit counts."""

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
