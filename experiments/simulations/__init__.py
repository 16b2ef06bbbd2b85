"""Simulations that check how often the intervals and verdicts err."""
