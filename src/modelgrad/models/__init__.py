"""Learned models of state, reward and termination; fitting them and measuring them."""
