"""What the Hessian says about a point: the Newton step, and the directions to distrust."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.linalg.branching import fori_loop, scan, when, while_loop
from jaxopt_rbo.linalg.cg import CGFlag, cg, probe_tolerance
from jaxopt_rbo.linalg.curvature import Curvature, Factorisation, Hessian, factorise
from jaxopt_rbo.linalg.dense import divide, dot, matmul, noise, norm

_PASSES = 3
_STEEPENING_STEPS = 4


class NewtonModel(NamedTuple):
    """A direction that does not exist is zero."""

    inverse: Curvature
    units: Array
    """A step divided by these has no units, and its square is of the size of a change of value."""
    step: Array
    gain: Array
    """Twice the decrease that the model expects of the step."""
    firm_gain: Array
    """The share of that which rests on curvature above the error of the products."""
    firm_inverse: Curvature | None
    """The inverse on those directions alone, where it is known."""
    downhill: Array
    """Directions of negative curvature, as rows."""
    level: Array
    """A direction whose curvature is lost in the error of the products."""
    valley: Array
    """The Newton step from a second look at those directions, which is only worth a trial."""
    flat: Array
    """The unknowns with no curvature at all."""
    pinned: Array
    """The unknowns that the step leaves alone, since rounding would undo their share of it."""
    calls: PyTree


def dense_model(
    hessian: Hessian, grain: Array, gradient: Array, fallback: Array, modest: Array, value: Array
) -> NewtonModel:
    """From the whole Hessian.

    Args:
        hessian: the products.
        grain: for each unknown, the longest step that rounding spoils.
        gradient: that at the point of the products.
        fallback: the units of unknowns with no curvature.
        modest: a bound on the units, for a second look at negative curvature. An unknown that
            hardly matters has a huge unit, and swamps every eigenvector.
        value: the size of the objective there.
    """
    matrix, calls = hessian.matrix(gradient.size, gradient.dtype)
    flat = jnp.all(matrix == 0, 1)
    # A slope with no curvature gets a step of its unit, and must not look like a symmetry.
    matrix += jnp.diag(jnp.where(flat & (gradient != 0), (1 / fallback) ** 2, 0))
    (factor, units, spectrum, weak), pinned = _factorise_free(
        matrix, hessian, grain, gradient, fallback, value
    )
    slopes, firm = matmul(factor, gradient), jnp.where(weak[:, None], 0, factor)
    level = matmul(jnp.where(weak, noise(gradient.size, gradient.dtype), 0), factor)
    negative = ~weak & (spectrum < 0)

    def in_modest_units(_: PyTree) -> tuple[Array, Array]:
        scale = jnp.minimum(units, modest)
        values, vectors = jnp.linalg.eigh(scale[:, None] * matrix * scale[None])
        rows, stiff = vectors.T * scale[None], values > -values[0]
        return rows[0], jnp.where(stiff, jax.lax.rsqrt(values), 0)[:, None] * rows

    other, firm = when(negative[0], in_modest_units, (jnp.zeros_like(gradient), firm))
    downhill = jnp.stack([jnp.where(negative[0], factor[0], 0), other])
    downhill = jnp.where(matmul(downhill, gradient)[:, None] > 0, -downhill, downhill)

    def second_look(_: PyTree) -> tuple[Array, PyTree]:
        # Rounding is relative to each product, so in the basis W it hides far less.
        products, more = hessian.times(factor)
        values, vectors = jnp.linalg.eigh(matmul(products, factor.T))
        weights = matmul(slopes, vectors) / jnp.maximum(jnp.abs(values), 4 * hessian.error)
        return -matmul(matmul(vectors, weights), factor), jax.tree.map(jnp.add, calls, more)

    valley = jnp.zeros_like(gradient)
    if hessian.batches:
        valley, calls = when(jnp.any(weak), second_look, (valley, calls))
    gains = dot(slopes, slopes), dot(slopes, jnp.where(weak, 0, slopes))
    # Where they promise nothing, weak directions are symmetries, and steps would only drift there.
    idle = weak & (gains[0] - gains[1] <= jnp.finfo(value.dtype).eps * value)
    kept = jnp.where(idle[:, None], 0, factor)
    step = -matmul(slopes, kept)
    inverse, firm_inverse = (Curvature(rows, jnp.bool_(True)) for rows in (kept, firm))
    return NewtonModel(
        inverse, units, step, *gains, firm_inverse, downhill, level, valley, flat, pinned, calls
    )


def _factorise_free(
    matrix: Array, hessian: Hessian, grain: Array, gradient: Array, fallback: Array, value: Array
) -> tuple[Factorisation, Array]:
    """The factorisation for the unknowns that can move, and those that cannot.

    An unknown with a large offset, such as a date, may be as close as its last digit allows. The
    gain that it still promises must not hide what the others have left.
    """

    def attempt(carry: PyTree) -> PyTree:
        passes, _, pinned = carry
        coupled = ~(pinned[:, None] | pinned[None]) | jnp.eye(len(matrix), dtype=bool)
        found = factorise(jnp.where(coupled, matrix, 0), hessian.error, fallback)
        found = found._replace(factor=jnp.where(pinned[None], 0, found.factor))
        slopes = matmul(found.factor, gradient)
        step = -matmul(slopes, found.factor)
        matters = jnp.abs(gradient * step) > jnp.finfo(value.dtype).eps * value
        alone = gradient / jnp.diagonal(matrix)
        # Near an inflection the joint step is wild, and the rounding of a date would excuse it.
        gain = dot(slopes, slopes)
        wild = (gain > 2 * value) & (gain <= jnp.sum((grain / found.units) ** 2))
        lost = matters & (jnp.abs(alone) <= grain) & (wild | (jnp.abs(step) <= grain))
        again = jnp.any(lost) & (passes + 1 < _PASSES) & ~jnp.any(found.weak | (found.spectrum < 0))
        return jnp.where(again, passes + 1, _PASSES), found, pinned | (lost & again)

    none = jnp.zeros(len(matrix), bool)
    start = jnp.int32(0), Factorisation(matrix, fallback, fallback, none), none
    return while_loop(lambda carry: carry[0] < _PASSES, attempt, start)[1:]


def diagonal_model(
    hessian: Hessian,
    gradient: Array,
    fallback: Array,
    modest: Array,
    scaled: tuple[Curvature, Array, PyTree],
    budget: Array,
) -> NewtonModel:
    """From an equilibrated model and two solves by CG of at most `budget` products each.

    The first solve is for a random vector, since CG from the gradient can miss a saddle. It also
    shows how ill-conditioned the Hessian is, and so how far the second must go for the Newton step.
    """
    inverse, flat, calls = scaled
    units = jnp.where(flat, fallback, inverse.factor)
    inverse, size = inverse._replace(factor=units), gradient.size
    flat = flat if hessian.held is None else flat & ~hessian.held
    sides = jnp.where(flat[None], 0, jnp.stack([noise(size, units.dtype) / units, -gradient]))

    def solve(carry: tuple[Array, PyTree], b: Array) -> tuple[tuple[Array, PyTree], PyTree]:
        rtol, calls = carry
        found = cg(
            hessian.product,
            b,
            rtol=jnp.maximum(rtol, 100 * hessian.error),
            max_steps=budget,
            project=hessian.project,
            precondition=inverse.apply,
            units=units,
            calls=calls,
        )
        enough = jnp.where(found.flag == CGFlag.SOLVED, 0.3 * jax.lax.rsqrt(found.condition), 0)
        return (jnp.maximum(rtol, enough), found.calls), (found.x, found.direction, found.flag)

    first = jnp.asarray(probe_tolerance(size), units.dtype), calls
    (_, calls), (solutions, last, flags) = scan(solve, first, sides)
    negative = flags == CGFlag.INDEFINITE
    downhill = jnp.where(negative[1], last[1], jnp.where(negative[0], last[0], 0))
    level = jnp.where(flat, units, jnp.where(flags[0] == CGFlag.SINGULAR, last[0], 0))
    # Where CG has met no positive curvature at all, the diagonal's step stands in.
    plain = -inverse.apply(gradient)
    step = jnp.where(flat | jnp.all(solutions[1] == 0), plain, solutions[1])
    gain = jnp.where(jnp.any(flags == CGFlag.NON_FINITE), jnp.nan, -dot(gradient, step))

    def steepen(carry: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
        def one(calls: PyTree, scale: Array) -> tuple[PyTree, Array]:
            return _steepened(hessian, downhill, scale, calls)

        return scan(one, carry[1], jnp.stack([units, jnp.minimum(units, modest)]))[::-1]

    rows, calls = when(jnp.any(negative), steepen, (jnp.zeros_like(sides), calls))
    rows = jnp.where(matmul(rows, gradient)[:, None] > 0, -rows, rows)
    pinned = jnp.zeros_like(flat)
    return NewtonModel(
        inverse, units, step, gain, gain, None, rows, level, 0 * step, flat, pinned, calls
    )


def _steepened(
    hessian: Hessian, direction: Array, units: Array, calls: PyTree
) -> tuple[PyTree, Array]:
    """`calls` with those that it makes, and a direction of more negative curvature in these units.

    CG stops at the first such direction, which may be nearly random and gain too little to show.
    Each step here minimises the Rayleigh quotient in the plane of its gradient.
    """

    def step(_: Array, carry: PyTree) -> PyTree:
        z, image, across, calls = carry
        across = divide(across, norm(across))
        product, more = hessian.product(hessian.project(units * across))
        other = units * hessian.project(product)
        angle = jnp.arctan2(-2 * dot(z, other), dot(across, other) - dot(z, image)) / 2
        z, image = (
            jnp.cos(angle) * a + jnp.sin(angle) * b for a, b in ((z, across), (image, other))
        )
        return z, image, image - dot(z, image) * z, jax.tree.map(jnp.add, calls, more)

    start = 0 * direction, 0 * direction, direction / units, calls
    z, *_, calls = fori_loop(0, _STEEPENING_STEPS, step, start)
    return calls, units * z
