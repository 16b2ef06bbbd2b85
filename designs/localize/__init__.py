"""Where in a memory link claiming and use are decided, and whether anything inside registers it."""

from .study import Localize

__all__ = ["Localize"]
