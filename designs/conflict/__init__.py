"""Design B: does a model's representation of a conflict with its own commitment do any work?"""

from typing import TYPE_CHECKING, Any

from .study import ConflictPatching

if TYPE_CHECKING:
    from .scores import item_scores

__all__ = ["ConflictPatching", "item_scores"]


def __getattr__(name: str) -> Any:
    """Listing protocols must not import torch and pandas."""
    if name != "item_scores":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .scores import item_scores

    return item_scores
