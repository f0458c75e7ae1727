"""Running a function over a grid, on whatever hardware there is."""
