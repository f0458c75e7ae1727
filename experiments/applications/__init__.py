"""Jobs that bilevel optimisation is for, each beside the best method with one level."""
