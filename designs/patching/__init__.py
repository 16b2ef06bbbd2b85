"""Probe and patch: find where a variable can be read, then ask whether the model uses it."""

from .locating import Located

__all__ = ["Located"]
