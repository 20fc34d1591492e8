"""A model from a log: its structure, a subspace start, and Levenberg-Marquardt steps."""
