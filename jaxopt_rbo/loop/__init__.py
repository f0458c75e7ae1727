"""The loop that runs every solver, and what it returns."""
