"""Low rank, complex manifolds and poses beside their peers, in float64.

Every solver goes from the same start until it has closed all but 1e-10 of the gap to the least
value; with poses, until it is within a millionth of that. Our default, which goes on to its
verdict, is timed too.
"""

import functools
import resource
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.sparse
from jax import Array
lazy import pymanopt  # It loads PyTorch, which would count as our memory.

import jaxopt_rbo as rbo
from examples import large_completion, phase_sync, pose_graph
from experiments import report
from experiments.benchmarks.measure import fastest, in_new_process

_PATIENCE = 30.0
"""The most seconds for a peer in Python."""

Peer = Callable[[float], Callable[[], Any]]
"""From a target to a run, which returns the value that it reached."""


class Below(rbo.core.Termination):
    target: float

    def is_done(self, oracle: Any, state: Any) -> tuple[Array, None]:
        return state.value <= self.target, None


class Case(NamedTuple):
    fn: Callable[..., Any]
    start: Any
    args: Any
    manifold: rbo.Manifold
    peers: dict[str, Peer]
    call: Callable[..., rbo.Solution] = rbo.minimize

    def gap(self, least: Array) -> Array:
        if self.call is rbo.least_squares:
            return 1e-6 * least  # Its start is so poor that a share of that gap would be large.
        return 1e-10 * (self.fn(self.start, *self.args) - least)


class _ArrivedError(Exception):
    """Pymanopt has no stopping rule for a value."""


def with_pymanopt(manifold: Any, start: Any, cost: Any, *derivatives: Any) -> dict[str, Peer]:
    """Its solvers, given a Euclidean gradient and perhaps a Hessian product."""

    def run(solver: Any, seconds: float, target: float) -> float:
        def watched(*point: Any) -> float:
            if (value := cost(*point)) <= target:
                raise _ArrivedError
            return value

        wrapped = map(pymanopt.function.numpy(manifold), (watched, *derivatives), strict=True)
        names = "cost", "euclidean_gradient", "euclidean_hessian"
        problem = pymanopt.Problem(manifold, **dict(zip(names, wrapped, strict=False)))
        limits = {"min_gradient_norm": 0, "min_step_size": 0, "max_iterations": 10**5}
        try:
            optimiser = solver(max_time=seconds, max_cost_evaluations=10**6, verbosity=0, **limits)
            return optimiser.run(problem, initial_point=start).cost
        except _ArrivedError:
            return target

    def peer(name: str) -> Peer:
        solver = getattr(pymanopt.optimizers, name)
        return lambda target: functools.partial(run, solver, _PATIENCE, target)

    names = ("ConjugateGradient", "TrustRegions")[: len(derivatives)]
    return {f"Pymanopt {name}": peer(name) for name in names}


def with_optax(fn: Callable[..., Array], start: Any, args: Any) -> Peer:
    start, args = jax.device_put((start, args))

    @jax.jit
    def run(start: Any, args: Any, target: float) -> Array:
        tx, loss = optax.lbfgs(), lambda x: fn(x, *args)

        def step(carry: Any) -> Any:
            value, grad = optax.value_and_grad_from_state(loss)(carry[0], state=carry[1])
            updates, state = tx.update(grad, *carry[::-1], value=value, grad=grad, value_fn=loss)
            return optax.apply_updates(carry[0], updates), state

        def goes_on(carry: Any) -> Array:
            read = functools.partial(optax.tree.get, carry[1])
            return (read("value") > target) & (read("count") < 2000)

        end = jax.lax.while_loop(goes_on, step, (start, tx.init(start)))
        return optax.tree.get(end[1], "value")

    return lambda target: functools.partial(
        run.lower(start, args, target).compile(), start, args, target
    )


def completion(condition: float, size: int = 5000, count: int = 10**6) -> Case:
    (left, right), _, data = large_completion.make_problem(size, 10, count, condition)
    rows, columns, seen = data
    pattern = scipy.sparse.csr_array((seen, (rows, columns)), (size, size))
    kept: dict[str, Any] = {"u": None}

    def errors(u: Any, s: Any, vt: Any) -> np.ndarray:
        if kept["u"] is not u:
            pair = (u * s).take(rows, 0), np.ascontiguousarray(vt.T).take(columns, 0)
            kept.update(u=u, errors=np.einsum("ij,ij->i", *pair) - seen)
        return kept["errors"]

    def gradient(u: Any, s: Any, vt: Any) -> tuple[np.ndarray, ...]:
        pattern.data = errors(u, s, vt)
        across = pattern @ vt.T
        return across * s, np.sum(u * across, 0), (pattern.T @ u * s).T

    (first, upper), (second, other) = np.linalg.qr(left), np.linalg.qr(right)
    u, values, vt = np.linalg.svd(upper @ other.T)
    peers = with_pymanopt(
        pymanopt.manifolds.FixedRankEmbedded(size, size, 10),
        (first @ u, values, vt @ second.T),
        lambda *point: np.sum(errors(*point) ** 2) / 2,
        gradient,
    )
    job = large_completion.misfit, (left, right), data
    return Case(*job, rbo.LowRank(), peers | {"optax.lbfgs": with_optax(*job)})


