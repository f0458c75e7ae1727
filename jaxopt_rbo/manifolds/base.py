"""The contract that every manifold fulfils."""

import abc
import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from jaxopt_rbo.linalg.complex import from_parts, is_complex, to_parts
from jaxopt_rbo.linalg.dense import beside, dot, is_half, safe_sqrt, widened
from jaxopt_rbo.linalg.keys import as_key
from jaxopt_rbo.linalg.meshes import in_automatic_axes, spec_of
from jaxopt_rbo.programs.descriptions import signature_of

Shape = tuple[int, ...]

ROUGH_TOLERANCE = 2**-5
"""Four times what bfloat16 can do to a product of two entries."""
_ROUGH = jax.make_user_context(False)
_ARRAYS = ("x", "y", "u", "v")
_NO_POINT = ("contains", "dist", "frame", "inner", "norm", "squared_dist", "squared_gap")
"""The methods whose result is neither a point nor a tangent vector."""


class Frame(eqx.Module):
    """Coordinates around one point, in which the metric is the plain dot product.

    Solvers see a manifold only through its frames. Coordinates have the shape of the point, and
    those of tangent vectors may fill only a subspace. A frame holds whatever factorisation its
    methods share.
    """

    point: Array

    @abc.abstractmethod
    def project(self, m: Array) -> Array:
        """The nearest coordinates that stand for a tangent vector."""

    @abc.abstractmethod
    def tangent(self, m: Array) -> Array:
        """The tangent vector with the (projected) coordinates `m`."""

    @abc.abstractmethod
    def coordinates(self, u: Array) -> Array:
        """The coordinates of the tangent vector `u`."""

    @abc.abstractmethod
    def pull(self, euclidean: Array) -> Array:
        """The transpose of `tangent`. Projected, it turns a Euclidean gradient into coordinates."""

    @abc.abstractmethod
    def bend(self, m: Array) -> Array:
        """The quadratic term of the geodesic `point + tangent(m) + bend(m) + O(m^3)`."""

    @abc.abstractmethod
    def retract(self, m: Array) -> Array:
        """The manifold's retraction of `tangent(m)`."""

    @abc.abstractmethod
    def extent(self) -> Array:
        """Coordinates as large as the point itself: rounding moves it by about eps times these."""

    def mirror(self, step: Array, m: Array) -> Array:
        """Convert m between this frame and the one at `retract(step)`, if that step reflected."""
        return m

    def tempered(self, m: Array, error: Array) -> Array:
        """m, shrunk along directions that only a point nearer than `error` to a minimum can trust.

        The map is symmetric, and L-BFGS applies it on both sides of its first guess.
        """
        return m

    def is_sound(self) -> Array | bool:
        """Whether the point is on the manifold, where rounding can take a retraction off it."""
        return True

    def curvature(self, euclidean: Array) -> Callable[[Array], Array]:
        """What the manifold's bending adds to the Hessian of a function with this gradient."""
        slope = jax.grad(lambda m: dot(euclidean, self.bend(m)))
        return jax.linearize(slope, jnp.zeros_like(self.point))[1]


class Recast(NamedTuple):
    """Another manifold, which does the work for points that are not one real array."""

    manifold: Manifold
    encode: Callable[[Any, str], Array]
    """Takes a point or a tangent vector, and its name."""
    decode: Callable[[Array], Any]


