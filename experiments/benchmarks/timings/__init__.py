"""The defaults on real jobs, through every interface, beside the best peer for each."""