def subspace(rows: int, columns: int) -> Case:
    rng = np.random.default_rng(0)
    noise, start = (
        rng.normal(size=(rows, rows, 2)) @ [1, 1j],
        rng.normal(size=(rows, columns, 2)) @ [1, 1j],
    )
    matrix, start = (noise + noise.conj().T) / rows**0.5, np.linalg.qr(start)[0]
    peers = with_pymanopt(
        pymanopt.manifolds.ComplexGrassmann(rows, columns),
        start,
        lambda x: -np.vdot(x, matrix @ x).real,
        lambda x: -2 * (matrix @ x),
        lambda x, u: -2 * (matrix @ u),
    )

    def energy(x: Array, matrix: Array) -> Array:
        return -jnp.vdot(x, matrix @ x).real

    return Case(energy, start, (matrix,), rbo.Grassmann(), peers)


def phases(count: int) -> Case:
    start, _, edges = phase_sync.make_problem(count)
    matrix = scipy.sparse.csr_array((edges[2], edges[:2]), (count, count))
    matrix = (matrix + matrix.conj().T).tocsr()
    peers = with_pymanopt(
        pymanopt.manifolds.ComplexCircle(count),
        start,
        lambda z: -np.vdot(z, matrix @ z).real / 2,
        lambda z: -(matrix @ z),
        lambda z, u: -(matrix @ u),
    )
    return Case(phase_sync.disagreement, start, edges, rbo.ComplexCircle(), peers)


def poses(count: int) -> Case:
    start, _, edges = pose_graph.make_problem(count)

    def value(x: Array, *edges: Array) -> Array:
        return jnp.stack([jnp.sum(part**2) for part in pose_graph.errors(x, *edges)]).sum() / 2

    def peer(target: float) -> Callable[[], Array]:
        run, _ = compiled(Case(value, start, edges, pose_graph.POSES, {}), target)
        return lambda: run().value

    peers: dict[str, Peer] = {"rbo.minimize": peer}
    return Case(pose_graph.errors, start, edges, pose_graph.POSES, peers, rbo.least_squares)


def compiled(case: Case, target: float | None) -> tuple[Callable[[], rbo.Solution], float]:
    """Our run to the target, or else to its verdict; and the seconds that compiling took."""
    stop, inputs = (
        None if target is None else Below(target),
        jax.device_put((case.start, case.args)),
    )
    traced = jax.jit(
        functools.partial(
            case.call, case.fn, manifold=case.manifold, termination=stop, max_steps=30_000
        )
    )
    program, seconds = report.timed(lambda: traced.lower(*inputs).compile())
    return functools.partial(program, *inputs), seconds


CASES: dict[str, Callable[[], Case]] = {
    "completion, condition 1": functools.partial(completion, 1),
    "completion, condition 100": functools.partial(completion, 100),
    "complex subspace, 100 x 5": functools.partial(subspace, 100, 5),
    "complex subspace, 1,000 x 50": functools.partial(subspace, 1000, 50),
    "1,000 phases": functools.partial(phases, 1000),
    "100,000 phases": functools.partial(phases, 100_000),
    "10,000 poses": functools.partial(poses, 10_000),
}


def _timed(run: Callable[[], Any]) -> tuple[Any, float]:
    result, seconds = report.timed(run)
    return result, min(seconds, fastest(run, 3)) if seconds < 2 else seconds


def measure(name: str) -> list[str]:
    jax.config.update("jax_enable_x64", True)
    case = CASES[name]()
    end, default = _timed(compiled(case, None)[0])
    if not end.converged:
        raise RuntimeError(f"{name} ended {end.status}.")
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    target = float(end.value + case.gap(end.value))
    run, compiling = compiled(case, target)
    _, ours = _timed(run)

    def rivals() -> Iterator[tuple[float, str]]:
        for peer, make in case.peers.items():
            reached, seconds = _timed(make(target))
            # A peer that gives up counts with the time that it has spent.
            yield seconds, peer if reached <= target else f"{peer}, unfinished"

    best, winner = min(rivals())
    times = (f"{seconds:.3g}" for seconds in (default, ours, compiling, best))
    return [name, *times, winner, f"{best / ours:.1f}", f"{megabytes:.0f}"]


def main(seeds: int) -> None:
    report.print_table(
        "Low rank, complex manifolds and poses, in seconds",
        ["problem", "default", "to the target", "compiling", "peer", "best peer", "ratio", "MB"],
        [in_new_process(measure, name) for name in CASES],
    )
