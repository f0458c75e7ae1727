"""Rigid motions, against SciPy's rotations."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

import jaxopt_rbo as rbo

POSES = rbo.SpecialEuclidean()


def test_the_laws_hold_in_the_plane():
    assert rbo.check_manifold(POSES, (2, 3, 3)) < 1e-5
    assert_allclose(
        POSES.from_vector([1, 2, np.pi / 2]), [[0, -1, 1], [1, 0, 2], [0, 0, 1]], atol=1e-15
    )


def test_vectors_keep_their_digits_at_every_angle(dtype):
    axes, shifts = np.random.default_rng(0).normal(size=(2, 5, 20, 3))
    angles = np.array([0, 1e-6, 1, 3, np.pi - 1e-5])[:, None, None]
    turns = angles * axes / np.linalg.norm(axes, axis=-1, keepdims=True)
    vectors = np.concatenate([shifts, turns], -1).reshape(-1, 6)
    poses, tol = POSES.from_vector(vectors.astype(dtype)), 20 * np.finfo(dtype).eps
    assert_allclose(poses[:, :3, :3], Rotation.from_rotvec(vectors[:, 3:]).as_matrix(), atol=tol)
    assert_allclose(POSES.to_vector(poses), vectors, atol=tol)
    assert_allclose(poses[::-1] @ POSES.relative(poses[::-1], poses), poses, atol=2 * tol)


@pytest.mark.parametrize("size", [3, 6])
def test_the_round_trip_has_the_derivatives_of_the_identity_at_zero(size):
    def both(vector):
        return POSES.to_vector(POSES.from_vector(vector))

    first, second = jax.jit(lambda v: (jax.jacrev(both)(v), jax.hessian(both)(v)))(np.zeros(size))
    assert_allclose(first, np.eye(size), atol=1e-14)
    assert_allclose(second, 0, atol=1e-14)
