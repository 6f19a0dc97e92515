"""JAXopt on JAX: L-BFGS fits a logistic regression of MNIST's size, with the default tolerance.

The expert uploads the data once.
"""

import jax
import jax.numpy as jnp
import jaxopt

from benchmarks.gallery.programs.data import labelled
from benchmarks.gallery.programs.job import Job, Results, run


def main(job: Job) -> Results:
    samples, features = (500, 16) if job.tiny else (60_000, 784)
    data = labelled(samples, features, 10)
    objective = jaxopt.objective.l2_multiclass_logreg
    solver = jaxopt.ScipyMinimize(fun=objective, method="L-BFGS-B")
    with job.phase():
        data = jax.device_put(data) if job.expert else data
        weights, state = solver.run(jnp.zeros((features, 10)), 1 / samples, data)
        return jax.device_get({"weights": weights, "evaluations": state.num_fun_eval})


if __name__ == "__main__":
    run(main)