class Manifold(eqx.Module):
    """A Riemannian manifold whose points are the last `ndim` axes of an array.

    Leading axes broadcast: `inner`, `norm`, `dist` and `contains` give one result per point. To a
    solver, an array of points is one point of the product manifold.

    Subclass `EmbeddedManifold` if the metric is the ambient dot product. Otherwise subclass this,
    with a `Frame` of your own.
    """

    ndim: ClassVar[int]
    requirement: ClassVar[str]
    """What a point must satisfy, as error messages say it."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        parameters = list(signature_of(cls.__init__).parameters.values())
        positional = [p for p in parameters[1:] if p.kind < p.KEYWORD_ONLY]
        if len(args) > len(positional) and not any(p.kind == p.VAR_POSITIONAL for p in positional):
            raise TypeError(f"{cls.__name__}() takes no dimensions: it reads them from each point.")
        return super().__new__(cls)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _convert_inputs(cls)

    @abc.abstractmethod
    def frame(self, x: Array) -> Frame:
        """Orthonormal coordinates around x."""

    @abc.abstractmethod
    def contains(self, x: Array) -> Array:
        """Whether x is on the manifold, up to rounding."""

    @abc.abstractmethod
    def project(self, x: Array, u: Array) -> Array:
        """The tangent vector at x nearest to u."""

    @abc.abstractmethod
    def retract(self, x: Array, u: Array) -> Array:
        """A cheap map from the tangent space to the manifold; it is `exp` to first order."""

    @abc.abstractmethod
    def dimension(self, shape: Shape) -> int:
        """The intrinsic dimension of an array of points of this shape."""

    @abc.abstractmethod
    def random_point(self, key: Array, shape: Shape, dtype: DTypeLike = float) -> Array:
        """A random array of points."""

    def nearest(self, x: Array) -> Array:
        """The point of the manifold nearest to any array, in float32 or float64.

        Where the nearest would lie on an edge that the manifold lacks, it is just inside.
        """
        raise self._no_formula("the nearest point", "Define its method nearest.")

    def in_parts(self) -> Manifold:
        """The manifold of complex points, with their two parts on a new last axis."""
        raise TypeError(
            f"{type(self).__name__} takes only real points. Euclidean, Sphere, Stiefel, Grassmann, "
            "SPD and ComplexCircle take complex ones."
        )

    def for_shape(self, shape: Any) -> tuple[Manifold, Shape]:
        """The manifold that holds points of this shape in one array, and that array's shape."""
        return self, tuple(np.atleast_1d(shape).tolist())

    def check_shape(self, shape: Shape, name: str) -> None:
        """Raise if an array of this shape cannot hold points."""
        if len(shape) < self.ndim:
            raise ValueError(
                f"{name} has shape {shape}, but a point on {type(self).__name__} has "
                f"{self.ndim} {'axis' if self.ndim == 1 else 'axes'}: {self.requirement}."
            )

    def require(self, point: Array, name: str) -> None:
        """Raise if a concrete point is off the manifold."""
        if is_false(jnp.all(jnp.isfinite(point))):
            raise ValueError(f"{name} holds NaN or infinity.")
        if is_false(jnp.all(self.contains(point))):
            kind, advice = type(self).__name__, ""
            if type(self).nearest is not Manifold.nearest:
                advice = " The manifold's method nearest(x) gives the nearest point that is."
            raise ValueError(f"{name} is not on {kind}: {self.requirement}.{advice}")

    def inner(self, x: Array, u: Array, v: Array) -> Array:
        """The metric at x."""
        frame = self.frame(x)
        return self._sum(frame.coordinates(u) * frame.coordinates(v))

    def norm(self, x: Array, u: Array) -> Array:
        """The length of a tangent vector."""
        return safe_sqrt(self.inner(x, u, u))

    def gradient(self, x: Array, u: Array) -> Array:
        """The Riemannian gradient of a function for which `jax.grad` gives u at x."""
        frame = self.frame(x)
        return frame.tangent(frame.project(frame.pull(u)))

    def transport(self, x: Array, y: Array, u: Array) -> Array:
        """Carry u from the tangent space at x to the one at y."""
        return self.project(y, u)

    def exp(self, x: Array, u: Array) -> Array:
        """The end of the geodesic that leaves x with velocity u."""
        raise self._no_formula("exp", "Use retract.")

    def log(self, x: Array, y: Array) -> Array:
        """The shortest u with `exp(x, u) == y`."""
        raise self._no_formula("log", "project(x, y - x) agrees with it to first order.")

    def squared_dist(self, x: Array, y: Array) -> Array:
        """The squared geodesic distance. Unlike `dist(x, y) ** 2` it is smooth at x = y."""
        raise self._no_formula("the distance", "Near x it is close to the norm of y - x.")

    def dist(self, x: Array, y: Array) -> Array:
        """The geodesic distance."""
        return safe_sqrt(self.squared_dist(x, y))

    def squared_gap(self, x: Array, y: Array) -> Array:
        """`squared_dist`; or where that has no formula, something that is close to it nearby."""
        try:
            return self.squared_dist(x, y)
        except NotImplementedError:
            return self._sum((x - y) ** 2)

    def random_tangent(self, key: Array, x: Array) -> Array:
        """A standard normal tangent vector at x."""
        frame = self.frame(x)
        return frame.tangent(frame.project(jax.random.normal(key, x.shape, x.dtype)))

    def _recast(self, arguments: dict[str, Any]) -> Recast | None:
        return self._as_complex() if is_complex(arguments) else None

    def _as_complex(self) -> Recast:
        return Recast(self.in_parts(), lambda z, name: to_parts(widened(z, name)), from_parts)

    def _random_complex(self, key: Array, shape: Shape, dtype: DTypeLike) -> Array:
        real = jnp.finfo(jax.dtypes.canonicalize_dtype(dtype)).dtype
        return from_parts(self.in_parts().random_point(key, (*shape, 2), real))

    def _sum(self, a: Array, keepdims: bool = False) -> Array:
        """Sum over the axes of one point."""
        return jnp.sum(a, axis=tuple(range(-self.ndim, 0)), keepdims=keepdims)

    def _check_square(self, shape: Shape, name: str) -> None:
        if len(shape) < 2 or shape[-2] != shape[-1]:
            kind = type(self).__name__
            raise ValueError(f"{name} has shape {shape}, but a point on {kind} is a square matrix.")

    def _no_formula(self, what: str, advice: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} has no formula for {what}. {advice}")


