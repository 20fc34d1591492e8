"""Many runs of `train` side by side, and their scores."""
