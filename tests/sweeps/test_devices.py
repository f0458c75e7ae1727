"""Several devices, several hosts, and programs for accelerators."""

import os
import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_rbo as rbo
from tests.pages import ROOT

GRID = """
import jax.numpy as jnp, numpy as np, jaxopt_rbo as rbo

def run(a, sign):
    sol = rbo.minimize(lambda x: (x - a * (1 if sign == "+" else -1)) ** 2, 0.0)
    return sol.x, sol.converged, HOST

grid = rbo.sweep(run, a=np.arange(7.0), sign=["+", "-"], checkpoint=DIRECTORY)
assert grid.results[1].all()
assert np.allclose(grid.results[0], np.outer(range(7), [1, -1]), atol=1e-4)
"""

HOSTS = (
    """
import sys, jax
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
HOST, DIRECTORY = jax.process_index(), None
"""
    + GRID
    + """
assert np.bincount(grid.results[2].ravel()).tolist() == [7, 7]
HOST, DIRECTORY = 0, sys.argv[3]
"""
    + 2 * GRID
    + """
assert rbo.sweep(lambda a: 2 * a, a=[4]).results == [8]
"""
)

DEVICES = (
    "HOST, DIRECTORY = 0, None"
    + GRID
    + """
import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec
assert jax.device_count() == 3
assert np.array_equal(rbo.sweep(lambda a: a + 1, a=range(1000)).results, np.arange(1, 1001))

rng = np.random.default_rng(0)
inputs = rng.normal(size=(2, 30_000, 20)).astype("float32")
targets = inputs @ rng.normal(size=20) + 50 * rng.normal(size=(2, 30_000))
data = [*inputs, *targets.astype("float32")]
problem = rbo.Bilevel(
    lambda x, y, a, b, c, d: jnp.mean((b @ y - d) ** 2),
    lambda x, y, a, b, c, d: jnp.mean((a @ y - c) ** 2) + jnp.exp(x) * y @ y,
)
solve = jax.jit(lambda data: rbo.solve(problem, 0.0, jnp.zeros(20), data))
mesh = jax.make_mesh((3,), ("rows",), (AxisType.Auto,))
sharded = jax.device_put(data, NamedSharding(mesh, PartitionSpec("rows")))
program = solve.lower(sharded).compile()
assert "all-reduce" in program.as_text() and "all-gather" not in program.as_text()
spread, whole = program(sharded), solve(data)
assert spread.converged and np.allclose(spread.y, whole.y, atol=1e-2)
"""
)


def start(script, *args, devices):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    command = [sys.executable, "-c", script, *map(str, args)]
    return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)


def finish(*processes):
    try:
        errors = [process.communicate(timeout=300)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes), "\n".join(errors)


def test_a_grid_that_does_not_divide_and_sharded_data_on_three_devices():
    finish(start(DEVICES, devices=3))


@pytest.mark.parametrize("part", ["shard_map", "not shard_map"])
def test_shardings_are_kept_on_four_devices(part, sampling):
    command = [sys.executable, "-m", "pytest", "-q", "tests/four_devices.py", "-k", part, *sampling]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_two_hosts_share_the_lanes_and_a_checkpoint(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    finish(*(start(HOSTS, address, host, tmp_path, devices=2) for host in range(2)))


def spread(x, data):
    return -jnp.sum((data @ x) ** 2)


@jax.custom_jvp
def ruled(a, b):
    return a @ b


ruled.defjvps(lambda da, _, a, b: da @ b, lambda db, _, a, b: a @ db)
STIEFEL = rbo.Stiefel()
PROBLEM = rbo.Bilevel(
    lambda x, y, data: spread(y @ x, data),
    lambda x, y, _: jnp.sum((y - x @ x.T) ** 2),
    STIEFEL,
    rbo.SPD(),
)
FAMILIES = {
    "bilevel": lambda x, d: rbo.solve(PROBLEM, x, d, (d,)),
    "double loop": lambda x, d: rbo.solve(PROBLEM, x, d, (d,), solver=rbo.adarhd()),
    "stochastic": lambda x, d: rbo.solve(PROBLEM, x, d, batches=d[None]),
    "derivative": jax.grad(lambda x, d: rbo.minimize(spread, x, (d,), manifold=STIEFEL).x.sum(), 1),
    "custom rule": jax.grad(
        lambda x, d: rbo.minimize(
            lambda x, d: spread(jnp.linalg.qr(ruled(d, x))[0], d), x, (d,)
        ).x.sum(),
        1,
    ),
    "retraction": jax.grad(lambda x, d: STIEFEL.retract(x, x).sum() + STIEFEL.nearest(x).sum()),
    "unrolled": jax.grad(
        lambda x, d: (
            rbo.minimize(
                spread,
                x,
                (d,),
                manifold=STIEFEL,
                solver=optax.sgd(0.1),
                max_steps=2,
                unroll=True,
                tol=0,
            ).value
        )
    ),
    "adam": lambda x, d: rbo.minimize(spread, x, (d,), manifold=STIEFEL, solver=optax.adam(0.1)),
    "newton": lambda x, d: rbo.minimize(
        spread, x, (d,), manifold=STIEFEL, solver=rbo.structured_newton(rbo.natural.Probed(1, 1))
    ),
    "homotopy": lambda x, d: rbo.minimize(spread, x, (d,), manifold=STIEFEL, solver=rbo.slgh()),
    "search": lambda x, d: rbo.search(spread, x, (d,), manifold=STIEFEL),
    "inference": lambda x, d: rbo.infer(spread, x, (d,)),
    "networks": lambda x, d: (tx := rbo.kronecker_ngd(0.1)).update(x, tx.init(x)),
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("off", [("products", "lanes"), ()], ids=["there", "from a CPU"])
def test_each_family_lowers_with_no_host_call_and_no_rounded_product(family, off, without):
    shapes = (jax.ShapeDtypeStruct(shape, np.float32) for shape in [(6, 2), (6, 6)])
    with jax.enable_x64(False), without(*off):
        run = jax.jit(lambda *args: jax.tree.leaves(FAMILIES[family](*args)))
        text = jax.export.export(run, platforms=["cuda", "tpu"])(*shapes).mlir_module()
    assert "callback" not in text
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products
    assert all("[HIGHEST, HIGHEST]" in product for product in products)