def membership_tolerance(x: Array) -> float:
    """How far off a point may be. Points made in float32 pass in float64 too."""
    if _ROUGH.value:
        return ROUGH_TOLERANCE
    return 1e-5 if x.dtype == jnp.float64 else 1e-4


def roughly(wanted: bool = True) -> contextlib.AbstractContextManager[Any]:
    """In this block, `contains` allows for the rounding of half precision."""
    return _ROUGH(wanted or _ROUGH.value)


def just_above_zero(size: Array) -> Array:
    """A positive number that is negligible beside this size, or beside 1 if that is zero."""
    return jnp.finfo(size.dtype).eps * jnp.where(size > 0, size, 1)


def is_false(condition: Array) -> bool:
    """Whether a condition is known to fail. A traced one is not."""
    return not isinstance(condition, jax.core.Tracer) and not condition


def _convert_inputs(cls: type) -> None:
    """Make the public methods accept lists, integers and NumPy arrays, and check point shapes."""
    for name, method in list(vars(cls).items()):
        if name.startswith("_") or not inspect.isfunction(method):
            continue
        signature = signature_of(method)
        takes_arrays = {"x", "key"} & signature.parameters.keys()
        if takes_arrays and not getattr(method, "__isabstractmethod__", False):
            setattr(cls, name, _converting(method, signature))


def _check_broadcast(arrays: dict[str, Array]) -> None:
    shapes = {name: array.shape for name, array in arrays.items()}
    try:
        np.broadcast_shapes(*shapes.values())
    except ValueError:
        raise ValueError(
            f"The arguments must have one shape, or broadcast; got {shapes}."
        ) from None


@functools.cache
def _compiled(method: Callable[..., Any]) -> Callable[..., Any]:
    return eqx.filter_jit(method)


def _spec_beside(x: Array, result: Any) -> PartitionSpec:
    """A point or a vector is sharded as x is, and a number for each point as the points are."""
    if not eqx.is_array(result) or x.shape[: result.ndim] != result.shape:
        return PartitionSpec()
    return PartitionSpec(*tuple(spec_of(x))[: result.ndim])


def _through(recast: Recast, name: str, arguments: dict[str, Any]) -> Any:
    if name == "gradient" and is_complex(arguments["u"]):
        arguments["u"] = jnp.conj(widened(arguments["u"], "u"))
    arguments |= {n: recast.encode(a, n) for n, a in arguments.items() if n in _ARRAYS}
    result = getattr(recast.manifold, name)(**arguments)
    return result if name in _NO_POINT else recast.decode(result)


def _converting(method: Callable[..., Any], signature: inspect.Signature) -> Callable[..., Any]:
    @functools.wraps(method)
    def converted(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs).arguments
        self = arguments.pop(next(iter(arguments)))
        if "key" in arguments:
            arguments["key"] = as_key(arguments["key"], required=True)
        if (dtype := arguments.get("dtype")) is not None and is_half(np.empty(0, dtype)):
            return method(self, **(arguments | {"dtype": jnp.float32})).astype(dtype)
        if dtype is not None and is_complex(np.empty(0, dtype)):
            return self._random_complex(**arguments)
        if "x" not in arguments:
            return method(self, **arguments)
        given = {name: a for name, a in arguments.items() if name in _ARRAYS}
        if recast := self._recast(given):
            return _through(recast, method.__name__, arguments)
        is_rough = is_half(arguments["x"])
        arrays = {n: widened(a, n) for n, a in given.items()}
        for name, array in arrays.items():
            self.check_shape(array.shape, name)
        _check_broadcast(arrays)
        dtype, deepest = jnp.result_type(*arrays.values()), max(arrays.values(), key=jnp.ndim)
        # Outside a trace, one program is much faster than its operations one by one.
        is_traced = any(isinstance(a, jax.core.Tracer) for a in arrays.values())
        # A user's own method may read a global, which a compiled one would not read again.
        is_own = type(self).__module__.startswith("jaxopt_rbo.")
        call = _compiled(method) if is_own and not is_traced else method
        arguments |= {name: beside(a, deepest).astype(dtype) for name, a in arrays.items()}
        x = arguments["x"]
        specs = functools.partial(_spec_beside, x)
        with roughly(is_rough):
            result = in_automatic_axes(lambda named: call(self, **named), (arguments,), specs)
        if isinstance(x, jax.core.Tracer) or x.is_fully_replicated:
            return result
        is_point = getattr(result, "shape", None) == x.shape
        return jax.device_put(result, x.sharding) if is_point else result

    return converted


_convert_inputs(Manifold)
