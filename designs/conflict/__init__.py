"""Design B: does a model's representation of a conflict with its own commitment do any work?"""

from .study import ConflictPatching

__all__ = ["ConflictPatching"]
