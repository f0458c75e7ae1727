"""Finding a compiled program again by what a call has traced, so that none is ever stale."""
