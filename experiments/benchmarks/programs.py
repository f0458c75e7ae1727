"""The library inside a user's program: many plain calls, sharded weights and half precision."""

import os
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxopt_rbo as rbo
from experiments import report
from experiments.benchmarks.measure import in_new_process

CALLS = 500


def resident_megabytes() -> float:
    pages = int(Path("/proc/self/statm").read_text(encoding="ascii").split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def tune(k: int) -> rbo.Solution:
    """Fresh lambdas, over fresh data and a new number."""
    rng, weight = np.random.default_rng(k), 1e-3 * (1 + k)
    inputs = rng.normal(size=(2, 1000, 20))
    targets = inputs[..., 0] + 3 * rng.normal(size=(2, 1000))
    problem = rbo.Bilevel(
        lambda x, w: jnp.mean((inputs[1] @ w - targets[1]) ** 2) + weight * x**2,
        lambda x, w: jnp.mean((inputs[0] @ w - targets[0]) ** 2) + jnp.exp(x) * w @ w,
    )
    return rbo.solve(problem, 0.0, np.zeros(20))


def of_a_new_size(k: int) -> rbo.Solution:
    return rbo.minimize(lambda x: jnp.sum(jnp.cosh(x - 1)), np.zeros(2 + k), tol=1e-3)


def many_calls(different: bool) -> list[str]:
    compiled: list[str] = []

    def listen(event: str, duration_secs: float, **facts: Any) -> None:
        if event.endswith("backend_compile_duration") and "rbo_" in facts["fun_name"]:
            compiled.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    call = of_a_new_size if different else tune
    call(0)
    first, start, sizes = resident_megabytes(), time.perf_counter(), []
    for k in range(1, CALLS):
        call(k)
        sizes.append(resident_megabytes() - first)
    pace = 1e3 * (time.perf_counter() - start) / len(sizes)
    maps = Path("/proc/self/maps").read_bytes().count(b"\n")
    return [str(len(compiled)), f"{pace:.1f}", f"{sizes[98]:.0f}", f"{max(sizes):.0f}", f"{maps:,}"]


def megabytes_a_device(shape: tuple[int, int]) -> list[float]:
    """For a donated step on 24 weights whose rows are sharded: by Adam, and by ours."""
    jax.config.update("jax_num_cpu_devices", 4)
    rows = NamedSharding(jax.make_mesh((4,), ("rows",), (AxisType.Auto,)), PartitionSpec("rows"))
    params = jax.device_put([np.eye(*shape, dtype=np.float32)] * 24, rows)

    def measure(tx: optax.GradientTransformation) -> float:
        def step(params: Any, state: Any, gradients: Any) -> Any:
            updates, state = tx.update(gradients, state, params)
            return optax.apply_updates(params, updates), state

        lowered = jax.jit(step, donate_argnums=(0, 1)).lower(params, tx.init(params), params)
        sizes: Any = lowered.compile().memory_analysis()
        fresh = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        return (sizes.argument_size_in_bytes + sizes.temp_size_in_bytes + fresh) / 2**20

    return [measure(optax.adam(1e-3)), measure(rbo.riemannian(optax.adam(1e-3), rbo.Stiefel()))]


def trained(dtype: Any, rate: float) -> tuple[float, float]:
    """The loss and the distance from orthonormal after 10,000 steps of Adam."""
    rng, stiefel = np.random.default_rng(0), rbo.Stiefel()
    inputs = rng.normal(size=(1024, 128)).astype(np.float32)
    targets = inputs @ stiefel.nearest(rng.normal(size=(128, 16))) + 0.3 * rng.normal(
        size=(1024, 16)
    )
    tx = rbo.riemannian(optax.adam(rate), stiefel)

    def loss(w: Array) -> Array:
        return jnp.mean((inputs.astype(w.dtype) @ w - targets) ** 2)

    def step(_: int, carry: Any) -> Any:
        updates, state = tx.update(jax.grad(loss)(carry[0]), carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    start = stiefel.random_point(jax.random.key(0), (128, 16), dtype)
    end = jax.lax.fori_loop(0, 10_000, step, (start, tx.init(start)))[0].astype(np.float32)
    return float(loss(end)), float(np.linalg.norm(end.T @ end - np.eye(16)))


def main(seeds: int) -> None:
    labels = "`solve` with fresh lambdas", "`minimize` at a new size"
    report.print_table(
        f"{CALLS} plain calls",
        ["calls", "compiled", "ms a call", "MB added by 100", "most MB added", "memory maps"],
        [[label, *in_new_process(many_calls, bool(k))] for k, label in enumerate(labels)],
    )
    rows = []
    for shape in (4096, 64), (4096, 512), (1024, 1024):
        adam, ours = in_new_process(megabytes_a_device, shape)
        rows.append(["{} x {}".format(*shape), f"{adam:.0f}", f"{ours:.0f}", f"{ours / adam:.2f}"])
    header = ["each weight", "Adam", "`riemannian`", "ratio"]
    report.print_table("MB on each of four devices, for 24 Stiefel weights", header, rows)
    rows = []
    for rate in 1e-4, 1e-3, 1e-2:
        (full, _), (half, drift) = (trained(dtype, rate) for dtype in (jnp.float32, jnp.bfloat16))
        rows.append([f"{rate:g}", f"{full:.5f}", f"{half:.5f}", f"{drift:.1e}"])
    header = ["learning rate", "float32 loss", "bfloat16 loss", "its ‖WᵀW - I‖"]
    report.print_table("10,000 Adam steps on a 128 x 16 Stiefel weight", header, rows)
