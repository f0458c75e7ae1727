"""The one cache of compiled programs."""

import collections
import contextvars
import dataclasses
import functools
import gc
import threading
from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax
from jaxtyping import PyTree

from jaxopt_rbo.programs.descriptions import OpaqueError, callables_reached, describe
from jaxopt_rbo.programs.fingerprint import OWN_PREFIX
from jaxopt_rbo.programs.traced import Traced, filled, forget_traces, split

MAX_PROGRAMS = 32
"""Each holds hundreds of memory maps, and Linux ends a process that has 65,530."""
_SHARED_ENTRIES = 2**14
"""An array this large is passed once, though both objectives of a bilevel problem read it."""


_PROGRAMS: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
_RECENT: collections.deque[int] = collections.deque(maxlen=MAX_PROGRAMS)
_LOCK = threading.Lock()
_BODY: contextvars.ContextVar[Callable[..., PyTree]] = contextvars.ContextVar("body")
"""What the call in progress would trace. The cache must not hold that, since it holds data."""


def remembered[Result](key: Hashable, build: Callable[[], Result]) -> Result:
    """The program with this key. A new one takes the place of the one longest unused."""
    with _LOCK:
        if key in _PROGRAMS:
            _PROGRAMS.move_to_end(key)
            return _PROGRAMS[key]
    program = build()
    with _LOCK:
        _PROGRAMS[key] = program
        if is_full := len(_PROGRAMS) > MAX_PROGRAMS:
            _PROGRAMS.popitem(last=False)
    if is_full:
        gc.collect()  # Cycles keep an executable alive, and Python does not know its size.
    return program


def call_compiled[Result](
    name: str, program: Callable[..., Result], *args: PyTree, quick_to_trace: bool = False
) -> Result:
    """`jax.jit(program)(*args)`, with whatever is no array static, and never stale.

    The program is looked up by a description of its code and its static arguments. If there is
    none, it is traced again and looked up by that trace. So is one that is
    `quick_to_trace`, until its description recurs: a number in its code may change at every call.
    """
    classes: dict[type, None] = {}

    def note(node: Any) -> bool:
        if not eqx.is_array(node):
            classes[type(node)] = None
        return False

    leaves, structure = jax.tree.flatten(args, is_leaf=note)
    arrays, statics = split(leaves)
    try:
        description = describe((program, statics, list(classes)))
    except OpaqueError:
        return _call_retraced(name, Traced.of(program, (), *args))

    firsts: dict[int, int] = {}
    sources = [
        firsts.setdefault(id(array), k) if array.size >= _SHARED_ENTRIES else k
        for k, array in enumerate(arrays)
    ]
    distinct = [array if sources[k] == k else None for k, array in enumerate(arrays)]

    def body(distinct: list[Any]) -> Result:
        forget_traces(callables_reached((statics, list(classes))))
        arrays = [distinct[source] for source in sources]
        return program(*jax.tree.unflatten(structure, filled(statics, arrays)))

    key = description, structure, tuple(sources), tuple(map(jax.typeof, arrays))
    if quick_to_trace and hash(key) not in _RECENT:
        _RECENT.append(hash(key))
        return _call_retraced(name, Traced.of(program, (), *args))
    return _run(remembered(key, functools.partial(_jitted, name)), body, distinct)


def _call_retraced(name: str, whole: Traced) -> Any:
    if whole.code.key is None or any(isinstance(a, jax.core.Tracer) for a in whole.data):
        # A transformation may read derivative rules, which the trace's key does not describe.
        return _run(_jitted(name), lambda data: Traced(whole.code, data)(), whole.data)
    return call_compiled(name, Traced.__call__, whole)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Statics:
    structure: Any
    leaves: list[Any]


def _jitted(name: str) -> Callable[..., Any]:
    def program(arrays: list[Any]) -> tuple[list[Any], _Statics]:
        leaves, structure = jax.tree.flatten(_BODY.get()(arrays))
        outputs, statics = split(leaves)
        return outputs, _Statics(structure, statics)

    program.__name__ = program.__qualname__ = OWN_PREFIX + name
    return jax.jit(program)


def _run(jitted: Callable[..., Any], body: Callable[..., PyTree], arrays: list[Any]) -> Any:
    token = _BODY.set(body)
    try:
        outputs, statics = jitted(arrays)
    finally:
        _BODY.reset(token)
    return jax.tree.unflatten(statics.structure, filled(statics.leaves, outputs))
