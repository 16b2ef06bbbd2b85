"""Whole jobs, such as running a protocol, a pilot, a probe or a training."""
