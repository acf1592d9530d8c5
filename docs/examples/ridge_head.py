"""Train a feature layer through a ridge head with `jax.grad`. It needs JAX.

The head is solved exactly at every step. The gradient of its error on held-out rows flows
through that solve, to the layer below and to alpha.
"""

import jax
import jax.numpy as jnp

import linreg

keys = jax.random.split(jax.random.key(0), 3)
X = jax.random.normal(keys[0], (900, 6))
y = jnp.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] + 0.1 * jax.random.normal(keys[1], (900,))
train, held_out, test = ((X[part::3], y[part::3]) for part in range(3))


def features(params, X):
    return jnp.tanh(X @ params["weights"] + params["bias"])


def loss(params, X, y):
    head = linreg.ridge(features(params, train[0]), train[1], alpha=jnp.exp(params["log_alpha"]))
    return jnp.mean((head.predict(features(params, X)) - y) ** 2)


@jax.jit
def step(params):
    gradient = jax.grad(loss)(params, *held_out)
    return jax.tree.map(lambda value, slope: value - 0.5 * slope, params, gradient)


params = {
    "weights": 0.3 * jax.random.normal(keys[2], (6, 24)),
    "bias": jnp.linspace(-1, 1, 24),
    "log_alpha": jnp.zeros(()),
}
before = loss(params, *test)
for _ in range(300):
    params = step(params)
after = loss(params, *test)
print(f"Test error {before:.3f} with random features, {after:.3f} with learnt ones")
print(f"Learnt alpha {jnp.exp(params['log_alpha']):.3g}")
