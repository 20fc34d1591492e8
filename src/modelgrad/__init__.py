"""Learn a model of a system from a little experience, and train a controller through it."""

import gymnasium

gymnasium.register(
    "modelgrad/PointMass-v0", "modelgrad.envs.point_mass:PointMass", max_episode_steps=50
)
