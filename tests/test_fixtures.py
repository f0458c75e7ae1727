"""No cache may hide what a fixture is there to show."""

import jax
import numpy as np

from jaxopt_rbo._jaxprs.switch import is_on


def test_a_program_read_from_the_disk_counts_as_a_compilation(compilations):
    for count in (1, 2):
        jax.jit(lambda x: 3 * x + 1)(np.ones(2))
        assert len(compilations) == count


def test_a_trace_is_not_reused_across_a_change_of_passes(without):
    packs = jax.jit(lambda: is_on("packing"))
    before = packs()
    with without("packing"):
        assert not packs()
    assert packs() == before == is_on("packing")
