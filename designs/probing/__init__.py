"""A layer sweep of probes over labelled text, as a study."""

from .materials import Example
from .study import Probing

__all__ = ["Example", "Probing"]
