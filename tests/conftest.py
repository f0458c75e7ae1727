import contextlib
import gc
import hashlib
import os
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxopt_rbo._jaxprs import switch
from tests.pages import ROOT

# Compiling takes most of the time, and much of it goes on small programs, so all are kept.
CACHE = {
    "jax_compilation_cache_dir": str(ROOT / ".jax_cache"),
    "jax_persistent_cache_min_compile_time_secs": 0.0,
    "jax_persistent_cache_min_entry_size_bytes": -1,
    "jax_persistent_cache_enable_xla_caches": "none",
}
for option, setting in CACHE.items():
    if option.upper() not in os.environ:
        os.environ[option.upper()] = str(setting)  # For subprocesses.
        jax.config.update(option, setting)

# The workers keep every core busy, so compiling a program in parallel parts only costs time.
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")

# Float32 tests pass float32 arrays, which also checks that nothing promotes them.
jax.config.update("jax_enable_x64", True)


def pytest_addoption(parser):
    parser.addoption("--one-case", action="store_true", help="run one case of each test function")


def pytest_collection_modifyitems(config, items):
    """The cases are drawn from the library's source, so they repeat until that changes."""
    if not config.getoption("--one-case"):
        return
    sources = sorted((ROOT / "jaxopt_rbo").rglob("*.py"))
    seed = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).digest()
    firsts = {}
    for item in sorted(items, key=lambda a: hashlib.sha256(seed + a.nodeid.encode()).digest()):
        firsts.setdefault(item.nodeid.partition("[")[0], item)
    chosen = set(firsts.values())
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]


@pytest.fixture
def sampling(request):
    """The option that chooses among cases, for a test that runs pytest itself."""
    return ["--one-case"] * request.config.getoption("--one-case")


@pytest.fixture(params=[np.float32, np.float64])
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def release_programs():
    """Each compiled kernel holds memory maps, and Linux ends a process that has 65,530."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()
        gc.collect()


_PASSES_OFF = jax.make_user_context(())


@pytest.fixture
def without():
    """Turns these passes off in a `with` block. JAX keeps the block's traces apart from others."""

    @contextlib.contextmanager
    def block(*names):
        with pytest.MonkeyPatch.context() as patch, _PASSES_OFF((*_PASSES_OFF.value, *names)):
            patch.setenv(switch.VARIABLE, ",".join(switch.chosen() - set(names)))
            yield

    return block


@pytest.fixture
def lanes_together(without):
    """`vmap` batches the loop, as on an accelerator. A CPU would often run the lanes in turn."""
    with without("lanes"):
        yield


@pytest.fixture
def compilations():
    """A list that grows by one for each program that XLA compiles, or reads from the cache."""
    events = []

    def listen(name, *_, **__):
        if name == "/jax/core/compile/backend_compile_duration":
            events.append(name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)
