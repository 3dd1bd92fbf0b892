"""A whole training in rejax, on gymnax's port of the environment.

The two sides share the rate, discounts, clipping, entropy bonus and weight of the value loss.
These differ:

- Its layers start from LeCun's normal distribution, and ours orthogonal.
- It clips the value loss, and we clip the gradient's norm.
- It takes a time limit for a true ending.
- It keeps the log-probabilities and values from acting, and ours computes them in one batch.
"""

import jax
import rejax

from benchmarks.workloads.whole_loop import TRAININGS


def create(name):
    """The agent, without evaluations, and a function from a key to its trained actor's weights."""
    training = TRAININGS[name]
    agent = getattr(rejax, training.algorithm).create(
        env=training.env_name,
        total_timesteps=training.env_steps,
        eval_freq=training.env_steps,
        skip_initial_evaluation=True,
        **training.settings,
    )
    agent = agent.replace(eval_callback=lambda *_: ())
    return agent, lambda key: agent.train(key)[0].actor_ts.params


def greedy(actor, observation):
    return actor.action_logits(actor.features(observation[None]))[0].argmax()


class Trainer:
    """Compiles the training ahead."""

    def __init__(self, name):
        agent, train = create(name)
        self._train = jax.jit(train).lower(jax.random.PRNGKey(0)).compile()
        self._act = jax.jit(lambda weights, seen: agent.actor.apply(weights, seen, method=greedy))

    def train(self, seed, clock):
        """Returns the greedy policy."""
        key = jax.random.PRNGKey(seed)
        with clock:
            weights = jax.block_until_ready(self._train(key))
        return lambda observation: int(self._act(weights, observation))


def train_together(name, seeds):
    """Compiles and trains all seeds as one `vmap`."""
    keys = jax.numpy.stack([jax.random.PRNGKey(seed) for seed in seeds])
    jax.block_until_ready(jax.jit(jax.vmap(create(name)[1]))(keys))
