"""Small networks, and running their updates without per-operation overhead."""
