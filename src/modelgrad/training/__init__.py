"""The loop of `train`, and one round of each method."""
