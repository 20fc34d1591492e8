"""Logs and other tables: reading them as trajectories, and writing them."""
