import gc
from pathlib import Path

import jax
import numpy as np
import pytest

# Float32 tests pass float32 arrays, which also checks that nothing promotes them.
jax.config.update("jax_enable_x64", True)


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


@pytest.fixture
def lanes_together(monkeypatch):
    """`vmap` as an accelerator has it. Traces are cached, so none may cross this change."""
    monkeypatch.setattr("jaxopt_rbo._jaxprs.lanes._has_one_cpu", lambda: False)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture
def compilations():
    """A list that grows by one for each program that XLA compiles."""
    events = []

    def listen(name, *_, **__):
        if name == "/jax/core/compile/backend_compile_duration":
            events.append(name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)
