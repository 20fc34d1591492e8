"""Trajectories: collecting them, reading and writing them, and cutting them into windows."""
