"""Accuracy, responses, linearisation, and every verdict."""
