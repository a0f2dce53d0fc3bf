"""JAX, jitted, on its default device."""

import functools

from benchmarks.peers.formulas import apply_to_columns, compute_components, count_draws


@functools.cache
def load_jax():
    import jax

    jax.config.update("jax_enable_x64", True)
    return jax


def make_jax_sampler(name, n, dtype):
    jax = load_jax()

    @jax.jit
    def draw_samples(key):
        u = jax.random.uniform(key, (count_draws(name), n), dtype)
        return jax.numpy.stack(compute_components(jax.numpy, name, u), -1)

    key = jax.random.key(1)
    return lambda: draw_samples(key).block_until_ready()


def make_jax_integrator(f, name, n, dtype):
    jax = load_jax()

    @jax.jit
    def compute_mean(key):
        u = [jax.random.uniform(k, (n,), dtype) for k in jax.random.split(key)]
        return f(jax.numpy, name, u).mean()

    key = jax.random.key(1)
    return lambda: compute_mean(key).block_until_ready()


def make_jax_function(formula, *arrays):
    """Return a job that applies `formula` to the columns of `arrays`, which are converted first."""
    jax = load_jax()
    function = jax.jit(functools.partial(apply_to_columns, jax.numpy, formula))
    inputs = [jax.numpy.asarray(array) for array in arrays]
    return lambda: function(*inputs).block_until_ready()
