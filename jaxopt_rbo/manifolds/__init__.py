"""Manifolds, and the contract for writing one."""
