"""Every solver and manifold through every interface, beside the best peer for its job."""
