"""Passes over traced programs. They change speed, never results, and `switch` turns them off."""
