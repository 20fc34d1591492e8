"""Ensembles for state, reward and termination; fitting them by Adam; their free runs."""
