"""Bilevel problems and their solvers."""
