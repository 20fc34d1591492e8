"""A controller where it runs: the guard, `predict`, and each export."""
