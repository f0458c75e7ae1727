"""Passes over traced programs. They change speed, never results."""
