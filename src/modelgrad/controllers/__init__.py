"""Policies, the imagined rollout, and the methods that improve a policy."""
