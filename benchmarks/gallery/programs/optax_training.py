"""Optax on JAX: ten epochs of a perceptron on 50,000 images, in batches that are slices."""

import itertools

import jax
import numpy as np
import optax

from benchmarks.gallery.programs.data import labelled
from benchmarks.gallery.programs.job import Job, Results, run

Weights = list[jax.Array]

OPTIMIZER = optax.adam(1e-3)


def loss_of(weights: Weights, x: jax.Array, y: jax.Array) -> jax.Array:
    for hidden in weights[:-1]:
        x = jax.nn.relu(x @ hidden)
    return optax.softmax_cross_entropy_with_integer_labels(x @ weights[-1], y).mean()


@jax.jit
def step(
    weights: Weights, state: optax.OptState, x: jax.Array, y: jax.Array
) -> tuple[Weights, optax.OptState, jax.Array]:
    loss, gradients = jax.value_and_grad(loss_of)(weights, x, y)
    updates, state = OPTIMIZER.update(gradients, state)
    return optax.apply_updates(weights, updates), state, loss


def main(job: Job) -> Results:
    samples, features, batch = (200, 32, 50) if job.tiny else (50_000, 3072, 500)
    x, y = labelled(samples, features, 10)
    rng = np.random.default_rng(1)
    weights = [
        jax.device_put(rng.standard_normal(shape, np.float32) / shape[0] ** 0.5)
        for shape in itertools.pairwise([features, 1024, 512, 10])
    ]
    state, losses = OPTIMIZER.init(weights), []
    with job.phase():
        for _ in range(10):
            for start in range(0, samples, batch):
                rows = slice(start, start + batch)
                weights, state, loss = step(weights, state, x[rows], y[rows])
                losses.append(loss)
        return jax.device_get({"losses": losses, "weights": weights[0]})


if __name__ == "__main__":
    run(main)
